"""Activations, direct effects and the logit lens, against plain Hugging Face hooks."""

from itertools import product

import numpy as np
import pytest
import torch

import lnf_lens as ll
from support import tiny
from support.edit_oracle import assert_equal

COMPONENTS = ["resid", "resid_post", "attn", "mlp", "head", "q", "k", "v", "neuron"]
ONE_TOKEN = tiny.frame().iloc[[1, 3]].assign(answer=["was", "map"], foil=["is", "box"])


@pytest.mark.parametrize(("kind", "fast"), [*product(tiny.ARCHITECTURES, [True]), ("gemma2", False)])
def test_activations(kind, fast, setup_of):
    model, prompts, oracle = setup_of(kind)
    recipe = ll.hooks.zero(model, prompts, [(0, 1)], position="source")
    for component in COMPONENTS:
        found = ll.activations(model, prompts, component, 1, "all", given=recipe, fast=fast)
        assert found[prompts.mask == 0].isnan().all()
        for number, row in enumerate(oracle.rows):
            expected = oracle.read(row, component, 1, [oracle.zeroing(row, "head", 0, 1, "source")])
            torch.testing.assert_close(found[number, -len(expected) :], expected, atol=1e-4, rtol=1e-4)
    patterns = ll.activations(model, prompts, "pattern", 1, fast=fast)
    for number, row in enumerate(oracle.rows):
        expected = oracle.clean(row["prompt"])["pattern", 1][:, -1]
        padded = torch.nn.functional.pad(expected, (int(prompts.padding[number]), 0))
        torch.testing.assert_close(patterns[number, 0], padded, atol=1e-5, rtol=1e-4)


def at_fixed_scale(norm, part, whole):
    """What `part` adds to the norm's output, less its bias."""
    if isinstance(norm, torch.nn.LayerNorm):
        part, whole = part - part.mean(), whole - whole.mean()
    gain = 1 + norm.weight if "Gemma" in type(norm).__name__ else norm.weight
    return gain * part / whole.square().mean().sqrt()


def writes_at_the_last_token(oracle, row):
    writes = [oracle.read(row, "resid", 0)[-1]]
    for layer in range(3):
        z, project = oracle.read(row, "head", layer)[-1], oracle.out_projection(layer)
        for alone in torch.eye(4)[..., None] * z:
            write = project(alone.flatten()) - project(0 * z.flatten())
            if oracle.writer(layer, "attn") is not oracle.attention(layer):
                write = at_fixed_scale(oracle.writer(layer, "attn"), write, project(z.flatten()))
            writes.append(write)
        writes.append(oracle.read(row, "mlp", layer)[-1])
    return writes


def test_direct_effects(each_architecture):
    model, _, oracle = each_architecture
    effects = ll.direct_effects(model, ll.Prompts.from_frame(model, ONE_TOKEN))
    unembedding, norm, expected, totals = oracle.model.get_output_embeddings().weight, oracle.final_norm(), [], []
    for row in ONE_TOKEN.to_dict("records"):
        ((answer,),), ((foil,),) = oracle.ending_ids(row, "answer"), oracle.ending_ids(row, "foil")
        direction, final = unembedding[answer] - unembedding[foil], oracle.read(row, "resid_post", 2)[-1]
        expected.append(
            [at_fixed_scale(norm, part, final) @ direction for part in writes_at_the_last_token(oracle, row)]
        )
        totals.append(norm(final) @ direction)
    assert_equal(effects.select(component=["embed", "head", "mlp"]), expected, atol=5e-4)
    np.testing.assert_allclose(effects.drop.sum(1), totals, atol=5e-4)


def lens_logprob(oracle, row, column, blocks):
    (ending,), prompt = oracle.ending_ids(row, column), oracle.ids(row["prompt"])
    streams = []
    place = ("resid_post", blocks - 1) if blocks else ("resid", 0)
    oracle.logits(prompt + ending[:-1], [(*place, lambda x: streams.append(x.clone()))])
    logits = oracle.model.get_output_embeddings()(oracle.final_norm()(streams[0][len(prompt) - 1 :]))
    if cap := getattr(oracle.model.config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    return logits.log_softmax(-1)[range(len(ending)), ending].sum(), int(logits[0].argmax())


@pytest.mark.parametrize("frame", [ONE_TOKEN, tiny.frame().iloc[[1, 3]]], ids=["one token", "several"])
def test_logit_lens(frame, each_architecture):
    model, _, oracle = each_architecture
    lens = ll.logit_lens(model, ll.Prompts.from_frame(model, frame), "logprob")
    rows = frame.to_dict("records")
    expected = np.array([[lens_logprob(oracle, row, "answer", blocks) for blocks in range(4)] for row in rows])
    assert lens.effects.path == "fast" and np.ptp(expected[..., 0], axis=1).min() > 0.05
    np.testing.assert_allclose(lens.values, expected[..., 0], atol=3e-4)
    assert lens.to_frame()["top_token"].tolist() == [oracle.tokenizer.decode([int(k)]) for k in expected[..., 1].flat]


def test_the_lens_never_sees_a_later_edit_of_the_stream(setup_of):
    model, several, _ = setup_of("llama")
    prompts = ll.Prompts.from_frame(model, ONE_TOKEN)
    steered = ll.logit_lens(model, prompts, given=ll.hooks.add(model, prompts, torch.ones(32), layers=2)).values
    change = np.abs(steered - ll.logit_lens(model, prompts).values).max(0)
    assert change[:3].max() < 1e-5 < 0.01 < change[3]
    with pytest.raises(ll.LensError, match="one-token answers"):
        ll.logit_lens(model, several, given=ll.hooks.add(model, several, torch.ones(32), layers=2))


RESULTS = {
    "neurons": lambda *both: ll.sweep_neurons(*both, layers=[1, 2]),
    "paths": lambda *both: ll.sweep_paths(*both, "logits"),
    "sets of paths": lambda *both: ll.sweep_paths(*both, "MLP2", metric=["kl", "logprob"], senders=SENDERS),
    "direct effects": ll.direct_effects,
    "groups": lambda *both: ll.sweep_heads(*both, component=["q", "k", "v"]),
    "heads beside MLPs": lambda *both: ll.ablate_model(*both, component=["head", "k", "mlp"]).effects,
}
SENDERS = ["embed", ["L0H1", "MLP0"], "L1H1"]


@pytest.mark.parametrize("name", RESULTS)
def test_a_saved_result_draws_each_drop_in_its_own_place(name, lm, tmp_path):
    effects = RESULTS[name](lm, ll.Prompts.from_frame(lm, ONE_TOKEN))
    effects.save(tmp_path / "effects")
    drawn = {}
    for trace in ll.load(tmp_path / "effects").plot().data:
        if trace.type == "heatmap":
            drawn |= {(trace.xaxis, *cell): value for cell, value in np.ndenumerate(trace.z) if not np.isnan(value)}
        elif trace.type == "bar":
            drawn |= {(trace.xaxis, trace.name, x): value for x, value in zip(trace.x, trace.y, strict=True)}
    np.testing.assert_allclose(sorted(drawn.values()), sorted(effects.drop.mean(0)), atol=1e-6)


def test_heads_that_share_a_key_are_drawn_as_one_group(setup_of):
    heatmap = ll.sweep_heads(*setup_of("llama")[:2], component="k").plot().data[0]
    assert heatmap.x == ("0 to 1", "2 to 3")
