"""Estimates and circuits against plain Hugging Face hooks, on ragged prompts with answers of several tokens."""

import functools
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import lnf_lens as ll
from support import pairs, tiny

METRICS = {1: ["logit_diff", "logprob"], 5: ["logit_diff", "kl"]}
# A parallel block, norms on both sides of attention, and norms on q and k over all the heads.
on_the_least_alike = pytest.mark.parametrize("case", ["gpt_neox", "gemma2", "olmo2"], indirect=True)
PLACES = ["start..source", "source", "source..last", "last", "answer"]


def assert_close(found, expected, least=1e-3):
    assert np.abs(expected).max() > least
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def case_of(tiny_model, oracle_of):
    return functools.cache(lambda kind: made_case(tiny_model(kind), oracle_of(kind)))


@pytest.fixture(params=tiny.ARCHITECTURES)
def case(request, case_of):
    return case_of(request.param)


def made_case(model, oracle):
    table = pairs.ragged()
    rows = table.to_dict("records")
    by_steps = functools.cache(lambda steps: [oracle.estimates(row, steps, METRICS[steps]) for row in rows])

    def estimates(of, metric="logit_diff", steps=5, place=None):
        """The oracle's mean over the prompts, of its sum over all the tokens or over those at one place."""
        sums = [
            found[metric][of][[place in (None, own) for own in pairs.places(oracle, row)]].sum(0)
            for row, found in zip(rows, by_steps(steps), strict=True)
        ]
        return np.mean(sums, axis=0)

    return SimpleNamespace(
        model=model,
        oracle=oracle,
        prompts=ll.Prompts.from_frame(model, table),
        estimates=estimates,
        run=functools.partial(pairs.run_circuits, oracle, table),
        paths=pairs.all_paths(oracle),
    )


@pytest.mark.parametrize(("steps", "metric"), [(steps, metric) for steps in METRICS for metric in METRICS[steps]])
def test_path_estimates(case, steps, metric):
    frame = ll.attribute(case.model, case.prompts, metric, steps).to_frame()
    assert_close(pairs.in_order(case.oracle, frame), case.estimates("paths", metric, steps))


@pytest.mark.parametrize("unit", ["head", "neuron"])
@on_the_least_alike
def test_head_and_neuron_estimates(case, unit):
    frame = ll.attribute(case.model, case.prompts, of=f"{unit}s").to_frame()
    assert_close(frame.pivot(index="layer", columns=unit, values="estimate"), case.estimates(f"{unit}s"))


@on_the_least_alike
def test_estimates_by_position(case):
    frame = ll.attribute(case.model, case.prompts, by_position=True).to_frame()
    assert set(frame["position"]) == set(PLACES)
    for place, own in frame.groupby("position"):
        assert_close(pairs.in_order(case.oracle, own), case.estimates("paths", place=place))
    summed = frame.groupby(["sender", "receiver"], as_index=False)["estimate"].sum()
    assert_close(pairs.in_order(case.oracle, summed), case.estimates("paths"))


def test_all_paths_are_the_clean_run_and_none_the_counterfactuals(case):
    for frame, prompts, name in [
        (case.paths, case.prompts, "clean"),
        (case.paths[:0], case.prompts.paired(), "counterfactual"),
    ]:
        circuit, (expected,) = ll.Circuit.from_frame(frame), case.run([frame])
        own_logits = case.model(prompts.tokens, attention_mask=prompts.mask)[:, -1].detach()
        assert_close(expected["logits"], own_logits.numpy())
        assert_close(circuit.logits(case.model, case.prompts), expected["logits"])
        result = circuit.evaluate(case.model, case.prompts)
        assert_close(result.values["circuit"], expected["logit_diff"])
        assert_close(result.values[name], expected["logit_diff"])
        assert (result.recovered, result.kl_explained) == pytest.approx((float(name == "clean"),) * 2, abs=1e-3)


def assert_runs_as_the_oracle(case, frame, without):
    result = ll.Circuit.from_frame(frame).evaluate(case.model, case.prompts, without=without)
    (expected,) = case.run([frame], without)
    assert_close(result.values["circuit"], expected["logit_diff"])
    assert_close(result.values["kl"], expected["kl"], least=1e-4)
    for end in ("clean", "counterfactual"):
        assert np.abs(result.values[end] - expected["logit_diff"]).max() > 1e-3


def test_a_random_circuit(case):
    assert_runs_as_the_oracle(case, case.paths.sample(frac=0.7, random_state=1), without=False)


@on_the_least_alike
@pytest.mark.parametrize("without", [False, True])
def test_a_sparse_circuit(case, without):
    """It leaves many heads with no input or no output."""
    assert_runs_as_the_oracle(case, case.paths.sample(frac=0.2, random_state=1), without)


@pytest.mark.parametrize(("share", "without"), [(0.3, False), (0.3, True)])
@on_the_least_alike
def test_a_random_circuit_by_position(case, share, without):
    every = case.paths.merge(pd.DataFrame({"position": PLACES}), how="cross")
    assert_runs_as_the_oracle(case, every.sample(frac=share, random_state=2), without)


@on_the_least_alike
def test_a_head_is_changed_by_its_neighbour_only_through_a_norm_after_attention(case):
    frame = pd.DataFrame([("embed", "L1H0.v"), ("L1H3", "logits")], columns=["sender", "receiver"])
    expected, none = case.run([frame, frame[:0]])
    assert_close(ll.Circuit.from_frame(frame).logits(case.model, case.prompts), expected["logits"])
    is_changed = np.abs(expected["logits"] - none["logits"]).max() > 1e-3
    assert is_changed == hasattr(case.oracle.blocks[1], "post_feedforward_layernorm")


@on_the_least_alike
def test_exact_drops(case, monkeypatch):
    monkeypatch.setattr("lnf_lens.circuits.attribution._REST_SETS", 1)
    frame = ll.attribute(case.model, case.prompts).verify(top=40).to_frame()
    # The largest path into each kind of receiver.
    chosen = frame.groupby(frame["receiver"].str.replace(r"L\d+H\d+|\d", "", regex=True)).head(1)
    clean, *patched = case.run([chosen[:0], *(chosen.iloc[[k]] for k in range(len(chosen)))], without=True)
    assert_close(chosen["exact"], [(clean["logit_diff"] - each["logit_diff"]).mean() for each in patched])


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe", "gpt_oss", "olmo3"], indirect=True)
def test_a_random_circuit_in_other_families(case):
    assert_runs_as_the_oracle(case, case.paths.sample(frac=0.7, random_state=1), without=False)
