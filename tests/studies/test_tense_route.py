"""The parts `route` and `feature`, on a tiny model that is trained here to keep the tense."""

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lnf_lens as ll
from lnf_lens.studies.tense import feature, route
from lnf_lens.studies.tense.dimensions import _rank_text
from lnf_lens.studies.tense.roles import roles, roles_sentence
from support.commands import read_csv, run


@pytest.fixture(scope="module")
def trained(tiny_folder, tiny_model, tmp_path_factory):
    """Its folder."""
    prompts = ll.tense_prompts(tiny_model("gpt2"), examples=48, style="zero_shot", same_length=True)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(tiny_folder("gpt2"))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(80):
        batch = prompts.take(range(step % 2 * 24, step % 2 * 24 + 24))
        logits = model(batch.right_padded_ids).logits[batch.marks("last")]
        differences = logits.gather(1, batch.answers[:, :1]) - logits.gather(1, batch.foils[:, :1])
        optimiser.zero_grad()
        torch.nn.functional.softplus(-differences).mean().backward()
        optimiser.step()
    folder = tmp_path_factory.mktemp("trained")
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_folder("gpt2")).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def study(trained):
    return ll.TenseStudy(ll.load_model(trained, device="cpu"), examples=48, style="zero_shot", layers=[0])


def test_the_route_is_a_circuit_to_build_on(study, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(route, "_LEARNING_STEPS", 4)
    options = ["--examples", 24, "--style", "zero_shot", "--parts", "route", "--out", tmp_path]
    assert run("tense", "--model", trained, *options) == 0
    text, circuit = repr(ll.load(tmp_path)), ll.load(tmp_path / "route.safetensors")
    assert "goes straight from the verb" in text and "When is the tense decided?" in text and "nan" not in text.split()
    assert set(circuit.to_frame()["position"]) <= {
        "src_verb_tok",
        "rest_of_source",
        "paraphrase",
        "pre_verb_gen",
        "answer",
    }

    prompts = ll.tense_prompts(study.model, examples=24, style="zero_shot", same_length=True)
    verbs = prompts.columns["verb"]
    assert set(verbs[circuit.held_out]).isdisjoint(verbs.drop(circuit.held_out))
    curve = read_csv(tmp_path / "route_curve.csv").query("ranking == 'learned' and paths == @circuit.__len__()")
    found = circuit.evaluate(study.model, prompts.take(circuit.held_out)).kl_explained
    assert found == pytest.approx(curve["kl_explained"].item(), abs=1e-3) and found > 0.5


def test_the_straight_share_is_that_of_plain_hooks(study):
    lm, prompts = study.model, study.even_prompts
    other, between = prompts.paired(), prompts.locate("after_src_verb")[..., None]
    _, cache = lm.run_with_cache(other.tokens, attention_mask=other.mask)
    names = [f"blocks.{layer}.hook_resid_pre" for layer in range(lm.cfg.n_layers)]
    hooks = [(name, lambda stream, hook, name=name: torch.where(between, cache[name], stream)) for name in names]
    patched = ll.intervene(lm, prompts, hooks)
    counterfactual = ll.intervene(lm, other, []).clean.mean()
    expected = (patched.intervened.mean() - counterfactual) / (patched.clean.mean() - counterfactual)
    assert route.straight_share(study, prompts)[0] == pytest.approx(expected, abs=1e-3)


def test_roles_in_a_planted_circuit():
    rows = [
        ("embed", "L0H0.v", "src_verb_tok", 2.0),
        ("L0H0", "L1H1.v", "rest_of_source", 1.5),
        ("L1H1", "logits", "pre_verb_gen", 1.4),
        # This head only works on the verb's own token, and the next is too weak to name.
        ("embed", "L0H2.v", "src_verb_tok", 3.0),
        ("L0H2", "L1H3.v", "src_verb_tok", 0.01),
        ("L1H3", "logits", "pre_verb_gen", 0.01),
    ]
    table = roles(pd.DataFrame(rows, columns=["sender", "receiver", "position", "exact"]))
    assert roles_sentence(table, 0.05) == (
        "The verb is read by L0H0 (2.00); the tense is relayed from the tokens after it by L1H1 (1.50); and it is "
        "written onto the logits by L1H1 (1.40)."
    )
    assert roles_sentence(table, 9).count("no part") == 3


@pytest.mark.parametrize("later", ["src_verb_tok..pre_verb_gen", "answer"])
def test_a_reader_may_send_in_a_gap_or_on_the_answers_own_tokens(later):
    rows = [("embed", "L0H0.v", "src_verb_tok", 2.0), ("L0H0", "MLP1", later, 1.5)]
    table = roles(pd.DataFrame(rows, columns=["sender", "receiver", "position", "exact"]))
    assert roles_sentence(table, 0.05).startswith("The verb is read by L0H0")


def test_the_features_table_is_what_its_subspaces_give(study, monkeypatch):
    monkeypatch.setattr(feature, "_RANKS", (1, 32))
    # One direction never passes, so the search must go on to the next rank.
    monkeypatch.setattr(feature, "is_enough", lambda patches, whole_share: patches["rank"] > 1)
    part = study.feature()
    table = part.tables["subspaces"].query("feature == 'tense'")
    # In layer 0 the two tenses differ at the verb alone.
    whole = table.query("patched == 'whole stream'").set_index("position")["share"]
    assert whole.to_dict() == pytest.approx({"after_src_verb": 0, "pre_verb_gen": 0, "src_verb_tok": 1}, abs=1e-3)
    assert repr(part).count("so nothing was fitted") >= 2 and "nan" not in repr(part).split()
    subspace, learned = study.subspaces["tense", "src_verb_tok", 0], table.query("patched == 'learned'")
    assert learned["rank"].tolist() == [1, 32] and learned["share"].iloc[1] == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(part.tables["subspace_vectors"].filter(regex=r"d\d")[:32], subspace.basis.T)

    is_seen = np.array([key in subspace._seen for key in study.even_prompts.keys])
    training, unseen = study.even_prompts.take(is_seen), study.even_prompts.take(~is_seen)
    assert set(training.columns["verb"]).isdisjoint(unseen.columns["verb"])
    line = ll.fit_subspace(study.model, training, 0, "src_verb_tok", steps=12, match="whole stream")
    assert line.evaluate(unseen).share == pytest.approx(learned["share"].iloc[0], abs=1e-2)


@pytest.mark.parametrize(
    ("highs", "expected"), [([0.5], "1 in layer 3"), ([0.4, 0.46], "2 in layer 3"), ([0.3, 0.4], "over 2 in layer 3")]
)
def test_more_dimensions_are_needed_only_where_fewer_clearly_fall_short(highs, expected):
    rows = [("whole stream", 32, 0.5, 0.6), *(("learned", rank, 0.25, high) for rank, high in enumerate(highs, 1))]
    table = pd.DataFrame(rows, columns=["patched", "rank", "share", "share_high"]).assign(layer=3, share_low=0.1)
    assert _rank_text(table).startswith(expected)


def test_a_model_that_ignores_the_tense_has_no_route_and_no_dimension(lm):
    study = ll.TenseStudy(lm, examples=16, style="zero_shot", layers=[1])
    study.gap = lambda prompts: (0.1, -0.2, 0.4)
    text = repr(study.run(["route", "feature"]))
    assert (
        "no route to find" in text and "no cause to look for" in text and "enough" not in text and not study.subspaces
    )
