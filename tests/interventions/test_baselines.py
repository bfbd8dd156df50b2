"""Reference means, `keep_only`, noise, `given=` and the finer parts, against plain Hugging Face hooks."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

import lnf_lens as ll
from lnf_lens.engine import batches
from lnf_lens.engine.engine import Engine
from support import tiny
from support.edit_oracle import adding, assert_equal, from_end, setting

OTHERS = tiny.frame().iloc[[0, 2]]


def reference(model):
    return ll.Prompts.from_frame(model, OTHERS[["prompt", "source"]], answers=False)


@pytest.mark.parametrize(("position", "per_position"), [("source", False), ("all", True)])
def test_means_from_other_prompts(position, per_position, each_architecture):
    model, prompts, oracle = each_architecture
    options = {"position": position, "reference": reference(model), "per_position": per_position}
    mean = oracle.mean(OTHERS.to_dict("records"), "head", 0, position, per_position)
    expected = [[oracle.drop_of(row, [oracle.replacing(row, "head", 0, 2, position, mean)])] for row in oracle.rows]
    assert_equal(ll.sweep_heads(model, prompts, "mean", heads=[(0, 2)], **options), expected)
    assert_equal(ll.intervene(model, prompts, ll.hooks.mean(model, prompts, [(0, 2)], **options)), expected)


def test_keep_only(each_architecture):
    model, prompts, oracle = each_architecture
    kept = {(0, 1): ["source", "last"], (1, 0): ["all"], (2, 3): ["last"]}
    means = [oracle.mean(OTHERS.to_dict("records"), "head", layer, "all", True) for layer in range(3)]
    expected = []
    for row in oracle.rows:
        count, edits = len(oracle.ids(row["prompt"])), []
        for layer, head in product(range(3), range(4)):
            stay = {token for name in kept.get((layer, head), []) for token in oracle.tokens_at(row, "prompt", name)}
            tokens = [token for token in range(count) if token not in stay]
            edits.append(("head", layer, setting((tokens, head), from_end(means[layer], count)[tokens, head])))
        expected.append([oracle.drop_of(row, edits)])
    recipe = ll.hooks.keep_only(model, prompts, kept, reference=reference(model))
    assert_equal(ll.intervene(model, prompts, recipe), expected)


def noise_of(model, noisy):
    return ll.activations(model, noisy.paired(), "resid", 0, "all") - ll.activations(model, noisy, "resid", 0, "all")


def test_noise_is_seeded_scaled_and_restored(each_architecture):
    model, prompts, oracle = each_architecture
    noisy = prompts.with_noise("source", scale=2, seed=1)
    noise, at_source = noise_of(model, noisy).nan_to_num(), prompts.locate("source")
    assert noise[at_source].all() and not noise[~at_source].any()
    torch.testing.assert_close(noise_of(model, noisy.take([1]))[0], noise[1, int(prompts.padding[1]) :])
    assert not torch.allclose(noise_of(model, prompts.with_noise("source", 2, seed=2))[at_source], noise[at_source])
    embeddings = oracle.model.get_input_embeddings()(torch.arange(oracle.model.config.vocab_size))
    everywhere = noise_of(model, prompts.with_noise("all", scale=2))[prompts.mask.bool()]
    assert float(everywhere.std() / embeddings.std()) == pytest.approx(2, rel=0.12)

    expected = []
    for number, row in enumerate(oracle.rows):
        corrupt = ("resid", 0, adding(oracle.tokens_at(row, "prompt", "source"), noise[number, at_source[number]]))
        patch = oracle.replacing(row, "mlp", 0, None, "source", oracle.span(row, "mlp", 0, "source", [corrupt]))
        restore = oracle.replacing(row, "mlp", 0, None, "source", oracle.span(row, "mlp", 0, "source"))
        expected.append([oracle.drop_of(row, [patch]), -oracle.drop_of(row, [restore], given=[corrupt])])
    assert_equal(ll.sweep_layers(model, noisy, "mlp", ["patch", "restore"], layers=0, position="source"), expected)


def test_noise_acts_under_a_users_own_hook(setup_of):
    model, prompts, _ = setup_of("llama")
    noisy = prompts.with_noise("source").swapped()
    own = ll.intervene(model, noisy, [("blocks.0.hook_mlp_out", lambda x, hook: 0 * x)])
    ours = ll.intervene(model, noisy, ll.hooks.zero(model, noisy, component="mlp", layers=0, position="all"))
    np.testing.assert_allclose([own.clean, own.intervened], [ours.clean, ours.intervened], atol=1e-4)


def test_a_sweep_under_a_recipe_with_a_shared_header(each_architecture, monkeypatch):
    model, _, oracle = each_architecture
    monkeypatch.setattr(batches, "_BATCH_TOKENS", 1)
    monkeypatch.setattr(batches, "_BATCH_WEIGHT_BYTES", 1)
    frame, header = pd.DataFrame(oracle.rows), "The box was by the map. "
    frame = frame.assign(prompt=header + frame["prompt"], counterfactual=header + frame["counterfactual"])
    prompts, rows = ll.Prompts.from_frame(model, frame), frame.to_dict("records")
    assert all(batch.header_length for batch in Engine(model, prompts).plan)
    recipe = ll.hooks.zero(model, prompts, [(0, 1)], position="all") + ll.hooks.zero(model, prompts, [(2, 0)])
    recipe += ll.hooks.patch(model, prompts, component="mlp", layers=0, position="source")

    def given(row, side="prompt"):
        patch = oracle.replacing(
            row, "mlp", 0, None, "source", oracle.span(row, "mlp", 0, "source", side="counterfactual"), side
        )
        return [oracle.zeroing(row, "head", 0, 1, "all", side), oracle.zeroing(row, "head", 2, 0, side=side), patch]

    mean, expected = oracle.mean(rows, "head", 1, "last", given=given), []
    for row in rows:
        own, other = given(row), given(row, "counterfactual")
        patch = oracle.patching(row, "head", 1, 2, other_edits=other)
        restore = oracle.patching(row, "head", 1, 2, side="counterfactual", other_edits=own)
        ends = [oracle.logit_diff(row, edits, "counterfactual") for edits in ([*other, restore], other)]
        averaged = oracle.replacing(row, "head", 1, 2, "last", mean)
        expected.append([oracle.drop_of(row, [patch], own), oracle.drop_of(row, [averaged], own), ends[0] - ends[1]])
    assert_equal(ll.sweep_heads(model, prompts, ["patch", "mean", "restore"], heads=[(1, 2)], given=recipe), expected)


def test_neurons(each_architecture):
    model, prompts, oracle = each_architecture
    neurons = [(0, 5), (2, 40)]
    expected = [
        [oracle.drop_of(row, [edit(row, "neuron", *n)]) for edit in (oracle.zeroing, oracle.patching) for n in neurons]
        for row in oracle.rows
    ]
    assert_equal(ll.sweep_neurons(model, prompts, ["zero", "patch"], neurons=neurons), expected, 5e-5, atol=2e-5)


def test_queries_keys_and_values(each_architecture):
    model, prompts, oracle = each_architecture
    effects = ll.sweep_heads(model, prompts, "patch", layers=1, component=["q", "k", "v"], position="last")
    parts = [("q", head) for head in range(4)] + list(product("kv", range(oracle.key_heads)))
    expected = [[oracle.drop_of(row, [oracle.patching(row, name, 1, k)]) for name, k in parts] for row in oracle.rows]
    assert_equal(effects, expected, least=2e-5, atol=2e-5)


def test_adding_vectors(each_architecture):
    model, prompts, oracle = each_architecture
    random = torch.Generator().manual_seed(0)
    each, one = torch.randn(2, 32, generator=random), torch.randn(oracle.d_head, generator=random)
    recipe = ll.hooks.add(model, prompts, each, layers=[1], position="source")
    recipe += ll.hooks.add(model, prompts, one.numpy(), heads=[(2, 1)])
    expected = []
    for row, vector in zip(oracle.rows, each, strict=True):
        source, last = (oracle.tokens_at(row, "prompt", name) for name in ("source", "last"))
        edits = [("resid", 1, adding(source, vector)), ("head", 2, adding((last, 1), one))]
        expected.append([oracle.drop_of(row, edits)])
    assert_equal(ll.intervene(model, prompts, recipe), expected)
