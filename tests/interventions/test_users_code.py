"""Users' own hooks, metrics and arguments: right, or refused in one line."""

import numpy as np
import pytest
import torch

import lnf_lens as ll
from support import tiny


@pytest.fixture(scope="module")
def prompts(lm):
    return ll.Prompts.from_frame(lm, tiny.frame())


@pytest.mark.parametrize("name", ["blocks.1.attn.hook_z", "blocks.1.attn.hook_pattern"])
def test_an_own_hook_sees_only_the_prompts_columns(name, lm, prompts):
    is_pattern, widths = name.endswith("pattern"), set()

    def zero_the_last(activation, hook):
        by_token = activation.transpose(1, 2) if is_pattern else activation
        widths.add(by_token.shape[1])
        by_token[:, -1, 2] = 0

    effects = ll.intervene(lm, prompts, [(name, zero_the_last)])
    assert widths == {prompts.width} and np.abs(effects.drop).min() > 1e-3
    np.testing.assert_allclose(effects.drop, ll.sweep_heads(lm, prompts, heads=[(1, 2)]).drop, atol=1e-4)


@pytest.mark.parametrize("fast", [True, False])
def test_autocast_changes_nothing(fast, lm, prompts):
    with torch.autocast("cpu", torch.bfloat16):
        inside = ll.sweep_heads(lm, prompts, "patch", layers=1, fast=fast)
    outside = ll.sweep_heads(lm, prompts, "patch", layers=1, fast=fast)
    assert inside.path == outside.path
    np.testing.assert_array_equal(inside.drop, outside.drop)


def scaled_sweep(lm, prompts, kind, factor, job):
    if kind == "metric":
        return ll.sweep_heads(lm, prompts, metric=lambda logits, *_: factor * logits[:, 5], layers=2, job=job)
    recipe = ll.hooks.transform(lm, prompts, lambda old, example: factor * old, [(0, 1)])
    return ll.sweep_heads(lm, prompts, layers=2, given=recipe, job=job)


@pytest.mark.parametrize("kind", ["metric", "transform"])
def test_a_users_function_is_never_reused_or_sent(kind, lm, prompts, tmp_path):
    first = scaled_sweep(lm, prompts, kind, 1, ll.Job(tmp_path / "run"))
    with pytest.raises(ll.LensError, match="function of your own"):
        scaled_sweep(lm, prompts, kind, 3, ll.Job(tmp_path / "run"))
    second = scaled_sweep(lm, prompts, kind, 3, ll.Job(tmp_path / "run", overwrite=True))
    assert np.abs(first.drop - second.drop).max() > 0.01
    np.testing.assert_array_equal(second.drop, scaled_sweep(lm, prompts, kind, 3, None).drop)
    with pytest.raises(ll.LensError, match="can't go to workers"):
        scaled_sweep(lm, prompts, kind, 1, ll.Job(workers=2))


def test_a_folder_tells_recipes_and_references_apart(lm, prompts, tmp_path):
    def sweep(size, rows):
        given = ll.hooks.add(lm, prompts, torch.full((32,), size), layers=1)
        return ll.sweep_heads(lm, prompts, "mean", given=given, reference=prompts.take(rows), job=ll.Job(tmp_path))

    np.testing.assert_array_equal(sweep(1.0, [0]).drop, sweep(1.0, [0]).drop)
    for other in [(2.0, [0]), (1.0, [1])]:
        with pytest.raises(ll.LensError, match="differs in"):
            sweep(*other)


@pytest.mark.parametrize("mode", ["zero", "patch"])
def test_a_sweep_inside_a_recipe_advises_given(mode, lm, prompts):
    with lm.hooks(ll.hooks.zero(lm, prompts, [(0, 1)])), pytest.raises(ll.LensError, match="given="):
        ll.sweep_heads(lm, prompts, mode, layers=2)


def test_a_sweep_inside_a_recipe_that_fits_its_one_batch_is_right(lm, prompts):
    one = prompts.take([0])
    recipe = ll.hooks.zero(lm, one, [(0, 1)])
    with lm.hooks(recipe):
        inside = ll.sweep_heads(lm, one, layers=2)
    np.testing.assert_allclose(inside.drop, ll.sweep_heads(lm, one, layers=2, given=recipe).drop, atol=1e-4)
    assert np.abs(inside.drop - ll.sweep_heads(lm, one, layers=2).drop).max() > 0.01


def without_answers(lm):
    return ll.Prompts.from_frame(lm, tiny.frame()[["prompt"]], answers=False)


def test_kl_needs_no_answers(lm, prompts):
    bare, full = (ll.sweep_heads(lm, each, metric="kl", layers=1) for each in (without_answers(lm), prompts))
    assert bare.path == "fast" and full.drop.max() > 0.01
    np.testing.assert_allclose(bare.drop, full.drop, atol=1e-5)


def heads(**options):
    return lambda lm, prompts: ll.sweep_heads(lm, prompts, **options)


def paths(*arguments, **options):
    return lambda lm, prompts: ll.sweep_paths(lm, prompts, *arguments, **options)


def adding(vector, **options):
    return lambda lm, prompts: ll.hooks.add(lm, prompts, vector, **{"layers": 1} | options)


BAD_CALLS = [
    (heads(metric=lambda logits, *_: logits), r"shape \[row\]"),
    (heads(metric=lambda logits, *_: logits.mean()), r"shape \[row\]"),
    (heads(metric=lambda logits, *_: logits[:, 0].numpy()), "not a ndarray"),
    (heads(metric=lambda logits, *_: logits[:, 0] * torch.nan), "NaN"),
    (heads(metric=lambda logits: logits[:, 0]), "logits, clean_logits, example"),
    (heads(metric=3), "metric"),
    (lambda lm, prompts: ll.sweep_heads(lm, without_answers(lm)), "needs an answer"),
    (lambda lm, prompts: ll.direct_effects(lm, without_answers(lm)), "one-token answers"),
    (lambda lm, prompts: ll.logit_lens(lm, without_answers(lm)), "needs an answer"),
    (ll.direct_effects, "one-token answers"),
    (paths("L9H0"), "from 0 to 2"),
    (paths("embed"), "a receiver is named"),
    (paths([]), "empty list"),
    (paths(None), "pairs"),
    (paths((2, 1), "z"), "input of a head"),
    (paths("logits", senders=["logits"]), "a sender is named"),
    (paths("logits", senders=[]), "empty list"),
    (paths("MLP1", senders=["MLP1"]), "no path into"),
    (paths(["L2H0.q", "L2H0.k"]), "sender_position"),
    (lambda lm, prompts: ll.sweep_neurons(lm, prompts, neurons=[(0, 48)]), "from 0 to 47"),
    (lambda lm, prompts: ll.sweep_neurons(lm, prompts, neurons=5), "is a list"),
    (lambda lm, prompts: ll.sweep_neurons(lm, prompts, "edge"), "unknown mode"),
    (heads(component="k", heads=[(1, 0)]), "share one 'k'"),
    (adding(torch.ones(31)), r"shape \[32\] or \[4, 32\]"),
    (adding(torch.full((32,), torch.nan)), "NaN"),
    (adding("up"), "tensor or an array"),
    (adding(None), "tensor or an array"),
    (adding(torch.ones(32), layers=None), "layers="),
    (heads(given=[("blocks.0.hook_mlp_out", lambda x, hook: x)]), "ll.hooks only"),
    (heads(given=ll.hooks.zero), "list of"),
    (heads(given=[(0, 1)]), "ll.hooks only"),
    (lambda lm, prompts: heads(given=ll.hooks.zero(lm, prompts.take([0]), [(0, 1)]))(lm, prompts), "other prompts"),
    (heads(mode="mean", reference=tiny.frame()), "reference must be Prompts"),
    (heads(mode="mean", reference=["The box"]), "reference must be Prompts"),
    (lambda lm, prompts: heads(reference=prompts)(lm, prompts), 'for the mode "mean"'),
    (
        lambda lm, prompts: heads(mode="mean", position="source", reference=without_answers(lm))(lm, prompts),
        "reference",
    ),
    (lambda lm, prompts: ll.hooks.keep_only(lm, prompts, {}, reference=prompts.take([3])), "add longer ones"),
    (lambda lm, prompts: ll.hooks.keep_only(lm, prompts, {(0, 1): "middle"}), "unknown position"),
    (lambda lm, prompts: ll.activations(lm, prompts, "resid", 3), "from 0 to 2"),
    (lambda lm, prompts: ll.activations(lm, prompts, "stream", 0), "unknown component"),
]


@pytest.mark.parametrize(("call", "cause"), BAD_CALLS)
def test_bad_input_gives_one_line(call, cause, lm, prompts):
    with pytest.raises(ll.LensError, match=cause) as refusal:
        call(lm, prompts)
    assert "\n" not in str(refusal.value)
