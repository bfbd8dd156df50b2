"""Every benchmark runs to its end, on small stand-ins for its work. Nothing here depends on a timing."""

import contextlib
import inspect
import io
import itertools
import runpy
import sys
from functools import partial
from importlib import import_module

import pytest
from transformers import AutoModelForCausalLM, GPT2Config
from typer.main import get_command

import lnf_lens as ll
from lnf_lens.benchmarks import boolean, circuits, complexity, everything, gpu, large, probe, shares, sweep
from lnf_lens.cli import app
from lnf_lens.cli.benchmark import _HOMES
from support import tiny
from support.commands import run

SHAPE = {**tiny.GROUPED, "vocab_size": 128, "max_position_embeddings": 128}
# `copies` needs a process of its own, and runs in tests/devices.
QUICK = [name for name in _HOMES if name != "copies"]


@pytest.fixture(scope="module")
def small_gpt2(gpt2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small-gpt2")
    gpt2.tokenizer.save_pretrained(folder)
    config = GPT2Config(n_embd=32, n_layer=2, n_head=2, initializer_range=0.2)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def short_training(function, heads, seeds, **options):
    return ll.train(function, heads, min(seeds, 2), **options | {"steps": min(options.get("steps", 40), 40)})


def in_this_process(flag, what, *arguments, folder=None, environment=None, script=None):
    """Runs code. Of a command, it checks the options alone."""
    words = list(map(str, arguments))
    if flag == "-m":
        return words == ["--help"] or get_command(app).commands[words[0]].make_context(words[0], words[1:])
    script.write_text(what.replace("parity:20", "parity:4"))
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["-c", *words])
        runpy.run_path(script)
    return printed.getvalue()


@pytest.fixture
def small(monkeypatch, tmp_path):
    def capped(function, position, most):
        return lambda *given, **named: function(*given[:position], most, *given[position + 1 :], **named)

    def patch(module, **names):
        for name, value in names.items():
            monkeypatch.setattr(module, name, value)

    for module in (boolean, complexity, everything, large, sweep):
        patch(module, python=partial(in_this_process, script=tmp_path / "code.py"))
    patch(boolean, train=short_training, _STEPS=4, _CUBE_BITS=4)
    patch(probe, train=short_training, HELD_OUT={"x1 & x2": 1}, BY_SIZE={"x1 & x2": 1})
    patch(
        complexity,
        head_complexity=lambda function, *_: ll.head_complexity("x1 & ~x2"),
        atlas=lambda *_, **__: ll.atlas(2),
        _one_at_a_time=lambda bits, codes, loop=complexity._one_at_a_time: loop(bits, codes[:4]),
        _SHARDED_CLASSES=32,
    )
    few_prompts = capped(sweep.random_prompts, 2, 8)
    patch(
        sweep, random_prompts=few_prompts, matmul_rate=lambda: 1e9, tense_prompts=partial(ll.tense_prompts, examples=2)
    )
    patch(sweep, SHAPES=sweep.SHAPES | {"110 tokens, 95 shared": (10, 6, 6), "110 tokens": (0, 8, 8)})
    patch(shares, random_prompts=lambda *given: few_prompts(*given).take([0, 1, 2, 3] * 10), matmul_rate=lambda: 1e9)
    patch(circuits, find_circuit=partial(ll.find_circuit, learning_steps=1), _PROMPTS=8, _SEARCHED_PROMPTS=16)
    patch(large, SHAPES={"tiny": SHAPE})
    patch(gpu, SHAPES={"tiny": SHAPE}, measure_shape=lambda shape, *_, real=gpu.measure_shape: real(shape, "cpu", 2))
    patch(everything, _SCALES=(1, 1), _PROMPTS=8, _SEEDS=2, _BITS=5, _CLASSES=10)
    # Its second column would repeat the first.
    is_first_column = itertools.cycle([True, False])
    patch(everything, seconds=lambda work, real=everything.seconds: real(work) if next(is_first_column) else 1.0)


@pytest.mark.parametrize("name", QUICK)
def test_it_prints_a_table(name, small, small_gpt2, capsys):
    assert run("benchmark", name, "--model", small_gpt2, "--examples", 4, "--seeds", 2, "--mode", "zero") == 0
    measure = getattr(import_module(f"lnf_lens.benchmarks.{_HOMES[name]}"), name)
    _, title, header, first, *_ = capsys.readouterr().out.splitlines()
    assert title == f"{name}: {inspect.getdoc(measure)}"
    assert header.count("|") == first.count("|") - first.count("\\|") > 2
    assert any(character.isdigit() for character in first)
