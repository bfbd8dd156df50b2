"""Readouts, paths and metrics on HookedTransformers: a Boolean model's closed forms, and GPT-2's own weights."""

import numpy as np
import torch
from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights

import lnf_lens as ll
from lnf_lens.models.hooked import build_hooked
from support import tiny
from support.boolean import random_model
from support.edit_oracle import assert_equal


def test_closed_forms_on_a_boolean_model():
    model, function = random_model(0), ll.BooleanFunction.parse("x1 ^ x2 & x3")
    prompts, lnf = ll.Prompts.from_function(function), ll.LNF.from_model(model)
    signs = torch.tensor(function.signs)[:, None]
    margin, written, patched = (
        signs * lnf.score()[:, None],
        signs * lnf.contributions(),
        signs * lnf.score_drops("patch"),
    )

    def assert_exact(effects, expected):
        assert_equal(effects, expected.detach(), least=1e-7, atol=1e-9)

    clean, edited = (torch.sigmoid(torch.stack([each, -each])) for each in (margin, margin - written))
    assert_exact(ll.sweep_heads(model, prompts, metric="kl"), (clean * (clean / edited).log()).sum(0))
    assert_exact(ll.sweep_heads(model, prompts, metric="prob_diff"), 2 * (clean - edited)[0])
    assert_exact(ll.direct_effects(model, prompts).select(component="head"), written)
    assert_exact(ll.sweep_paths(model, prompts, "logits").select(component="head"), patched)
    assert_exact(
        ll.sweep_paths(model, prompts, "logits", senders=[[(0, 0), (0, 2)]]), patched[:, [0, 2]].sum(1)[:, None]
    )
    from_two = lnf.contributions() - lnf.contributions()[:2].mean(0)
    assert_exact(ll.sweep_heads(model, prompts, "mean", reference=prompts.take([0, 1])), signs * from_two)
    others = (signs * lnf.score_drops("mean"))[:, 1:].sum(1, keepdim=True)
    assert_exact(ll.intervene(model, prompts, ll.hooks.keep_only(model, prompts, [(0, 0)])), others)
    under = ll.sweep_heads(model, prompts, heads=[(0, 1)], given=ll.hooks.zero(model, prompts, [(0, 0)]))
    np.testing.assert_allclose(under.intervened[:, 0], margin[:, 0] - written[:, :2].sum(1), atol=1e-9)
    np.testing.assert_allclose(ll.logit_lens(model, prompts).values[:, 1], margin[:, 0], atol=1e-9)


def test_a_hooked_transformer_equals_the_bridge(setup_of):
    bridge, _, oracle = setup_of("gpt2")
    config = {"n_layers": 3, "d_model": 32, "n_heads": 4, "d_head": 8, "n_ctx": 512, "act_fn": "gelu_new"}
    config["d_vocab"] = oracle.model.config.vocab_size
    hooked = build_hooked(config, convert_gpt2_weights(oracle.model, build_hooked(config, {}).cfg))
    prompts = ll.Prompts.from_frame(bridge, tiny.frame())
    short = ll.Prompts.from_frame(bridge, tiny.frame().assign(answer="was", foil="is"))

    def results(model):
        given = ll.hooks.keep_only(model, prompts, {(0, 1): "all", (1, 2): "all", (2, 0): "last"})
        yield ll.sweep_heads(model, prompts, "patch", ["kl", "logit_diff"], heads=[(1, 2)], given=given)
        yield ll.sweep_heads(model, prompts, component=["q", "k", "v"], layers=1)
        yield ll.sweep_neurons(model, prompts.with_noise("source"), "restore", neurons=[(0, 3)], position="source")
        yield ll.sweep_paths(model, prompts, ["MLP1", "L2H1.q", "logits"])
        yield ll.direct_effects(model, short)
        yield ll.logit_lens(model, prompts).effects.select(layer=[0, 1, 2])

    for ours, bridged in zip(results(hooked), results(bridge), strict=True):
        assert_equal(ours, bridged.drop, least=1e-5)
    vector = torch.zeros(32, requires_grad=True)
    scores = [ll.score(each, prompts, ll.hooks.add(each, prompts, vector, layers=1)) for each in (hooked, bridge)]
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), vector) for each in scores), atol=1e-3, rtol=1e-3)
