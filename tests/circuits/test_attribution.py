"""Estimates and their verification on other kinds of prompts and models."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import lnf_lens as ll
from lnf_lens.benchmarks.usual_circuits import UsualCircuits, hooked_gpt2
from support import pairs
from support.boolean import random_model


def by_example(oracle, rows, metric="logit_diff", steps=2):
    return np.array([oracle.estimates(row, steps, [metric])[metric]["paths"].sum(0) for row in rows])


def assert_matches(model, prompts, oracle, rows, metric="logit_diff"):
    """In the estimates, and in a random circuit."""
    expected = by_example(oracle, rows, metric).mean(0)
    scale = min(1, np.abs(expected).max())
    assert scale > 1e-4
    frame = ll.attribute(model, prompts, metric, steps=2).to_frame()
    np.testing.assert_allclose(pairs.in_order(oracle, frame), expected, atol=1e-4 * scale)

    kept = pairs.all_paths(oracle).sample(frac=0.6, random_state=0)
    (expected,) = pairs.run_circuits(oracle, pd.DataFrame(rows), [kept])
    found = ll.Circuit.from_frame(kept).evaluate(model, prompts, metric).values["circuit"]
    np.testing.assert_allclose(found, expected[metric], atol=1e-4 * scale)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_a_shared_header(kind, tiny_model, oracle_of):
    table, header = pairs.ragged(), "The big map was found by a pilot. " * 5
    table[["prompt", "counterfactual"]] = header + table[["prompt", "counterfactual"]]
    prompts = ll.Prompts.from_frame(tiny_model(kind), table.drop(columns=["source", "counterfactual_source"]))
    assert_matches(tiny_model(kind), prompts, oracle_of(kind), table.to_dict("records"))


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_a_noisy_counterfactual(kind, tiny_model, oracle_of):
    model, oracle, table = tiny_model(kind), oracle_of(kind), pairs.ragged()
    prompts = ll.Prompts.from_frame(model, table).with_noise("source", scale=2)
    # The oracle is told the noise, which is read off the stream of an ordinary noisy run.
    noisy, plain = (
        ll.activations(model, each, "resid", layer=0, position="source") for each in (prompts.paired(), prompts)
    )
    rows = table.assign(counterfactual=table["prompt"]).to_dict("records")
    for row, noise in zip(rows, noisy - plain, strict=True):
        at_source = torch.tensor([place == "source" for place in pairs.places(oracle, row)[:-1]])
        row["noise"] = at_source[:, None] * noise.double()
    assert_matches(model, prompts, oracle, rows)


@pytest.mark.parametrize("metric", ["logit_diff", "prob_diff"])
def test_sets_of_answers(metric, lm, oracle_of):
    table = pairs.ragged()
    table["answer"] = [["was", "were"], ["is seen", "is by", "are"], ["was"], ["far", "big"]]
    table["foil"] = [["is", "are by"], ["was"], ["ought", "a"], ["the"]]
    assert_matches(lm, ll.Prompts.from_frame(lm, table), oracle_of("llama"), table.to_dict("records"), metric)


def test_a_pair_that_never_parts_counts_as_no_effect(lm, oracle_of):
    table = pairs.ragged()
    table.loc[1, ["counterfactual", "counterfactual_source"]] = table.loc[1, ["prompt", "source"]].to_numpy()
    assert_matches(lm, ll.Prompts.from_frame(lm, table), oracle_of("llama"), table.to_dict("records"))


def test_a_users_metric(lm):
    prompts = ll.Prompts.from_frame(lm, pairs.sentences()[::5])
    answer, foil = int(prompts.answers[0, 0]), int(prompts.foils[0, 0])
    own = ll.attribute(lm, prompts, lambda logits, clean, example: 2 * (logits[:, answer] - logits[:, foil]))
    np.testing.assert_allclose(own.estimates, 2 * ll.attribute(lm, prompts).estimates, atol=1e-4)


def test_small_batches_and_a_few_steps_at_a_time_change_nothing(lm, monkeypatch):
    prompts = ll.Prompts.from_frame(lm, pairs.ragged())
    monkeypatch.setattr("lnf_lens.circuits.attribution._REST_SETS", 1)
    whole = ll.attribute(lm, prompts, "kl").verify(top=4)
    monkeypatch.setattr("lnf_lens.circuits.task._ENOUGH_NUMBERS", 12 * 32)
    pieces = ll.attribute(lm, prompts, "kl").verify(top=4)
    pd.testing.assert_frame_equal(pieces.to_frame(), whole.to_frame(), atol=1e-4)


def test_the_order_in_which_shards_finish_changes_no_bit(lm, monkeypatch):
    prompts = ll.Prompts.from_frame(lm, pairs.sentences()[::6].assign(group="one"))
    monkeypatch.setattr("lnf_lens.circuits.task._ENOUGH_NUMBERS", 1)
    forward, each = ll.attribute(lm, prompts, steps=1), ll.Job.each
    monkeypatch.setattr(ll.Job, "each", lambda *arguments: reversed(list(each(*arguments))))
    np.testing.assert_array_equal(ll.attribute(lm, prompts, steps=1).estimates, forward.estimates)


def test_estimates_and_their_verification_share_a_folder(lm, tmp_path, monkeypatch):
    monkeypatch.setattr("lnf_lens.circuits.attribution._REST_SETS", 1)
    prompts = ll.Prompts.from_frame(lm, pairs.ragged())
    scores = ll.attribute(lm, prompts, steps=1, job=ll.Job(tmp_path))
    first, second = scores.verify(top=2), scores.verify(top=3)
    np.testing.assert_allclose(first["exact"], second["exact"][:2], atol=1e-5)
    monkeypatch.setattr("lnf_lens.circuits.task.Worker.do", lambda *_: pytest.fail("a finished shard ran again"))
    resumed = ll.attribute(lm, prompts, steps=1, job=ll.Job(tmp_path)).verify(top=3)
    pd.testing.assert_frame_equal(resumed.to_frame(), second.to_frame())


def test_intervals_are_students_over_the_prompts(lm, oracle_of):
    table, oracle = pairs.sentences()[::5], oracle_of("llama")
    values = by_example(oracle, table.to_dict("records"), steps=1)
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    frame = ll.attribute(lm, ll.Prompts.from_frame(lm, table), steps=1).to_frame()
    assert frame["estimate"].abs().is_monotonic_decreasing
    np.testing.assert_allclose(pairs.in_order(oracle, frame, "low"), values.mean(0) - half_width, atol=1e-4)
    np.testing.assert_allclose(pairs.in_order(oracle, frame, "high"), values.mean(0) + half_width, atol=1e-4)


def test_pairs_of_two_lengths_are_left_out_and_named(lm):
    table = pairs.ragged()
    table.loc[1, "counterfactual"] = "A nurse found a map"
    prompts = ll.Prompts.from_frame(lm, table)
    with pytest.warns(Warning, match="1 of 4 prompts are left out.*: 1"):
        scores = ll.attribute(lm, prompts)
    assert scores.left_out == [1]
    others = ll.attribute(lm, prompts.take([0, 2, 3]))
    pd.testing.assert_frame_equal(scores.to_frame()[:50], others.to_frame()[:50], atol=1e-5)
    np.testing.assert_allclose(scores.verify(top=3)["exact"], others.verify(top=3)["exact"], atol=1e-5)

    circuit = ll.Circuit.from_frame(scores.to_frame().head(50))
    with pytest.warns(Warning, match="left out"):
        logits = circuit.logits(lm, prompts)
    assert logits[1].isnan().all()
    torch.testing.assert_close(logits[[0, 2, 3]], circuit.logits(lm, prompts.take([0, 2, 3])))


@pytest.mark.parametrize(("metric", "by_position"), [("kl", False), ("logprob", True)])
def test_exact_drops_and_the_rest(metric, by_position, lm, oracle_of):
    table = pairs.ragged()
    scores = ll.attribute(lm, ll.Prompts.from_frame(lm, table), metric, by_position=by_position)
    frame = scores.to_frame()
    checked, sign = scores.verify(top=4), -1 if metric == "kl" else 1
    singles = [frame.iloc[[k]] for k in range(4)]
    clean, *patched = pairs.run_circuits(oracle_of("llama"), table, [frame[:0], *singles], without=True)
    expected = [sign * (clean[metric] - each[metric]).mean() for each in patched]
    np.testing.assert_allclose(checked["exact"], expected, atol=1e-4)
    assert checked.rest["parts"].sum() == len(frame) - 4
    assert checked.rest["estimate"].sum() == pytest.approx(frame["estimate"][4:].sum(), abs=1e-4)


def test_a_set_of_the_rest_is_patched_together(lm, oracle_of, monkeypatch):
    monkeypatch.setattr("lnf_lens.circuits.attribution._REST_SETS", 1)
    table = pairs.ragged()
    scores = ll.attribute(lm, ll.Prompts.from_frame(lm, table))
    largest = scores.to_frame().head(30)
    clean, circuit = pairs.run_circuits(oracle_of("llama"), table, [pairs.all_paths(oracle_of("llama")), largest])
    expected = (clean["logit_diff"] - circuit["logit_diff"]).mean()
    assert scores.verify(top=30).rest["exact"].tolist() == pytest.approx([expected], abs=1e-4)


@pytest.mark.parametrize(("kind", "by_position"), [("gpt2", True), ("olmo2", False)])
def test_exact_drops_of_heads_and_neurons_are_the_sweeps(kind, by_position, tiny_model, monkeypatch):
    monkeypatch.setattr("lnf_lens.circuits.attribution._REST_SETS", 1)
    model = tiny_model(kind)
    prompts = ll.Prompts.from_frame(model, pairs.sentences()[::5])
    for unit, sweep in (("head", ll.sweep_heads), ("neuron", ll.sweep_neurons)):
        frame = ll.attribute(model, prompts, of=f"{unit}s", by_position=by_position).verify(top=12).to_frame()
        frame = frame[frame["position"].isin(["source", "last"])] if by_position else frame.assign(position="all")
        assert len(frame) >= 3
        for row in frame.head(3).to_dict("records"):
            part = {f"{unit}s": [(row["layer"], row[unit])]}
            effects = sweep(model, prompts, "patch", "logit_diff", position=row["position"], **part)
            assert row["exact"] == pytest.approx(effects.drop.mean(), abs=1e-4)


@pytest.mark.parametrize("steps", [1, 5])
def test_the_usual_way_agrees_and_its_hooked_transformer_is_a_subject(steps, tiny_folder, tiny_model, oracle_of):
    table, oracle, hooked = pairs.sentences()[::7], oracle_of("gpt2"), hooked_gpt2(tiny_folder("gpt2"))
    prompts, usual = ll.Prompts.from_frame(tiny_model("gpt2"), table), UsualCircuits(hooked, batch_size=3)
    expected = by_example(oracle, table.to_dict("records"), steps=steps).mean(0)
    kept = pairs.all_paths(oracle).sample(frac=0.5, random_state=steps)
    (circuit,) = pairs.run_circuits(oracle, table, [kept])

    np.testing.assert_allclose(pairs.in_order(oracle, usual.estimates(prompts, steps)), expected, atol=1e-4)
    np.testing.assert_allclose(usual.logits(prompts, kept), circuit["logits"], atol=1e-4)
    if steps == 5:
        hooked.cfg.use_split_qkv_input = hooked.cfg.use_attn_result = hooked.cfg.use_hook_mlp_in = False
    frame = ll.attribute(hooked, prompts, steps=steps).to_frame()
    np.testing.assert_allclose(pairs.in_order(oracle, frame), expected, atol=1e-4)
    np.testing.assert_allclose(ll.Circuit.from_frame(kept).logits(hooked, prompts), circuit["logits"], atol=1e-4)


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("flip", [[0], [1, 2]])
def test_boolean_paths_into_the_logits_have_closed_forms(flip, steps):
    model, function = random_model(0), ll.BooleanFunction.parse("(x1 & x2) ^ x3 & x1 | x2 & x3")
    prompts = ll.Prompts.from_function(function, flip=[f"x{bit + 1}" for bit in flip])
    drops = ll.LNF.from_model(model).score_drops("patch", flip=flip).numpy() * function.signs[:, None]
    assert np.abs(drops.mean(0)).max() > 1e-3

    frame = ll.attribute(model, prompts, "logit_diff", steps).verify(top=13).to_frame()
    into_logits = frame[frame["receiver"] == "logits"].set_index("sender").loc[["embed", "L0H0", "L0H1", "L0H2"]]
    for column in ("estimate", "exact"):
        np.testing.assert_allclose(into_logits[column], [0, *drops.mean(0)], atol=1e-9)
    one_path = ll.Circuit.from_frame(pd.DataFrame({"sender": ["L0H1"], "receiver": ["logits"]}))
    values = one_path.evaluate(model, prompts, "logit_diff", without=True).values
    np.testing.assert_allclose(values["clean"] - values["circuit"], drops[:, 1], atol=1e-9)


def test_the_model_is_left_as_it_was(lm):
    prompts = ll.Prompts.from_frame(lm, pairs.ragged())
    before = [weight.requires_grad for weight in lm.parameters()]
    with torch.no_grad():
        quiet = ll.attribute(lm, prompts, of="neurons")
    np.testing.assert_array_equal(quiet.estimates, ll.attribute(lm, prompts, of="neurons").estimates)
    assert [weight.requires_grad for weight in lm.parameters()] == before
    assert all(weight.grad is None for weight in lm.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "kl", "steps": 1}, "steps=2"),
        ({"metric": "accuracy"}, "accuracy"),
        ({"metric": lambda logits, clean, example: logits[:, 0].detach()}, "gradient"),
        ({"steps": 0}, "steps"),
        ({"steps": 2.5}, "steps"),
        ({"of": "edges"}, "paths"),
        ({"by_position": ["verb"]}, "verb"),
        ({"by_position": ["all", "source"]}, "overlaps"),
    ],
)
def test_bad_options_are_refused(options, message, lm):
    with pytest.raises(ll.LensError, match=message):
        ll.attribute(lm, ll.Prompts.from_frame(lm, pairs.ragged()), **options)


def test_what_has_no_estimates_is_refused(lm, tiny_model):
    table = pairs.ragged()
    with pytest.raises(ll.LensError, match="counterfactual"):
        ll.attribute(lm, ll.Prompts.from_frame(lm, table[["prompt", "answer", "foil"]]))
    with pytest.raises(ll.LensError, match="as many tokens"):
        ll.attribute(lm, ll.Prompts.from_frame(lm, table.assign(counterfactual=table["counterfactual"] + " box")))
    with pytest.raises(ll.LensError, match="gpt_neo"):
        ll.attribute(tiny_model("gpt_neo"), ll.Prompts.from_frame(lm, table))
    with pytest.raises(ll.LensError, match="no neurons"):
        ll.attribute(random_model(0), ll.Prompts.from_function(ll.BooleanFunction.parse("parity:3")), of="neurons")
    with pytest.raises(ll.LensError, match="top"):
        ll.attribute(lm, ll.Prompts.from_frame(lm, table)).verify(top=0)
