"""Whatever changes between two calls with one folder, the second equals a fresh run or is refused."""

import json
import shutil
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformer_lens import HookedTransformer, HookedTransformerConfig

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


def an_activation(case, stack, number):
    mlp = case.model.blocks[number % 3].mlp.original_component
    stack.callback(vars(mlp.act_fn).pop, "forward")
    vars(mlp.act_fn)["forward"] = [torch.nn.functional.relu, torch.nn.Tanh().forward][number % 2]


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
OF_THE_RUN += [an_activation, the_path, an_option, a_row]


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


def test_functions_and_tensors_held_as_attributes_are_in_the_fingerprint(tiny_folder):
    model, leaky = ll.load_model(tiny_folder("gpt2")), torch.nn.functional.leaky_relu
    activation, seen = model.blocks[1].mlp.original_component.act, {adapt(model).describe()["settings_fingerprint"]}
    functions = [torch.relu, torch.tanh, leaky]
    for slope in (0.1, 0.2):
        functions += [partial(leaky, negative_slope=slope), partial(torch.mul, torch.tensor(slope))]
        functions += [torch.nn.LeakyReLU(slope).forward]
    for function in functions:
        activation.act = function
        assert "unrepeatable" not in adapt(model).identity()
        seen.add(adapt(model).describe()["settings_fingerprint"])
    for scale in (1.0, 2.0):
        activation.scale = torch.tensor(scale)
        seen.add(adapt(model).describe()["settings_fingerprint"])
    assert len(seen) == 1 + len(functions) + 2


def silence(x):
    return 0 * x


@pytest.mark.filterwarnings("ignore:HookedTransformer is deprecated")
@pytest.mark.parametrize("function", [torch.tanh, silence, partial(silence), torch.no_grad()(silence)])
def test_another_activation_function_is_never_resumed(function, tmp_path):
    config = HookedTransformerConfig(n_layers=2, d_model=8, n_ctx=64, d_head=4, d_vocab=400, act_fn="gelu", seed=0)
    model = HookedTransformer(config)
    model.tokenizer = tiny.tokenizer(adds_bos=True)
    prompts = ll.Prompts.from_frame(model, tiny.frame())
    ll.sweep_heads(model, prompts, job=ll.Job(tmp_path))
    assert "unrepeatable" not in adapt(model).identity()
    model.blocks[1].mlp.act_fn = function
    with pytest.raises(ll.LensError, match="differs in model" if function is torch.tanh else r"MLP\.act_fn"):
        ll.sweep_heads(model, prompts, job=ll.Job(tmp_path))
    if function is not torch.tanh:
        with pytest.raises(ll.LensError, match="don't travel to workers"):
            ll.sweep_heads(model, prompts, job=ll.Job(workers=1))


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
