from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lnf_lens as ll
from lnf_lens.boolean.analysis.patterns import head_patterns
from lnf_lens.boolean.analysis.redundancy import with_new_values
from lnf_lens.boolean.analysis.xor import curvature_and_slope
from support.boolean import model_scores, planted, random_model

XOR = ll.BooleanFunction.parse("0110")
WIGGLE = ([9, -4], 1, [2, 5], 3)


def shifted(lnf, k):
    """Move a constant between each head and c."""
    return replace(lnf, v=lnf.v + k[:, None], c=lnf.c - k.sum())


@given(st.integers(0, 10**6), st.integers(1, 6), st.sampled_from([1.0, 30.0, 1000.0]))
def test_the_probe_equals_a_pass_over_the_cube_and_ignores_the_constant(seed, bits, sharpness):
    lnf = ll.LNF.from_model(random_model(seed, bits, sharpness=sharpness))
    predicted, outputs = ll.predict_usefulness(lnf), lnf.contributions()
    np.testing.assert_allclose(predicted["mean"], outputs.mean(0), atol=1e-8)
    np.testing.assert_allclose(predicted["spread"], outputs.std(0, correction=0), atol=1e-6)
    moved = ll.predict_usefulness(shifted(lnf, torch.tensor([3.0, -7.0, 0.5], dtype=torch.float64)))
    np.testing.assert_allclose(moved["usefulness"], predicted["usefulness"], atol=1e-5)


def test_the_probe_sees_only_the_coefficients():
    lnf = ll.LNF.from_model(random_model(3))
    rebuilt = ll.LNF.from_coefficients(lnf.A, lnf.b, lnf.C, lnf.d)
    np.testing.assert_allclose(ll.predict_usefulness(rebuilt), ll.predict_usefulness(lnf), atol=1e-9)
    x = torch.full((3,), 0.5, dtype=torch.float64)
    slope = torch.autograd.functional.jacobian(lambda x: (lnf.A @ x + lnf.b) / (lnf.C @ x + lnf.d), x).norm(dim=1)
    np.testing.assert_allclose(ll.predict_usefulness(lnf)["centre_slope"], slope)


def test_a_dead_head():
    model = planted(([0, 0], 0, [1, 2], 1))
    predicted, exact = ll.predict_usefulness(ll.LNF.from_model(model)).iloc[2], ll.redundancy(model, XOR)
    assert predicted["usefulness"] == predicted["usefulness_zero"] == 0
    assert exact.to_frame().iloc[2, 1:].abs().max() < 1e-12
    assert exact.smallest_sets("zero") == [(0, 1)]
    assert head_patterns(exact.lnf)["depends_on"].tolist() == ["x1 x2", "x1 x2", ""]


def test_a_constant_head_matters_to_zero_ablation_only():
    model = planted(([5, 10], 5, [1, 2], 1))
    predicted, exact = ll.predict_usefulness(ll.LNF.from_model(model)).iloc[2], ll.redundancy(model, XOR)
    assert predicted["usefulness"] < 1e-6 and predicted["usefulness_zero"] > 1
    assert exact.flips("zero").query("head == 2")["input"].tolist() == ["01", "10"]
    assert exact.flips("mean").query("head == 2").empty
    assert (exact.smallest_sets("zero"), exact.smallest_sets("mean")) == ([(0, 1, 2)], [(0, 1)])


def test_a_duplicated_head():
    heads = [([0, 0], -29, [1, 1], 1), *[([0, 0], 42, [1, 1], 2)] * 2]
    model = ll.LNF.from_coefficients(*zip(*heads, strict=True), -13.25).to_model()
    exact = ll.redundancy(model, XOR)
    assert exact.shapley()[1] == pytest.approx(exact.shapley()[2])
    assert exact.smallest_sets("threshold") == [(0, 1, 2)]
    assert exact.smallest_sets("numerators") == [(0, 1), (0, 2)]
    assert ll.prune(model, XOR, "numerators").cfg.n_heads == 2


def test_two_heads_that_cancel_are_needed_alone_and_spare_together():
    model = planted(WIGGLE, ([-9, 4], -1, [2, 5], 3))
    exact = ll.redundancy(model, XOR)
    assert (exact.to_frame()["mean_flips"][2:] > 0).all()
    assert exact.smallest_sets("zero") == [(0, 1)]
    assert ll.prune(model, XOR).cfg.n_heads == 2


def test_flips_and_shapley_values_against_hooks():
    function = ll.BooleanFunction.parse("x1 ^ (x2 & ~x3)")
    model, prompts = ll.train(function, 4, 2).model(), ll.Prompts.from_function(function)
    subsets = {frozenset(order[:k]) for order in permutations(range(4)) for k in range(5)}
    removed = {str(sorted(kept)): [(0, head) for head in range(4) if head not in kept] for kept in subsets}
    summary = ll.ablate_sets(model, prompts, removed, "mean", "accuracy").summary()
    accuracy = dict(zip(summary["set"], summary["intervened"], strict=True))
    gains = np.zeros(4)
    for order in permutations(range(4)):
        for k, head in enumerate(order):
            gains[head] += (accuracy[str(sorted(order[: k + 1]))] - accuracy[str(sorted(order[:k]))]) / 24
    exact = ll.redundancy(model, function)
    np.testing.assert_allclose(exact.shapley(), gains, atol=1e-12)
    assert (
        exact.to_frame()["mean_flips"].tolist()
        == ll.sweep_heads(model, prompts, "mean", "accuracy").drop.sum(0).tolist()
    )
    fewest = min(len(kept) for kept in subsets if accuracy[str(sorted(kept))] == 1)
    assert ll.prune(model, function, "mean").cfg.n_heads == fewest


@pytest.mark.parametrize(("refit", "heads"), [("zero", 5), ("mean", 4), ("threshold", 3), ("numerators", 2)])
def test_each_refit_prunes_one_more_kind_of_head(refit, heads):
    # XOR is −13.25 − 29/(1 + t) + 84/(2 + t) in the Hamming weight t. Its scores are −0.25, 0.25 and −1.92.
    # Its second head is split in two, and only new values let one half do the work of both.
    xor = [([0, 0], -29, [1, 1], 1), ([0, 0], 42, [1, 1], 2), ([0, 0], 42, [1, 1], 2)]
    # With c too low by 0.5, the first three heads give −0.25 at t = 1, so this head, t, is needed. Its mean of 1
    # would flip the input 00, so only a new threshold can stand in for it.
    slope = ([1, 1], 0, [0, 0], 1)
    constant = ([0, 0], 50, [0, 0], 1)
    dead = ([0, 0], 0, [1, 2], 1)
    lnf = ll.LNF.from_coefficients(*zip(*xor, slope, constant, dead, strict=True), -13.25 - 0.5 - 50)
    pruned = ll.prune(lnf, XOR, refit)
    assert pruned.cfg.n_heads == heads
    assert (model_scores(pruned, 2) > 0).tolist() == [False, True, True, False]


def test_patterns_by_hand():
    lnf = ll.LNF.from_coefficients([[30, -50]], [2], [[100, 400]], [5])
    row, moved = (head_patterns(each).iloc[0] for each in (lnf, shifted(lnf, torch.tensor([1.0]))))
    assert 10 ** row[["log10_least_a_over_b", "log10_least_c_over_d", "log10_least_invariant_a"]].to_numpy(
        float
    ) == pytest.approx([10, 20, 2])
    assert 10 ** row["log10_spread_c_over_d"] == pytest.approx(5)
    assert moved["log10_least_invariant_a"] == pytest.approx(row["log10_least_invariant_a"])
    assert moved["log10_least_a_over_b"] != pytest.approx(row["log10_least_a_over_b"])


@given(st.integers(0, 10**6), st.sampled_from([1.0, 30.0]))
def test_the_xor_condition_says_whether_a_threshold_exists(seed, sharpness):
    start = ll.LNF.from_model(random_model(seed, 2, sharpness=sharpness))
    for lnf in filter(None, [start, with_new_values(start, XOR)]):
        curvature, slope = curvature_and_slope(lnf)
        at_00, at_01, at_10, at_11 = lnf.score().tolist()
        assert 2 * (curvature - slope) == pytest.approx(min(at_01, at_10) - max(at_00, at_11), abs=1e-6)


@pytest.mark.parametrize(("A", "b", "C", "d"), [([90, 120], 2, [30, 40], 1), ([-90, -120], 212, [-30, -40], 71)])
def test_a_switch_shows_from_its_quiet_corner_in_either_orientation(A, b, C, d):
    (head,) = head_patterns(ll.LNF.from_coefficients([A], [b], [C], [d])).itertuples()
    assert 10**head.log10_least_quiet_a_over_b == pytest.approx(45)
    assert 10**head.log10_least_quiet_c_over_d == pytest.approx(30)
    assert (head.log10_least_c_over_d > 1) == (C[0] > 0)
