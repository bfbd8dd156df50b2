"""Gradients through every recipe and both paths, against plain autograd on the Hugging Face model."""

import pytest
import torch
from torch.nn.functional import linear

import lnf_lens as ll
from lnf_lens.models import kernels
from support import tiny
from support.edit_oracle import EditOracle, adding

needs_onednn = pytest.mark.skipif(not kernels._AVAILABLE, reason="needs oneDNN on an x86 processor")


def gradient(total, vector):
    return torch.autograd.grad(total.sum(), vector)[0]


def assert_same_gradient(found, expected):
    assert expected.abs().max() > 1e-4
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))


def a_vector(width=32):
    return (0.1 * torch.randn(width, generator=torch.Generator().manual_seed(0))).requires_grad_()


def steering(oracle, row, vector):
    return "resid", 0, adding(oracle.tokens_at(row, "prompt", "source"), vector)


def check_score(model, prompts, oracle, metric):
    vector = a_vector(model.cfg.d_model)
    measure = oracle.kl if metric == "kl" else oracle.logit_diff
    scores = torch.stack([measure(row, [steering(oracle, row, vector)]) for row in oracle.rows])
    expected = gradient(scores, vector)
    recipe = ll.hooks.add(model, prompts, vector, layers=0, position="source")
    for fast in (True, False):
        found = ll.score(model, prompts, recipe, metric, fast=fast)
        torch.testing.assert_close(found, scores, atol=1e-3, rtol=1e-4)
        found.sum().backward()
        assert_same_gradient(vector.grad, expected)
        vector.grad = None
    assert all(weight.grad is None for weight in model.parameters())


def test_score(each_architecture):
    check_score(*each_architecture, "logit_diff")


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_score_under_kl(kind, setup_of):
    check_score(*setup_of(kind), "kl")


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
@pytest.mark.parametrize("name", ["zero", "mean", "patch", "edge", "transform", "keep_only"])
def test_gradients_pass_through_each_recipe(name, kind, setup_of):
    model, _, oracle = setup_of(kind)
    frame = tiny.frame().iloc[[1, 3]].assign(answer="was", foil="is")
    prompts, vector, rows = ll.Prompts.from_frame(model, frame), a_vector(), frame.to_dict("records")

    def edits(row):
        last = oracle.tokens_at(row, "prompt", "last")
        if name == "edge":
            # z is linear in v, so cutting an edge gives the z of values that are zero at the source.
            no_source = [steering(oracle, row, vector), oracle.zeroing(row, "v", 1, None, "source")]
            return [oracle.replacing(row, "head", 1, 2, "last", oracle.span(row, "head", 1, "last", no_source))]
        if name == "transform":
            return [("head", 1, lambda z: z.__setitem__((last, 2), z[last, 2].tanh()))]
        if name == "mean":
            return [oracle.replacing(row, "head", 1, 2, "last", oracle.mean(rows, "head", 1, "last"))]
        if name == "keep_only":
            return [oracle.replacing(row, "head", 1, 2, "all", oracle.mean(rows, "head", 1, "all", True))]
        return [(oracle.zeroing if name == "zero" else oracle.patching)(row, "head", 1, 2)]

    expected = gradient(sum(oracle.logit_diff(r, [steering(oracle, r, vector), *edits(r)]) for r in rows), vector)
    unedited = gradient(sum(oracle.logit_diff(row, [steering(oracle, row, vector)]) for row in rows), vector)
    assert (expected - unedited).abs().max() > 3e-3 * expected.abs().max()

    arguments = {
        "transform": [lambda old, example: old.tanh(), [(1, 2)]],
        "keep_only": [[(layer, head) for layer in range(3) for head in range(4) if (layer, head) != (1, 2)]],
    }
    recipe = getattr(ll.hooks, name)(model, prompts, *arguments.get(name, [[(1, 2)]]))
    recipe += ll.hooks.add(model, prompts, vector, layers=0, position="source")
    logits = model.run_with_hooks(prompts.tokens, attention_mask=prompts.mask, fwd_hooks=recipe)[:, -1]
    by_hooks = logits.gather(1, prompts.answers) - logits.gather(1, prompts.foils)
    for scores in (by_hooks, ll.score(model, prompts, recipe), ll.score(model, prompts, recipe, fast=False)):
        assert_same_gradient(gradient(scores, vector), expected)


def test_a_trained_vector_is_followed(setup_of):
    model, prompts, _ = setup_of("llama")
    vector = torch.zeros(32, requires_grad=True)
    recipe, optimiser, scores = ll.hooks.add(model, prompts, vector, layers=1), torch.optim.SGD([vector], 0.01), []
    for _ in range(3):
        scores.append(ll.score(model, prompts, recipe).sum())
        optimiser.zero_grad()
        (-scores[-1]).backward()
        optimiser.step()
    assert scores[0] < scores[1] < scores[2]


@needs_onednn
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_score_on_the_onednn_kernel(kind, tmp_path, monkeypatch):
    sizes = {"n_embd": 256} if kind == "gpt2" else {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    folder = tiny.save(kind, tmp_path, **sizes)
    model, frame, uses = ll.load_model(folder, device="cpu"), tiny.frame().iloc[[1, 3]], []
    apply = kernels._DifferentiableLinear.apply
    monkeypatch.setattr(kernels._DifferentiableLinear, "apply", lambda *args: uses.append(1) or apply(*args))
    check_score(model, ll.Prompts.from_frame(model, frame), EditOracle(folder, frame), "logit_diff")
    assert uses


@needs_onednn
@pytest.mark.parametrize("learning", ["input", "weight", "bias"])
def test_the_kernel_gives_the_plain_values_and_gradients(learning):
    torch.manual_seed(0)
    x, fused, bias = torch.randn(5, 256), torch.randn(256, 900), torch.randn(300)
    learnt = {"input": x, "weight": fused, "bias": bias}[learning].requires_grad_()

    def both_products():
        strided = fused[:, 300:600]
        return torch.stack([linear(x, strided.T, bias), torch.addmm(bias, x, strided)])

    with kernels.FastLinear():
        found = both_products()
        with torch.no_grad():
            without_gradient = both_products()
    expected = both_products()
    torch.testing.assert_close([found, without_gradient], [expected, expected], atol=1e-4, rtol=1e-4)
    assert_same_gradient(gradient(found.square(), learnt), gradient(expected.square(), learnt))
