import ast
import copy
import inspect
from dataclasses import replace
from fractions import Fraction
from itertools import combinations, pairwise, product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

import lnf_lens as ll
from lnf_lens.boolean.complexity import classes, fit, verify

EXAMPLES = Path(__file__).parents[2] / "examples" / "certificates"


def computed_table(certificate):
    """In fractions, with none of the verifier's shortcuts."""

    def affine(slopes, constant, x):
        return constant + sum(a * bit for a, bit in zip(slopes, x, strict=True))

    def score(x):
        return certificate.c + sum(
            Fraction(affine(h["A"], h["b"], x), affine(h["C"], h["d"], x)) for h in certificate.heads
        )

    return "".join(str(int(score(x) > 0)) for x in product((0, 1), repeat=certificate.function.bits))


def threshold_degree(function):
    """By the primal program, where the product solves the dual."""
    for degree in range(function.bits + 1):
        subsets = [list(s) for size in range(degree + 1) for s in combinations(range(function.bits), size)]
        monomials = np.stack([function.inputs[:, s].all(1) for s in subsets], axis=1)
        constraints = -function.signs[:, None] * monomials, -np.ones(len(monomials))
        if linprog(np.zeros(len(subsets)), *constraints, bounds=(None, None)).success:
            return degree


@given(st.integers(1, 5), st.integers(0, 10**6))
def test_small_functions_close_at_their_threshold_degree(bits, seed):
    result = ll.head_complexity(f"random:{bits}:{seed}")
    assert result.lower == result.upper == threshold_degree(result.function)
    assert computed_table(result.certificate) == result.function.truth_table


@given(st.lists(st.booleans(), min_size=2, max_size=13))
def test_symmetric_functions_need_a_head_for_each_change(profile):
    bits = len(profile) - 1
    result = ll.head_complexity([profile[index.bit_count()] for index in range(2**bits)], budget=0)
    assert result.lower == result.upper == sum(a != b for a, b in pairwise(profile))


@pytest.mark.parametrize(
    ("spec", "heads"), [("parity:12", 12), ("equality:8", 2), ("intersection:8", 2), ("0010", 1), ("1111", 0)]
)
def test_known_values_and_their_transformers(spec, heads):
    result = ll.head_complexity(spec)
    model = result.certificate.to_model()
    assert (result.lower, result.upper, model.cfg.n_heads) == (heads, heads, max(heads, 1))
    assert ll.sweep_heads(model, ll.Prompts.from_function(result.function), metric="accuracy").clean.all()


def test_a_failed_search_never_raises_the_lower_bound():
    assert ll.head_complexity("f6", budget=1).lower == 4


def test_no_budget_and_ctrl_c_still_give_proofs(monkeypatch):
    rushed = ll.head_complexity("random:7:1", budget=0)
    assert computed_table(rushed.certificate) == rushed.function.truth_table

    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(fit.Fits, "step", interrupt)
    stopped = ll.head_complexity("random:7:1")
    assert (stopped.lower, stopped.upper) == (threshold_degree(stopped.function), rushed.upper)


def test_too_many_bits_are_refused():
    with pytest.raises(ll.LensError, match="from 1 to 14"):
        ll.head_complexity("random:15")


@pytest.mark.parametrize(
    ("name", "bounds"),
    [
        ("f6", (4, 5)),
        ("f7", (3, 3)),
        ("f7 with ~x1", (2, 2)),
        ("f8", (3, 3)),
        ("f10", (3, 3)),
        ("intersection:8", (2, 2)),
        ("intersection:10", (2, 3)),
        ("intersection:12", (2, 3)),
    ],
)
def test_the_shipped_certificates(name, bounds):
    certificate = ll.Certificate.load(EXAMPLES / f"{name.replace(':', '-').replace(' with ~', '-negated-')}.json")
    assert (certificate.lower, certificate.upper) == bounds
    assert computed_table(certificate) == ll.BooleanFunction.parse(name).truth_table
    assert certificate.to_model().cfg.n_heads == bounds[1]


def test_a_margin_that_float64_cannot_carry():
    big = 10**18
    heads = [{"A": [1, 1], "b": big, "C": [0, 0], "d": 1}]
    certificate = ll.Certificate("0111", 0, 1, -big, heads, {}).verify()
    with pytest.raises(ll.LensError, match="float64 cannot carry"):
        certificate.to_model()


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda c: c.update(c=c["c"] + 10**9), "wrong output on input 000"),
        (lambda c: c.update(lower=3, upper=3, heads=c["heads"] + c["heads"][:1]), "monomial x"),
        (lambda c: c.update(upper=3), "must list 3 heads"),
        (lambda c: c["heads"][0]["C"].__setitem__(0, 0), "head 0: C must be"),
        (lambda c: c["heads"][1].update(d=0), "head 1: the denominator"),
        (lambda c: c["heads"][0].update(A=[1, -1, 1], C=[0, 0, 0]), "with C = 0"),
        (lambda c: c["heads"][0].update(b=1.0), "integer"),
        (lambda c: c["heads"][0].update(b=True), "integer"),
        (lambda c: c.update(witness={x: -w for x, w in c["witness"].items()}), "wrong sign on input"),
        (lambda c: c["witness"].popitem(), "monomial 1"),
        (lambda c: c.update(witness={}), "needs a witness"),
        (lambda c: c["witness"].update({"0b1": 1}), "not an input"),
        (lambda c: c.update(truth_table="011"), "2\\^n entries"),
        (lambda c: c.pop("heads"), "no 'heads'"),
        (lambda c: c.update(format_version=3), "format_version"),
    ],
)
def test_tampering_is_named(tamper, message):
    fields = copy.deepcopy(ll.head_complexity("x1 ^ (x2 & ~x3)").certificate.to_dict())
    assert verify.verify(fields) == (2, 2)
    tamper(fields)
    with pytest.raises(ll.LensError, match=message):
        verify.verify(fields)


def test_a_score_of_exactly_zero_is_a_zero():
    thirds = [{"A": [0], "b": b, "C": [0], "d": 3} for b in (1, 2)]
    assert ll.Certificate("00", 0, 2, -1, thirds, {}).verify().upper == 2
    with pytest.raises(ll.LensError, match="wrong output"):
        ll.Certificate("11", 0, 2, -1, thirds, {}).verify()


def test_the_verifier_shares_no_code_with_the_search():
    imports = [
        node for node in ast.walk(ast.parse(inspect.getsource(verify))) if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert {node.module for node in imports} == {
        "collections.abc",
        "itertools",
        "typing",
        "lnf_lens.errors",
        "lnf_lens.limits",
    }


@pytest.mark.parametrize(
    ("bits", "count", "functions"),
    [(2, 5, [2, 12, 2]), (3, 26, [2, 102, 150, 2]), (4, 1072, [2, 1880, 55692, 7960, 2])],
)
def test_the_atlas_gives_the_published_counts(bits, count, functions):
    summary = ll.atlas(bits).summary()
    assert (summary["lower"] == summary["upper"]).all()
    assert (summary["classes"].sum(), summary["functions"].tolist()) == (count, functions)


def test_five_bit_samples_and_slices():
    sample = ll.atlas(5, sample=200, seed=1)
    for certificate in list(sample.certificates())[::10]:
        assert certificate.lower == certificate.upper == threshold_degree(certificate.function)
        assert computed_table(certificate) == certificate.truth_table
    parts = [classes.classes_in_part(4, part, 7) for part in range(7)]
    assert sorted(np.concatenate(parts)) == sorted(set(classes.representatives(np.arange(2**16, dtype=np.uint32), 4)))
    assert len(classes.classes_in_part(5, 3, 1000)) == pytest.approx(9341, rel=0.05)


def cancelling(table, scale):
    """Pairs of heads that sum to zero on 14 bits. The second of each is written with `scale` above and below."""
    heads = [
        {"A": [0] * 14, "b": sign * factor, "C": [factor] * 14, "d": (2 * pair + 3) * factor}
        for pair in range(100)
        for sign, factor in ((1, 1), (-1, scale))
    ]
    return ll.Certificate(table, 0, len(heads), 0, heads, {})


def test_heads_that_cancel_cost_no_exact_arithmetic(monkeypatch):
    monkeypatch.delattr(verify, "_exact_numerator")
    zeros = "0" * 2**14
    assert cancelling(zeros, 1).verify().upper == 200
    with pytest.raises(ll.LensError, match=f"wrong output on input {'1' * 14}"):
        cancelling(zeros[1:] + "1", 1).verify()
    with pytest.raises(ll.LensError, match="limit on exact work"):
        cancelling(zeros, 2).verify()


@given(st.lists(st.tuples(*[st.integers(-2, 2)] * 3, st.integers(3, 4)), max_size=6), st.integers(-1, 1))
def test_the_verifier_agrees_with_fractions_on_ties_and_shared_denominators(rows, c):
    heads = [{"A": [A], "b": b, "C": [C], "d": d} for A, b, C, d in rows]
    right = computed_table(ll.Certificate("00", 0, len(heads), c, heads, {}))
    ll.Certificate(right, 0, len(heads), c, heads, {}).verify()
    for table in {"00", "01", "10", "11"} - {right}:
        with pytest.raises(ll.LensError, match="wrong output"):
            ll.Certificate(table, 0, len(heads), c, heads, {}).verify()


def test_a_certificate_with_huge_scores_still_gives_its_model():
    heads = [{"A": [10**14, 10**14], "b": 0, "C": [1, 1], "d": 1}]
    assert ll.Certificate("0111", 0, 1, -(10**13), heads, {}).verify().to_model().cfg.n_heads == 1


def test_tightening_takes_the_better_proof_of_each_bound():
    closed = ll.head_complexity("x1 ^ x2").certificate
    dead_head = {"A": [0, 0], "b": 0, "C": [1, 1], "d": 1}
    weak_lower = replace(closed, lower=0, witness={}).verify()
    weak_upper = replace(closed, upper=3, heads=[*closed.heads, dead_head]).verify()
    assert weak_lower.tightened(weak_upper) == weak_upper.tightened(weak_lower) == closed
