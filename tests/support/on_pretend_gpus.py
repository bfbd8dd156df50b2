"""Runs each case on the CPU and on one and two pretend GPUs, and writes what went wrong in each to a JSON file.

It is a program of its own, since the pretend GPUs stay registered for the life of a process.
"""

import json
import os
import pickle
import sys
import tempfile
import traceback
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.hooks import attach_align_device_hook_on_blocks
from transformers import AutoModelForCausalLM, AutoTokenizer

import lnf_lens as ll
from lnf_lens.benchmarks.copies import count_copies
from lnf_lens.benchmarks.pretend_gpus import OnGpu, move, pretend_gpus
from lnf_lens.interventions.generate import continuations
from lnf_lens.models import linear
from lnf_lens.models.adapt import adapt
from lnf_lens.models.devices import pick_device
from lnf_lens.models.wrap import wrap
from support import tiny

FIRST = ("model.embed_tokens", "model.rotary_emb", "model.layers.0")
SECOND = ("model.layers.1", "model.norm", "lm_head")
PLACEMENTS = {
    "one GPU": dict.fromkeys(FIRST + SECOND, "gpu:0"),
    "two GPUs": dict.fromkeys(FIRST, "gpu:0") | dict.fromkeys(SECOND, "gpu:1"),
}


def load(folder, devices=None):
    original = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    if devices:
        move(original, lambda name: next(device for part, device in devices.items() if name.startswith(part)))
    if devices and len(set(devices.values())) > 1:
        # What Accelerate attaches for `device="auto"`.
        attach_align_device_hook_on_blocks(original, {"": "gpu:0", **devices}, offload=dict.fromkeys(devices, False))
        original.hf_device_map = devices
    return wrap(original, AutoTokenizer.from_pretrained(folder), "tiny")


def ragged(model):
    return ll.Prompts.from_frame(model, tiny.frame())


def pairs(model):
    """As long as their counterfactuals, with answers of one token."""
    texts = ["The nurse carried the box", "The big pilot carried a map", "A pilot carried the box", "A nurse carried"]
    frame = tiny.frame().assign(prompt=texts, counterfactual=[text.replace("carried", "finds") for text in texts])
    return ll.Prompts.from_frame(
        model, frame.assign(answer="was", foil="is", source="carried", counterfactual_source="finds")
    )


def fast_drop(effects):
    assert effects.path == "fast"
    return effects.drop


def modes(model):
    chosen = ["zero", "mean", "patch", "restore", "edge", "edge_patch"]
    return [fast_drop(ll.sweep_heads(model, ragged(model), chosen, ["logprob", "logit_diff", "kl", "accuracy"]))]


def plain_path(model):
    return [ll.sweep_heads(model, ragged(model), ["patch", "edge"], "kl", heads=[(1, 2)], fast=False).drop]


def layers_and_neurons(model):
    prompts = pairs(model)
    return [
        fast_drop(ll.sweep_layers(model, prompts.with_noise("source"), ["resid", "mlp"], "restore", position="each")),
        fast_drop(ll.sweep_neurons(model, prompts, "mean", layers=[1])),
    ]


def paths(model):
    senders = {"senders": ["embed", "L0H1", "MLP0"], "sender_position": "last"}
    prompts = ragged(model)
    return [fast_drop(ll.sweep_paths(model, prompts, ["L1H0.k", "L1H2.q", "MLP1", "logits"], **senders))]


def given(model):
    prompts = ragged(model)
    recipe = ll.hooks.mean(model, prompts, [(0, 1), (1, 1)]) + ll.hooks.edge(model, prompts, [(1, 0)])
    return [fast_drop(ll.sweep_heads(model, prompts, "patch", given=recipe))]


def readouts(model):
    prompts = pairs(model)
    return [
        ll.direct_effects(model, prompts).drop,
        ll.logit_lens(model, prompts).to_frame()["value"],
        ll.activations(model, prompts, "pattern", layer=1),
        ll.edge_table(model, prompts).to_frame().select_dtypes("number"),
        ll.attention_row(model, prompts, (1, 1)).to_frame().select_dtypes("number"),
    ]


def recipes_and_generation(model):
    prompts = pairs(model)

    def scaled(old, example):
        assert example.device == old.device
        return old * (2 + example[:, None, None])

    recipe = ll.hooks.transform(model, prompts, scaled, heads=[(0, 2), (1, 3)], every_step=True)
    recipe += ll.hooks.patch(model, prompts, component="mlp", layers=[1], position="source")
    own = [("blocks.1.attn.hook_z", lambda z, hook: z / 2)]
    first = prompts.take([0])
    silenced = ll.hooks.zero(model, first, [(1, 0)], every_step=True)
    texts = continuations(model, prompts, 2, recipe) + continuations(model, first, 2, silenced, fast=False)
    return [
        fast_drop(ll.intervene(model, prompts, recipe)),
        ll.intervene(model, prompts, recipe + own).drop,
        list("".join(texts).encode()),
    ]


def gradients(model):
    prompts, vector = ragged(model), torch.zeros(32, requires_grad=True)
    ll.score(model, prompts, ll.hooks.add(model, prompts, vector, layers=[0])).sum().backward()
    return [vector.grad]


def attribution(model):
    prompts = pairs(model)
    by_path, by_neuron = (ll.attribute(model, prompts, steps=2, of=of, by_position=True) for of in ("paths", "neurons"))
    return [by_path.estimates, by_neuron.estimates, by_neuron.verify(top=1)["exact"]]


def circuits(model):
    circuit = ll.find_circuit(model, pairs(model), paths=6, steps=2, learning_steps=2)
    return [circuit.to_frame().select_dtypes("number"), circuit.curve.select_dtypes("number")]


COMPARED = (
    modes,
    plain_path,
    layers_and_neurons,
    paths,
    given,
    readouts,
    recipes_and_generation,
    gradients,
    attribution,
    circuits,
)


def compare(case, loaded, expected):
    for found, on_cpu in zip(case(loaded()), expected, strict=True):
        assert np.nanmax(np.abs(np.asarray(on_cpu, float))) > 1e-3
        np.testing.assert_allclose(np.asarray(found, float), np.asarray(on_cpu, float), rtol=1e-3, atol=1e-4)


def refusals(gpus):
    """The control: the pretend GPUs do refuse what the other cases must not do."""
    here, there = torch.ones(2, device="gpu:0"), torch.ones(2, device="gpu:1")
    for other in (there, torch.ones(2)):
        with pytest.raises(RuntimeError, match="same device"):
            here + other
    with pytest.raises(TypeError, match="float64"):
        here.double()
    with pytest.raises(NotImplementedError, match="take"):
        here.take(torch.zeros(1, dtype=torch.long, device="gpu:0"))
    before = gpus.copies
    torch.ones(2).to("gpu:0"), torch.tensor([1], device="gpu:0"), here[torch.tensor([0])]
    assert gpus.copies == before + 3


def training(gpus):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpus, "has_float64", True)
        on_gpu, on_cpu = (ll.train("parity:3", 3, 4, steps=10, device=device) for device in ("gpu:1", "cpu"))
    np.testing.assert_allclose(on_gpu.margins, on_cpu.margins, atol=1e-9)


def copies(gpus):
    (row,) = count_copies(gpus, ["patch"])
    assert (row["heads"], row["path"]) == (1024, "fast")
    assert 32 < row["copies in a batch"] < 300, row


def workers(gpus):
    """The second worker takes the second GPU, and a `HookedTransformer` that is sent to it lands there."""
    xor = ll.BooleanFunction.parse("x1 ^ x2")
    model, prompts = ll.train(xor, 2, 1, steps=5).model(0), ll.Prompts.from_function(xor)
    expected = ll.sweep_heads(model, prompts, "patch").drop
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpus, "has_float64", True)
        patch.setitem(os.environ, "LOCAL_RANK", "1")
        assert [str(pick_device(name)) for name in ("gpu", "gpu:0", "cpu")] == ["gpu:1", "gpu:0", "cpu"]
        assert pickle.loads(pickle.dumps(adapt(model))).device.type == "cpu"
        move(model, lambda name: "gpu:0")
        arrived = pickle.loads(pickle.dumps(adapt(model)))
        assert {str(weight.device) for weight in arrived.model.parameters()} == {"gpu:1"}
        np.testing.assert_allclose(fast_drop(ll.sweep_heads(arrived.model, prompts, "patch")), expected, atol=1e-9)


def failure_of(check):
    try:
        check()
    except Exception, pytest.fail.Exception:
        return traceback.format_exc()
    return None


def main(report, *only):
    # A weight of an unknown class is taken to be quantised. On a real GPU, it is an ordinary `Parameter`.
    linear._PLAIN_TENSORS += (OnGpu,)
    cases = [case for case in COMPARED if not only or case.__name__ in only]
    with tempfile.TemporaryDirectory() as folder:
        tiny.save("llama", folder, num_hidden_layers=2)
        on_cpu = load(folder)
        expected = {case: case(on_cpu) for case in cases}
        with pretend_gpus() as gpus:
            others = (refusals, training, copies, workers)
            checks = {case.__name__: partial(case, gpus) for case in others if not only or case.__name__ in only}
            for placement, devices in PLACEMENTS.items():
                model = cache(partial(load, folder, devices))
                for case in cases:
                    checks[f"{case.__name__} on {placement}"] = partial(compare, case, model, expected[case])
            failures = {name: failure_of(check) for name, check in checks.items()}
    Path(report).write_text(json.dumps(failures), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
