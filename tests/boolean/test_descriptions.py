import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import hadamard

import lnf_lens as ll
from lnf_lens.boolean.analysis.explanation import computes_with
from lnf_lens.boolean.functions.cube import cube
from support.commands import ROOT


def planted(rest, weights, values, flipped=False, constant=0.0):
    """(m₀ + Σ w m y) / (1 + Σ w y) + constant, where y is x or, if `flipped`, 1 − x."""
    weights, values = np.array(weights, float), np.array(values, float) + constant
    A, b, C, d = weights * values, rest + constant, weights, 1.0
    if flipped:
        A, b, C, d = -A, b + A.sum(), -C, d + C.sum()
    return ll.LNF.from_coefficients([A], [b], [C], [d], tolerance=1e-3)


def read_aloud(formula, x):
    """What the printed words say, at one input."""
    text = formula.replace("−", "-")

    def holds(conditions):
        return any(x[int(bit) - 1] == int(value) for bit, value in re.findall(r"x(\d+) is (\d)", conditions))

    if text.startswith("the average"):
        terms = [term for term in re.findall(r"(\S+) \(weight ([^ )]+)(.*?)\)", text) if not term[2] or holds(term[2])]
        return np.average([float(term[0]) for term in terms], weights=[float(term[1]) for term in terms])
    if " if " in text:
        cases = [case.partition(" if ") for case in text.split(", else ")]
        return next(float(value) for value, _, conditions in cases if not conditions or holds(conditions))
    slopes = re.findall(r"([+-]) (\S+) x(\d+)", text)
    return float(text.split()[0]) + sum(float(sign + size) * x[int(bit) - 1] for sign, size, bit in slopes)


@pytest.mark.parametrize("constant", [0, -7, 1000])
@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(
    ("kind", "weights", "values", "bits"),
    [
        ("constant", [3, 0.1, 9], [1, 1, 1], ""),
        ("linear", [0.01, 1e-6, 0.02], [200, 5, -150], "13"),
        ("gate", [500, 1e-4, 300], [-6, 3, -6], "13"),
        ("gate", [1e-4, 500, 1e-4], [2, -6, 2], "2"),
        ("decision_list", [1e2, 1e4, 1e-4], [-4, 5, 0], "21"),
        ("average", [2, 3, 2.5], [8, -7, -5], "123"),
    ],
)
def test_planted_heads_are_read_right(kind, weights, values, bits, flipped, constant):
    lnf = planted(1, weights, values, flipped, constant)
    (row,) = ll.describe_heads(lnf).to_frame().itertuples()
    assert row.kind == kind and "".join(re.findall(r"x(\d)", row.formula)) == bits
    assert f"is {int(flipped)}" not in row.formula
    true, said = lnf.contributions()[:, 0].numpy(), np.array([read_aloud(row.formula, x) for x in cube(3)])
    assert np.square(true - said).mean() <= 0.06 * true.var() + 1e-12


@given(st.integers(0, 10**6), st.sampled_from([0.1, 1, 4, 3000]), st.sampled_from([0.8, 0.95, 0.999, 1]))
def test_the_share_explained_is_true_of_any_head(seed, sharpness, least):
    drawn = ll.train("parity:4", 2, [seed], steps=0).lnf(seed)
    lnf = ll.LNF(sharpness * drawn.log_s, drawn.v, drawn.c)
    descriptions, true = ll.describe_heads(lnf, least), lnf.contributions()
    frame, errors = descriptions.to_frame(), (descriptions.contributions() - true).square().mean(0).numpy()
    np.testing.assert_allclose(errors, (1 - frame["explained"]) * true.var(0, correction=0).numpy(), atol=1e-9)
    assert (frame["explained"] >= least).all()


def test_a_head_that_attends_evenly_and_one_of_twenty_bits():
    assert ll.describe_heads(ll.LNF.from_coefficients([[2, 4]], [-1], [[0, 0]], [1])).to_frame()["kind"][0] == "linear"
    (row,) = ll.describe_heads(planted(9, [1e3] * 20, [0] * 20)).to_frame().itertuples()
    assert row.kind == "gate" and row.formula.count(" is 1") == 20


def test_the_walsh_spectrum_is_hadamards():
    lnf = ll.train("parity:3", 1, 1, steps=0).lnf(0)
    # Hadamard's matrix takes a 1 to −1, and we take it to +1.
    expected = hadamard(8) @ lnf.contributions()[:, 0].numpy() / 8 * (-1.0) ** cube(3).sum(1)
    spectrum = ll.describe_heads(lnf).walsh()
    indices = [sum(2 ** (3 - int(name[1])) for name in names.split()) for names in spectrum["bits"]]
    np.testing.assert_allclose(spectrum["coefficient"], expected[indices], atol=1e-12)
    assert len(spectrum) == 7 and spectrum["share"].sum() == pytest.approx(1)


def joined(*heads, c):
    return ll.LNF(torch.cat([h.log_s for h in heads]), torch.cat([h.v for h in heads]), torch.tensor(float(c)).double())


def test_xor_by_two_vetoes():
    vetoes = [planted(-5, [1e3, 1e3], [0, 0], flipped) for flipped in (False, True)]
    lnf = joined(*vetoes, planted(0, [0.01, 0.01], [1, 1]), c=2)
    explanation = ll.explain(lnf, "x1 ^ x2")
    assert explanation.sentence == "The model says 1, except that head 0 vetoes 00, and head 1 vetoes 11."
    assert explanation.detail == 0.95 and explanation.needed.tolist() == [True, True, False]
    outputs, xor = explanation.descriptions.contributions(), ll.BooleanFunction.parse("x1 ^ x2")
    assert not computes_with(lnf.to_model(), outputs * torch.tensor([0, 1, 1]), xor), "the hooks do replace the heads"


def test_detail_is_added_until_the_formulas_compute_the_function():
    """The second bit has a hundredth of the variance, but decides an input."""
    lnf = ll.LNF.from_coefficients([[10, 1]], [-10.5], [[0, 0]], [1])
    assert "x2" not in ll.describe_heads(lnf).to_frame()["formula"][0]
    explanation = ll.explain(lnf, "x1 & x2")
    assert explanation.detail == 0.999 and "x2" in explanation.to_frame()["formula"][0]


def test_parity_is_no_matter_of_vetoes():
    explanation = ll.explain(ll.train("parity:3", 3, 2).model(), "parity:3")
    assert explanation.sentence is None and explanation.needed.all()


@pytest.mark.parametrize("sharpness", [0.3, 30])
def test_plain_weights_equal_plain_attention(sharpness):
    torch.manual_seed(0)
    tokens, positions, W_Q, W_K = torch.randn(3, 6), torch.randn(4, 6), *(sharpness * torch.randn(2, 2, 6, 3))
    W_V, W_O, readout = torch.randn(2, 6, 5), torch.randn(2, 5, 6), torch.nn.Linear(6, 1)
    lnf = ll.LNF.from_weights(tokens, positions.numpy(), W_Q, W_K, W_V, W_O, readout.weight, -readout.bias, scale=0.5)

    ids = torch.nn.functional.pad(torch.from_numpy(cube(3)).long(), (0, 1), value=2)
    stream = tokens.double()[ids] + positions.double()
    q, k, v = (stream[:, None] @ weight.double() for weight in (W_Q, W_K, W_V))
    written = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.5) @ W_O.double()
    expected = readout.double()(stream + written.sum(1))[:, -1, 0].detach()
    torch.testing.assert_close(lnf.score(), expected, atol=1e-9, rtol=0)
    assert "adds about" in lnf._repr_html_()


def test_plain_weights_and_models_are_refused_with_the_way_out():
    square = np.ones((2, 6, 3))
    with pytest.raises(
        ll.LensError, match=r"W_O must have the shape \[head, d_value, d_model\], where .*not \[2, 6, 3\]"
    ):
        ll.LNF.from_weights(np.ones((3, 6)), np.ones((4, 6)), square, square, square, square, np.ones(6))
    with pytest.raises(ll.LensError, match=r"LNF\.from_weights"):
        ll.LNF.from_model(torch.nn.Linear(2, 2))


def read_off(text, x):
    """A printed formula's value, as a reader would work it out."""
    text = text.replace("−", "-")
    if text.startswith("the average"):
        terms = re.findall(r"(\S+) \(weight (\S+?)(?: if x(\d+) is (\d))?\)", text)
        active = [(float(value), float(w)) for value, w, bit, at in terms if not bit or x[int(bit) - 1] == int(at)]
        return sum(value * w for value, w in active) / sum(w for _, w in active)
    if " if " not in text:
        terms = re.findall(r"([+-]) (\S+) x(\d+)", text)
        return float(text.split()[0]) + sum(float(sign + size) * x[int(bit) - 1] for sign, size, bit in terms)
    for case in text.split(", else "):
        conditions = re.findall(r"x(\d+) is (\d)", case)
        if not conditions or any(x[int(bit) - 1] == int(at) for bit, at in conditions):
            return float(case.split()[0])


@pytest.mark.parametrize("name", ["f6", "f7", "published"])
def test_the_printed_formulas_compute_the_function(name):
    if name == "published":
        function, lnf = ll.BooleanFunction.parse("0110"), ll.train("0110", 6, 2, recipe=name).lnf()
    else:
        certificate = ll.Certificate.load(ROOT / f"examples/certificates/{name}.json")
        function, lnf = certificate.function, certificate.lnf()
    explanation = ll.explain(lnf, function)
    constant, texts = explanation.descriptions.constant, explanation.to_frame()["formula"]
    scores = np.array([constant + sum(read_off(text, x) for text in texts) for x in function.inputs.tolist()])
    np.testing.assert_allclose(scores, explanation.descriptions.printed_score(), rtol=1e-6, atol=1e-6)
    assert (scores > 0).tolist() == function.table.tolist()


def test_a_huge_value_with_no_attention_does_not_make_a_head_constant():
    (head,) = ll.describe_heads(ll.LNF.from_coefficients([[2, 4]], [-1], [[1e-13, 1e-13]], [1])).heads
    assert head.text() == "−1 + 2 x1 + 4 x2"


def test_the_answer_counts_the_heads_that_suffice():
    assert re.search("in which 2( to [34])? of the 4 heads suffice", ll.ablate_function().study.answers[0])
