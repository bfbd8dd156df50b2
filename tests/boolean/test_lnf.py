import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import lnf_lens as ll
from lnf_lens.boolean.normal_form.terms import Weights, token_terms
from lnf_lens.boolean.training.trainer import weight_shapes
from support.boolean import model_scores, random_model

seeds, bit_counts, head_counts = st.integers(0, 10**6), st.integers(1, 5), st.integers(1, 4)
sharpnesses = st.sampled_from([0.1, 1.0, 30.0, 300.0, 5000.0])


def assert_close(ours, theirs, size):
    assert float((torch.as_tensor(ours) - theirs).abs().max()) <= 1e-9 * float(size.abs().max())


@given(seeds, bit_counts, head_counts, sharpnesses, st.booleans(), st.sampled_from([1, 2]))
def test_scores_equal_the_models_and_survive_a_round_trip(seed, bits, heads, sharpness, scaled, logits):
    model = random_model(seed, bits, heads, sharpness, use_attn_scale=scaled, d_vocab_out=logits)
    lnf, expected = ll.LNF.from_model(model), model_scores(model, bits)
    rebuilt = lnf.to_model()
    assert lnf.admissible().all()
    for scores in (
        lnf.score(),
        lnf.normalized().score(),
        model_scores(rebuilt, bits),
        ll.LNF.from_model(rebuilt).score(),
    ):
        assert_close(scores, expected, expected)
    assert np.isfinite(lnf.to_frame().drop(columns="term")).all(axis=None)


@given(seeds, bit_counts, head_counts, sharpnesses, st.data())
def test_closed_forms_equal_what_hooks_measure(seed, bits, heads, sharpness, data):
    model, function = random_model(seed, bits, heads, sharpness), ll.BooleanFunction.parse(f"random:{bits}:{seed}")
    flip, source = (data.draw(st.integers(0, bits - 1)) for _ in range(2))
    prompts = ll.Prompts.from_function(function, flip=f"x{flip + 1}", source=f"x{source + 1}")
    lnf, signs = ll.LNF.from_model(model), torch.tensor(function.signs)[:, None]
    for mode in ("zero", "mean", "patch", "edge"):
        expected = signs * lnf.score_drops(mode, flip=[flip], source=[source])
        effects = ll.sweep_heads(model, prompts, mode)
        assert effects.path == "fast"
        assert_close(effects.drop, expected, lnf.score())
        recipe = getattr(ll.hooks, mode)(model, prompts, [(0, heads - 1)])
        assert_close(ll.intervene(model, prompts, recipe).drop, expected[:, -1:], lnf.score())


@given(seeds, bit_counts, head_counts)
def test_coefficients_give_the_score_and_survive_a_round_trip(seed, bits, heads):
    model = random_model(seed, bits, heads)
    lnf = ll.LNF.from_model(model)
    assume((lnf.log_s.amax(1) - lnf.log_s.amin(1)).max() < 10)
    x = torch.tensor(ll.BooleanFunction.parse(f"and:{bits}").inputs).double()
    assert_close(lnf.c + ((x @ lnf.A.T + lnf.b) / (x @ lnf.C.T + lnf.d)).sum(1), model_scores(model, bits), lnf.score())
    for rebuilt in (lnf, ll.LNF.from_coefficients(lnf.A, lnf.b, lnf.C, lnf.d, lnf.c)):
        again = ll.LNF.from_model(rebuilt.to_model())
        for name in "AbCdc":
            assert_close(getattr(again, name), getattr(lnf, name), getattr(lnf, name))


def test_the_formula_as_written_fails_on_saturated_heads():
    model = random_model(0, sharpness=5000.0)
    lnf = ll.LNF.from_model(model)
    assert (lnf.log_s.amax(1) - lnf.log_s.amin(1)).min() > 1000
    assert not (lnf.A / lnf.C).isfinite().all()
    beyond = lnf.to_frame().query("log10_scale != 0")
    assert set(beyond["value"]) <= {-1, 1} and beyond["log10_scale"].abs().max() > 308
    assert "e+" in lnf._repr_html_() and "<mfrac>" in lnf._repr_html_()


def test_the_circuits_and_float32():
    model = random_model(1, dtype=torch.float32, use_attn_scale=False)
    lnf = ll.LNF.from_model(model)
    torch.testing.assert_close(lnf.score().float(), model_scores(model, 3))
    torch.testing.assert_close(lnf.QK.float(), model.QK.AB[0].detach())
    torch.testing.assert_close(lnf.OV.float(), model.OV.AB[0].detach())
    torch.testing.assert_close(lnf.A, lnf.S[:, 1] * lnf.V[:, 1] - lnf.S[:, 0] * lnf.V[:, 0])
    assert lnf.normalized().d.tolist() == pytest.approx([1] * 3)


@pytest.mark.parametrize("A", [[2, 5], [-1, -3], [0, 0]])
def test_heads_with_a_constant_denominator(A):
    model = ll.LNF.from_coefficients([A], [1], [[0, 0]], [4], 0.5).to_model()
    assert model_scores(model, 2).tolist() == pytest.approx([0.5 + (a + 1) / 4 for a in (0, A[1], A[0], sum(A))])


@pytest.mark.parametrize(
    ("A", "C", "d", "message"),
    [
        ([1, 1], [1, -1], 3, "entries of C"),
        ([1, 1], [1, 0], 1, "entries of C"),
        ([1, 1], [-1, -1], 2, "not positive"),
        ([1, -1], [0, 0], 1, "entries of A"),
    ],
)
def test_inadmissible_coefficients(A, C, d, message):
    with pytest.raises(ll.LensError, match=message):
        ll.LNF.from_coefficients([A], [0], [C], [d], 0)


def test_a_refusal_gives_every_reason():
    options = {"n_layers": 2, "attn_only": False, "act_fn": "relu", "normalization_type": "LN"}
    with pytest.raises(ll.LensError, match=r"2 layers.*MLP.*layer norm.*rotary"):
        ll.LNF.from_model(random_model(0, positional_embedding_type="rotary", **options))


def test_rounded_coefficients_of_sharp_heads_are_refused_and_the_exact_way_works():
    model = ll.train("x1 ^ x2", heads=2, seeds=[0], recipe="published").model(0)
    lnf = ll.LNF.from_model(model)
    for view in (lnf, lnf.normalized()):
        with pytest.raises(ll.LensError, match=r"LNF\(lnf.log_s, lnf.v, lnf.c\)"):
            ll.LNF.from_coefficients(view.A, view.b, view.C, view.d, view.c)
    assert_close(model_scores(ll.LNF(lnf.log_s, lnf.v, lnf.c).to_model(), 2), model_scores(model, 2), lnf.score())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_coefficients_give_the_score_to_a_millionth_or_are_refused(dtype):
    random, accepted = torch.Generator().manual_seed(0), 0
    for _ in range(400):
        spread, size, offset = 10 ** (
            3 * torch.rand(3, generator=random, dtype=torch.float64) - torch.tensor([1, 2, 0])
        )
        log_s, v = torch.randn(2, 2, 7, generator=random, dtype=torch.float64)
        for terms in (log_s, v):
            terms[:, 3:6] = terms[:, :3] + terms[:, 3:4]
        lnf = ll.LNF(spread * log_s - offset, size * v, torch.tensor(0.0, dtype=torch.float64))
        for view in (lnf, lnf.normalized()):
            try:
                rebuilt = ll.LNF.from_coefficients(*(getattr(view, name).to(dtype) for name in "AbCd"))
            except ll.LensError:
                continue
            accepted += 1
            assert (rebuilt.score() - lnf.score()).abs().max() <= 1e-6
    assert 150 < accepted < 750


def test_coefficients_whose_ratios_overflow_are_refused():
    with pytest.raises(ll.LensError, match="float64 cannot carry"):
        ll.LNF.from_coefficients([[1e200]], [0], [[1e200]], [1e-200])


def test_the_terms_have_ordinary_gradients():
    random = torch.Generator().manual_seed(0)
    shapes = weight_shapes(bits=2, heads=2, width=3, d_head=2).values()
    weights = [torch.randn(2, *shape, generator=random, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def terms(*tensors):
        # Doubled, they are not leaves, like the weights of a reparametrised model.
        return tuple(token_terms(Weights(*(2 * tensor for tensor in tensors))))

    assert torch.autograd.gradcheck(terms, weights, fast_mode=True)
    assert torch.autograd.gradgradcheck(terms, weights, fast_mode=True)
    assert all(weight.grad is None for weight in weights)


def test_a_head_that_treats_positions_differently_has_no_model():
    lnf = ll.LNF.from_model(random_model(0))
    v = lnf.v.clone()
    v[1, 0] += 1
    bent = ll.LNF(lnf.log_s, v, lnf.c)
    assert bent.admissible().tolist() == [True, False, True]
    with pytest.raises(ll.LensError, match="head 1 does not treat a 1 alike"):
        bent.to_model()
