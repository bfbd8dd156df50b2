"""Whatever changes between two calls with one folder, the second equals a fresh run or is refused."""

import json
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lnf_lens as ll
from lnf_lens.models.adapt import adapt
from support import tiny


def sweep(case, folder=None):
    prompts = ll.Prompts.from_frame(case.model, case.frame)
    return ll.sweep_heads(case.model, prompts, **case.options, job=ll.Job(folder))


@pytest.fixture(scope="module")
def finished(tiny_folder, tmp_path_factory):
    """A model of its own, and a folder with a finished run."""
    options = {"mode": "mean", "layers": [1], "fast": True}
    case = SimpleNamespace(model=ll.load_model(tiny_folder("llama")), frame=tiny.frame(), options=options)
    case.source, case.folder = tiny_folder("llama"), tmp_path_factory.mktemp("finished")
    sweep(case, case.folder)
    return case


def a_weight(case, stack, number):
    weights = list(case.model.parameters())
    weight = weights[number % len(weights)].data.view(-1)
    index = number % len(weight)
    stack.callback(weight.__setitem__, index, weight[index].clone())
    weight[index] += 1


def an_attribute(case, stack, number):
    attention = case.model.blocks[number % 3].attn.original_component
    stack.callback(setattr, attention, "scaling", attention.scaling)
    attention.scaling *= 2


def the_configuration(case, stack, number):
    folder = shutil.copytree(case.source, case.folder.with_name("model"))
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 2 + number % 50
    (folder / "config.json").write_text(json.dumps(config))
    name, case.model = case.model.cfg.model_name, ll.load_model(folder)
    case.model.cfg.model_name = name


def a_lens_hook(case, stack, number):
    stack.enter_context(case.model.hooks(fwd_hooks=[(f"blocks.{number % 3}.hook_mlp_out", lambda x, hook: 2 * x)]))


def a_pytorch_hook(case, stack, number):
    stack.enter_context(case.model.blocks[number % 3].mlp.register_forward_hook(lambda module, inputs, x: 2 * x))


def a_forward_method(case, stack, number):
    mlp = case.model.blocks[number % 3].mlp.original_component
    stack.callback(delattr, mlp, "forward")
    mlp.forward = torch.zeros_like


def the_path(case, stack, number):
    case.options = case.options | {"fast": False}


def an_option(case, stack, number):
    case.options = case.options | [{"mode": "zero"}, {"layers": [0]}, {"metric": "prob"}, {"position": -2}][number % 4]


def a_row(case, stack, number):
    case.frame = case.frame.copy()
    case.frame.loc[number % 4, ["prompt", "answer", "foil"][number % 3]] += " big"


def a_shards_byte(case, stack, number):
    shards = sorted(case.folder.glob("shards/*/*.safetensors"))
    shard = shards[number % len(shards)]
    content = bytearray(shard.read_bytes())
    content[number % len(content)] ^= 1 << number % 8
    shard.write_bytes(content)


OF_THE_RUN = [a_weight, an_attribute, the_configuration, a_lens_hook, a_pytorch_hook, a_forward_method]
OF_THE_RUN += [the_path, an_option, a_row]


@pytest.mark.parametrize("change", [*OF_THE_RUN, a_shards_byte])
@settings(max_examples=6)
@given(number=st.integers(0, 10**6))
def test_a_resumed_run_equals_a_fresh_one_or_is_refused(change, number, finished, tmp_path_factory):
    case = SimpleNamespace(**vars(finished))
    case.folder = shutil.copytree(finished.folder, tmp_path_factory.mktemp("again") / "run")
    with ExitStack() as stack:
        change(case, stack, number)
        try:
            resumed = sweep(case, case.folder)
        except ll.LensError as error:
            assert change in OF_THE_RUN and "--overwrite" in str(error)
            return
        fresh = sweep(case)
    assert resumed.path == fresh.path
    np.testing.assert_array_equal(resumed.drop, fresh.drop)


def test_every_number_of_a_large_matrix_is_in_the_fingerprint():
    model = ll.train("0110", 2, 1, width=256, steps=0).model(0)
    weight, seen = model.blocks[0].attn.W_Q.data.view(-1), set()
    for index in range(8):
        weight[index] += 1
        seen.add(adapt(model).describe()["weights_fingerprint"])
    assert len(seen) == 8


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_using_a_model_leaves_its_fingerprint_as_it_was(kind, tiny_folder):
    model = ll.load_model(tiny_folder(kind))
    before, prompts = adapt(model).identity(), ll.Prompts.from_frame(model, tiny.frame())
    ll.sweep_heads(model, prompts, layers=[1])
    model.run_with_cache(prompts.tokens)
    model.generate(prompts.tokens[:1], max_new_tokens=2, verbose=False)
    assert adapt(model).identity() == before and "unrepeatable" not in before


def test_a_run_under_hooks_is_never_reused(lm, tmp_path):
    prompts = ll.Prompts.from_frame(lm, tiny.frame())

    def under(factor, job):
        with lm.blocks[0].mlp.register_forward_hook(lambda module, inputs, output: factor * output):
            return ll.sweep_heads(lm, prompts, layers=[1], job=job).drop

    first = under(2, ll.Job(tmp_path))
    with pytest.raises(ll.LensError, match="cannot be fingerprinted"):
        under(3, ll.Job(tmp_path))
    np.testing.assert_array_equal(under(3, ll.Job(tmp_path, overwrite=True)), under(3, None))
    assert np.abs(first - under(3, None)).max() > 0.01
    with pytest.raises(ll.LensError, match="don't travel to workers"):
        under(2, ll.Job(workers=1))
