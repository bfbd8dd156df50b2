"""Finding a circuit, and using it."""

import json
import re
from functools import partial

import distributed
import numpy as np
import pandas as pd
import pytest
import torch

import lnf_lens as ll
from lnf_lens.benchmarks.usual_circuits import hooked_gpt2
from lnf_lens.models import bridge
from support import pairs
from support.boolean import planted


@pytest.fixture(scope="module")
def prompts(lm):
    return ll.Prompts.from_frame(lm, pairs.sentences())


@pytest.fixture(scope="module")
def circuit(lm, prompts):
    return ll.find_circuit(lm, prompts, paths=24, learning_steps=30)


@pytest.fixture(autouse=True)
def short_curves(monkeypatch):
    """On a tiny model the curve is most of the cost. Only the module's own `circuit` has it whole."""
    monkeypatch.setattr("lnf_lens.circuits.search._curve_sizes", lambda graph: [])


def paths_of(circuit):
    return set(circuit.to_frame()[["sender", "receiver"]].itertuples(index=False, name=None))


def of_paths(*paths):
    return ll.Circuit.from_frame(pd.DataFrame(paths, columns=["sender", "receiver"]))


def test_the_curve_and_the_exact_drops_are_the_oracles_on_the_held_out_prompts(circuit, oracle_of):
    oracle, table, frame = oracle_of("llama"), pairs.sentences().iloc[circuit.held_out], circuit.to_frame()
    assert (len(circuit), len(table)) == (24, 8)
    frames = [pairs.all_paths(oracle), frame[:0], frame, circuit.resized(64).to_frame()]
    clean, none, *found = pairs.run_circuits(oracle, table, frames)
    curve = circuit.curve.set_index(["ranking", "paths"])
    assert set(circuit.curve["ranking"]) == {"learned", "estimates", "random"}
    for size, own in zip((24, 64), found, strict=True):
        gain, gap = ((each["logit_diff"] - none["logit_diff"]).mean() for each in (own, clean))
        row = curve.loc["learned", size]
        assert row["recovered"] == pytest.approx(gain / gap, abs=1e-3)
        assert row["kl_explained"] == pytest.approx(1 - own["kl"].mean() / none["kl"].mean(), abs=1e-3)
        assert row["kl_explained_low"] < row["kl_explained"] < row["kl_explained_high"]
    (patched,) = pairs.run_circuits(oracle, table, [frame[:1]], without=True)
    assert frame["exact"][0] == pytest.approx((clean["logit_diff"] - patched["logit_diff"]).mean(), abs=1e-4)


def test_learning_beats_the_estimates_which_beat_chance(circuit):
    explained = circuit.curve.groupby("ranking")["kl_explained"].mean()
    assert explained["learned"] > explained["estimates"] > explained["random"]


def test_the_held_out_prompts_play_no_part(lm, prompts):
    """Neither in the ranking nor in the choice of a size."""
    first = ll.find_circuit(lm, prompts, explain=0.5, learning_steps=5)
    table = pairs.sentences()
    for column in ("prompt", "counterfactual"):
        table.loc[first.held_out, column] += " by a nurse"
    second = ll.find_circuit(lm, ll.Prompts.from_frame(lm, table), explain=0.5, learning_steps=5)
    assert second.held_out == first.held_out
    pd.testing.assert_frame_equal(*(each.resized(100).to_frame() for each in (first, second)))
    assert paths_of(first) == paths_of(second)
    assert not np.allclose(first.curve["kl_explained"], second.curve["kl_explained"], atol=1e-3)


def test_groups_copies_and_mirrored_pairs_stay_together(lm):
    grouped = pairs.sentences().assign(group=np.arange(32) % 8)
    few = pairs.sentences()[:8]
    mirrored = few.assign(prompt=few["counterfactual"], counterfactual=few["prompt"])
    repeated = pd.concat([few, few, mirrored, mirrored])[["prompt", "counterfactual", "answer", "foil"]]
    chosen = []
    for seed, table in enumerate([grouped, repeated]):
        held_out = ll.find_circuit(lm, ll.Prompts.from_frame(lm, table), 24, learning_steps=0, seed=seed).held_out
        assert sorted(np.bincount(np.array(held_out) % 8, minlength=8)) == [0] * 6 + [4] * 2
        chosen.append(held_out)
    assert chosen[0] != chosen[1]


@pytest.mark.parametrize("size", [3, 10, 24, 100])
def test_there_are_no_dead_ends(size, circuit):
    links = {(sender, re.sub(r"\.[qkv]", "", receiver)) for sender, receiver in paths_of(circuit.resized(size))}
    assert 0 < len(circuit.resized(size)) <= size
    assert {sender for sender, _ in links} - {"embed"} == {node for _, node in links} - {"logits"}


def test_a_planted_circuit_is_found(tiny_folder, prompts, tiny_model):
    model = hooked_gpt2(tiny_folder("gpt2"))
    # Only head 0.2 and MLP 1 write, and the head attends evenly whatever its queries and keys read.
    with torch.no_grad():
        for layer, block in enumerate(model.blocks):
            block.attn.W_O[[head for head in range(4) if (layer, head) != (0, 2)]] = 0
            block.attn.W_Q[:], block.attn.b_Q[:] = 0, 0
            block.mlp.W_out *= layer == 1
    prompts = ll.Prompts.from_frame(tiny_model("gpt2"), pairs.sentences())
    circuit = ll.find_circuit(model, prompts, explain=0.999, learning_steps=20)
    assert paths_of(circuit) == {("embed", "L0H2.v"), ("L0H2", "MLP1"), ("L0H2", "logits"), ("MLP1", "logits")}
    assert circuit.evaluate(model, prompts).kl_explained == pytest.approx(1, abs=1e-4)


def test_a_boolean_cube_is_used_whole_and_a_constant_head_is_left_out():
    model, prompts = planted(([0, 0], 5, [0, 0], 1)), ll.Prompts.from_function(ll.BooleanFunction.parse("x1 ^ x2"))
    circuit = ll.find_circuit(model, prompts, explain=0.99, learning_steps=20)
    assert circuit.held_out == [0, 1, 2, 3] and "[" not in circuit.findings()[0]
    assert {sender for sender, receiver in paths_of(circuit) if receiver == "logits"} == {"L0H0", "L0H1"}
    assert circuit.evaluate(model, prompts).kl_explained >= 0.99


def test_explain_gives_about_the_fewest_paths(lm, prompts):
    circuit = ll.find_circuit(lm, prompts, explain=0.8, learning_steps=5)
    seen = prompts.take(sorted(set(range(32)) - set(circuit.held_out)))
    fewer = circuit.resized(len(circuit) * 3 // 4)
    assert fewer.evaluate(lm, seen).kl_explained < 0.8 <= circuit.evaluate(lm, seen).kl_explained


def test_a_circuit_found_by_position(lm, prompts, oracle_of, tmp_path):
    circuit = ll.find_circuit(lm, prompts, 40, by_position=True, learning_steps=5)
    frame, table = circuit.to_frame(), pairs.sentences().iloc[circuit.held_out]
    assert {"source", "last"} <= set(frame["position"]) <= {"source", "source..last", "last"}
    own, none = pairs.run_circuits(oracle_of("llama"), table, [frame, frame[:0]])
    explained = circuit.curve.set_index(["ranking", "paths"])["kl_explained"]["learned", len(circuit)]
    assert explained == pytest.approx(1 - own["kl"].mean() / none["kl"].mean(), abs=1e-3)

    circuit.save(tmp_path / "circuit.safetensors")
    frame.to_csv(tmp_path / "circuit.csv", index=False)
    for copy in (
        ll.load(tmp_path / "circuit.safetensors"),
        ll.Circuit.from_frame(pd.read_csv(tmp_path / "circuit.csv")),
    ):
        np.testing.assert_allclose(copy.logits(lm, prompts.take(circuit.held_out)), own["logits"], atol=1e-4)


def at(*places, **options):
    paths = pd.DataFrame({"sender": ["embed", "L0H0"], "receiver": ["L0H0.v", "logits"]})
    return ll.Circuit.from_frame(paths.merge(pd.DataFrame({"position": places}), how="cross"), **options)


def with_token(prompts, name, index):
    return prompts.with_span(name, index, index + 1)


def test_a_gap_that_no_prompt_has_and_positions_that_overlap_are_refused(lm, prompts):
    prompts = with_token(prompts, "noun", prompts.index_of("source") - 1)
    with pytest.raises(ll.LensError, match=r"none of these prompts has a token at 'source\.\.noun'"):
        at("source..noun").evaluate(lm, prompts)
    with pytest.raises(ll.LensError, match="overlaps"):
        at("source", "verb").evaluate(lm, with_token(prompts, "verb", prompts.index_of("source")))


def test_a_gap_keeps_its_meaning_or_is_refused_when_a_frame_loses_its_positions(lm, prompts, tmp_path):
    """The noun comes after the source in every other prompt, where no token is then at "source..last"."""
    noun = prompts.index_of("source") + torch.tensor([-1, 1]).repeat(16)
    prompts = with_token(prompts, "noun", noun).take(range(4))
    frame = ll.attribute(lm, prompts, steps=1, by_position=True).to_frame().query("position == 'source..last'")
    logits = ll.Circuit.from_frame(frame).logits(lm, prompts, without=True)
    is_unchanged = (logits - lm(prompts.tokens, attention_mask=prompts.mask)[:, -1]).abs().amax(1) < 1e-4
    assert is_unchanged.tolist() == [False, True, False, True]

    frame.to_csv(tmp_path / "circuit.csv", index=False)
    reread = pd.read_csv(tmp_path / "circuit.csv")
    guessed = ll.Circuit.from_frame(reread)
    guessed.save(tmp_path / "circuit.safetensors")
    for copy in (guessed, ll.Circuit.from_frame(guessed.to_frame()), ll.load(tmp_path / "circuit.safetensors")):
        with pytest.raises(ll.LensError, match="whether 'noun' is one"):
            copy.logits(lm, prompts)
    told = ll.Circuit.from_frame(reread, positions=["noun", "source"])
    torch.testing.assert_close(told.logits(lm, prompts, without=True), logits)


def test_the_order_of_a_frames_rows_does_not_decide_whose_the_last_token_is(lm, prompts):
    prompts = with_token(prompts, "cue", prompts.lengths - torch.tensor([1, 2]).repeat(16)).take(range(2))
    frame = at("last", "cue").to_frame().query("position == 'cue' or receiver == 'logits'")
    frame = pd.concat([frame, at("source").to_frame()]).query("position != 'cue' or receiver != 'logits'")
    forward, backward = (ll.Circuit.from_frame(each).logits(lm, prompts) for each in (frame, frame[::-1]))
    torch.testing.assert_close(forward, backward)


def test_an_edited_circuit_is_drawn_in_the_prompts_order():
    circuit = at("answer", "last", "source..last", "source", "start..source", positions="source")
    assert circuit.plot().layout.xaxis.ticktext == ("start..source", "source", "source..last", "last", "answer")
    with pytest.raises(ll.LensError, match="column of numbers"):
        circuit.plot("sender")


def test_a_json_graph_remembers_its_models_shape(circuit, lm, prompts, tmp_path):
    graph = circuit.graph_json()
    circuit.to_json(tmp_path / "ours.json")
    assert ll.Circuit.from_json(tmp_path / "ours.json").graph_json() == graph

    graph["cfg"]["n_heads"] = 16
    (tmp_path / "theirs.json").write_text(json.dumps(graph))
    ll.Circuit.from_json(tmp_path / "theirs.json").save(tmp_path / "theirs.safetensors")
    with pytest.raises(ll.LensError, match="3 layers of 16 heads"):
        ll.load(tmp_path / "theirs.safetensors").evaluate(lm, prompts)


def test_what_a_result_says_of_itself(lm, prompts):
    two = prompts.take([0, 31])
    circuit = ll.find_circuit(lm, two, 24, learning_steps=0)
    assert "too few" in circuit.findings()[-1]
    assert "without the circuit" in repr(circuit.evaluate(lm, two, without=True))


def test_a_search_that_goes_wrong_says_so(lm, prompts, monkeypatch):
    find = partial(ll.find_circuit, lm, prompts.take([0, 31]), 24)
    monkeypatch.setattr("lnf_lens.circuits.search.best_paths", lambda graph, ranking, size: ranking[:1])
    with pytest.warns(Warning, match="only 1 of 24 paths"):
        find(learning_steps=0)
    monkeypatch.setattr("lnf_lens.circuits.learning._LEAST_KL", np.nan)
    with pytest.raises(ll.LensError, match="not finite"):
        find(learning_steps=1)


def test_a_saved_circuit_is_the_same(circuit, tmp_path):
    circuit.save(tmp_path / "circuit.safetensors")
    loaded = ll.load(tmp_path / "circuit.safetensors")
    pd.testing.assert_frame_equal(loaded.to_frame(), circuit.to_frame(), check_dtype=False)
    pd.testing.assert_frame_equal(loaded.curve, circuit.curve, check_dtype=False)
    assert loaded.held_out == circuit.held_out
    assert paths_of(loaded.resized(50)) == paths_of(circuit.resized(50))


def test_a_job_resumes_without_running_again(lm, prompts, tmp_path, monkeypatch):
    find = partial(ll.find_circuit, lm, prompts, 8, learning_steps=3)
    unsaved, first = find(), find(job=ll.Job(tmp_path))
    monkeypatch.setattr("lnf_lens.circuits.task.Worker.do", lambda *_: pytest.fail("a finished shard ran again"))
    second = find(job=ll.Job(tmp_path))
    for each in (first, second, ll.load(tmp_path)):
        pd.testing.assert_frame_equal(each.to_frame(), unsaved.to_frame(), check_dtype=False)


def test_dask_finds_the_same_circuit(lm, prompts, request):
    """These workers are threads, which start at once. The work and the model travel to them as to any others."""
    bridge._on_worker.cache_clear()
    request.addfinalizer(bridge._on_worker.cache_clear)
    find = partial(ll.find_circuit, lm, prompts.take(range(8)), 24, by_position=True, learning_steps=2)
    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options = {"processes": False, "n_workers": 2, **loopback}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        found = find(job=ll.Job(client=client))
    expected = find()
    assert bridge._on_worker.cache_info().misses == 1
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), atol=1e-5)
    pd.testing.assert_frame_equal(found.curve, expected.curve, atol=1e-5)


def test_comparing():
    shared, left, right = ("embed", "MLP0"), ("MLP0", "logits"), ("embed", "logits")
    comparison = of_paths(shared, left).compare(of_paths(right, shared, shared))
    assert comparison.overlap == pytest.approx(1 / 3)
    found = comparison.to_frame().set_index(["sender", "receiver"])["in"].to_dict()
    assert found == {shared: "both", left: "first", right: "second"}


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (("a0.h1", "logits"), "sender is named like"),
        (("embed", "L1H1"), "receiver is named like"),
        ((None, "logits"), "sender is named like"),
        (("L0H4", "logits"), "no L0H4"),
        (("embed", "MLP3"), "no MLP3"),
        (("L1H0", "L1H1.q"), "no path"),
        (("MLP1", "MLP1"), "no path"),
    ],
)
def test_a_path_that_the_model_lacks_is_refused(path, message, lm, prompts):
    with pytest.raises(ll.LensError, match=message):
        of_paths(path).evaluate(lm, prompts)


def test_in_a_parallel_block_a_head_has_no_path_into_the_mlp(tiny_model, prompts):
    with pytest.raises(ll.LensError, match="no path"):
        of_paths(("L1H0", "MLP1")).evaluate(tiny_model("gpt_neox"), prompts)


@pytest.mark.parametrize("position", ["verb", "last..source", "source..start", "start", "source..source"])
def test_a_place_that_the_prompts_lack_is_refused(position, lm, prompts):
    frame = pd.DataFrame({"sender": ["embed"], "receiver": ["L0H0.v"], "position": [position]})
    with pytest.raises(ll.LensError, match=re.escape(position)):
        ll.Circuit.from_frame(frame).evaluate(lm, prompts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"paths": 0}, "paths"),
        ({"paths": 0.9}, "paths"),
        ({"paths": 8, "explain": 0.9}, "not both"),
        ({"explain": 90}, "between 0 and 1"),
        ({"held_out": 0}, "between 0 and 1"),
        ({"learning_steps": -1}, "learning_steps"),
        ({"by_position": None}, "by_position"),
    ],
)
def test_bad_options_are_refused(options, message, lm, prompts):
    with pytest.raises(ll.LensError, match=message):
        ll.find_circuit(lm, prompts, **options)


def test_prompts_with_nothing_to_find_are_refused(lm):
    table = pairs.sentences()[["prompt", "counterfactual", "answer", "foil"]]
    with pytest.raises(ll.LensError, match="two groups"):
        ll.find_circuit(lm, ll.Prompts.from_frame(lm, table.assign(group="all")))
    with pytest.raises(ll.LensError, match="nothing to explain"):
        ll.find_circuit(lm, ll.Prompts.from_frame(lm, table.assign(counterfactual=table["prompt"])))
