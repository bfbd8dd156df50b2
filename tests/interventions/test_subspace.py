"""Subspaces, on a model that carries a class from its source token to its last in three planted directions."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig

import lnf_lens as ll
from support import tiny

WIDTH, RANK, CLASSES, WORDS = 24, 3, 6, 240


@pytest.fixture(scope="module")
def planted():
    """Word w is of class w % 6. Outside the planted directions, words differ far more than within them."""
    torch.manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q
    basis, others = rotation[:, :RANK], rotation[:, RANK:]
    codes = torch.cat([basis.T, -basis.T])
    sizes = {"n_layers": 2, "d_model": WIDTH, "n_ctx": 4, "d_head": WIDTH, "n_heads": 1, "d_vocab": WORDS + 1}
    config = HookedTransformerConfig(
        **sizes, d_vocab_out=CLASSES, attn_only=True, normalization_type=None, device="cpu"
    )
    model = HookedTransformer(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
        model.W_E[:WORDS] = codes[torch.arange(WORDS) % CLASSES] + torch.randn(WORDS, WIDTH - RANK) @ others.T
        model.blocks[1].attn.W_V[0] = model.blocks[1].attn.W_O[0] = torch.eye(WIDTH)
        model.unembed.W_U[:] = 6 * codes.T

    def prompts(words):
        other = words + (words + torch.randint(1, CLASSES, words.shape)) % CLASSES - words % CLASSES
        source = torch.tensor([False, True, False]).expand(len(words), -1)
        ends = {"answers": words[:, None] % CLASSES, "foils": other[:, None] % CLASSES, "spans": {"source": source}}
        rows = [torch.where(source, each[:, None], WORDS) for each in (words, other)]
        own, counterfactual = (ll.Prompts.of_ids(ids, **ends) for ids in rows)
        return replace(own, counterfactual=counterfactual)

    return model, basis, prompts(torch.arange(120).repeat(2)), prompts(torch.arange(120, WORDS))


def test_it_recovers_a_planted_subspace_and_its_rank(planted):
    model, basis, training, unseen = planted
    fits = {rank: ll.fit_subspace(model, training, 1, "source", rank, steps=240) for rank in (1, 2, 3)}
    shares = {rank: fit.evaluate(unseen).share for rank, fit in fits.items()}
    assert shares[1] < 0.6 and shares[2] < 0.85 and shares[3] > 0.95
    assert torch.linalg.svdvals(basis.T @ fits[3].basis).min() > 0.98, "the cosine of the widest principal angle"
    table = fits[3].evaluate(unseen).to_frame().set_index("patched")
    assert table["flipped"]["subspace"] == 1 and table["share"]["whole stream"] == pytest.approx(1, abs=1e-4)
    assert table["share"]["random subspace"] < 0.3


def test_the_shuffled_control_stays_at_chance(planted):
    model, _, training, unseen = planted
    control = ll.fit_subspace(model, training, 1, "source", RANK, steps=120, shuffled=True)
    assert control.evaluate(unseen).to_frame()["flipped_low"][0] < 0.5


def test_it_says_when_it_is_tested_on_its_own_prompts(planted):
    model, _, training, unseen = planted
    subspace = ll.fit_subspace(model, training, 1, "source", steps=30)
    assert "240 of which it was fitted on" in repr(subspace.evaluate(training))
    assert subspace.evaluate(unseen).seen == 0


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_the_fast_fit_is_that_of_whole_forward_passes(kind, tiny_model):
    lm = tiny_model(kind)
    prompts = ll.Prompts.from_frame(lm, tiny.frame())
    fast, plain = (ll.fit_subspace(lm, prompts, 1, "source", 2, steps=4, fast=fast).basis for fast in (True, False))
    np.testing.assert_allclose(fast, plain, atol=2e-3)
    assert (fast - ll.fit_subspace(lm, prompts, 1, "source", 2, steps=1).basis).abs().max() > 0.02, "training moved it"


def test_the_recipe_is_the_formula_and_the_full_rank_is_the_whole_patch(lm):
    prompts = ll.Prompts.from_frame(lm, tiny.frame())
    vectors = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    subspace = ll.Subspace.spanned_by(lm, vectors, 1)
    projector, name = torch.linalg.pinv(vectors) @ vectors, "blocks.1.hook_resid_pre"
    other = lm.run_with_cache(prompts.paired().tokens, attention_mask=prompts.paired().mask)[1][name][:, -1]

    def by_hand(stream, hook):
        return torch.cat([stream[:, :-1], (stream[:, -1] + (other - stream[:, -1]) @ projector)[:, None]], dim=1)

    run = partial(lm.run_with_hooks, prompts.tokens, attention_mask=prompts.mask)
    expected = run(fwd_hooks=[(name, by_hand)])[:, -1]
    torch.testing.assert_close(run(fwd_hooks=subspace.hooks(prompts))[:, -1], expected, atol=1e-4, rtol=0)
    assert (expected - run()[:, -1]).abs().max() > 0.01
    whole = ll.Subspace.spanned_by(lm, torch.eye(32), 1, "source").hooks(prompts)
    patch = ll.hooks.patch(lm, prompts, component="resid", layers=[1], position="source")
    np.testing.assert_allclose(*(ll.intervene(lm, prompts, each).drop for each in (whole, patch)), atol=1e-4)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (["foil"], {}, "add a column 'foil'"),
        (["counterfactual", "counterfactual_source"], {}, "add a column 'counterfactual'"),
        ([], {"rank": 33}, "rank"),
        ([], {"layer": 3}, "layer"),
        ([], {"position": "verb"}, "verb"),
    ],
)
def test_bad_input_is_refused(lm, columns, options, message):
    prompts = ll.Prompts.from_frame(lm, tiny.frame().drop(columns=columns))
    with pytest.raises(ll.LensError, match=message):
        ll.fit_subspace(lm, prompts, **{"layer": 1} | options)


@pytest.mark.parametrize("vectors", [torch.zeros(32), torch.ones(2, 32), torch.ones(31), torch.full((32,), torch.nan)])
def test_vectors_that_span_nothing_are_refused(lm, vectors):
    with pytest.raises(ll.LensError, match="vector"):
        ll.Subspace.spanned_by(lm, vectors, 1)


def test_matching_the_whole_stream_does_not_overshoot_it(planted):
    """Half of the class now comes by another token, so patching the source does half of the work."""
    model, _, training, _ = planted

    def doubled(prompts):
        return replace(prompts, ids=prompts.right_padded_ids[:, [1, 1, 2]].flatten())

    prompts = replace(doubled(training), counterfactual=doubled(training.paired()))
    fit = ll.fit_subspace(model, prompts, 1, "source", RANK, steps=120, match="whole stream")
    shares = fit.evaluate(prompts).to_frame().set_index("patched")["share"]
    assert shares["whole stream"] == pytest.approx(0.5, abs=1e-3)
    assert shares["subspace"] == pytest.approx(0.5, abs=0.05)


def test_a_basis_of_another_model_is_refused(lm):
    with pytest.raises(ll.LensError, match=r"is \[32, rank\], not \[8, 2\]"):
        ll.Subspace(lm, torch.eye(8)[:, :2], 1, "last")


def test_it_fits_in_inference_mode(lm):
    with torch.inference_mode():
        inside = ll.fit_subspace(lm, ll.Prompts.from_frame(lm, tiny.frame()), 1, steps=2)
    outside = ll.fit_subspace(lm, ll.Prompts.from_frame(lm, tiny.frame()), 1, steps=2)
    torch.testing.assert_close(inside.basis, outside.basis)
