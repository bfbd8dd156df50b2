"""Path patching into every kind of receiver, against plain Hugging Face hooks."""

from functools import partial
from itertools import cycle

import numpy as np
import pytest

import lnf_lens as ll
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.metrics import NAMED
from lnf_lens.engine.parts import Receiver, Sender
from lnf_lens.engine.paths import PatchPaths
from support import tiny
from support.edit_oracle import assert_equal

EMBED, L0H1, L0H2, L1H0, MLP0 = ("resid", 0, None), ("head", 0, 1), ("head", 0, 2), ("head", 1, 0), ("mlp", 0, None)
LOGITS = ("logits", None, None)


def path_drops(oracle, variants, position="last", given=lambda row, side: []):
    drops = []
    for row in oracle.rows:
        clean = oracle.logit_diff(row, given(row, "prompt"))
        edits = [oracle.path_edits(row, paths, position, partial(given, row)) for paths in variants]
        drops.append([clean - oracle.logit_diff(row, each) for each in edits])
    return drops


@pytest.mark.parametrize(("name", "receiver"), [("logits", LOGITS), ("MLP1", ("mlp", 1, None))])
def test_into_the_logits_and_an_mlp(name, receiver, each_architecture):
    model, prompts, oracle = each_architecture
    effects = ll.sweep_paths(model, prompts, name, senders=["L0H1", "MLP0", ["embed", (0, 1), "L0H2"]])
    variants = [[(receiver, senders)] for senders in ([L0H1], [MLP0], [EMBED, L0H1, L0H2])]
    assert_equal(effects, path_drops(oracle, variants), least=1e-4, atol=3e-5)


def test_an_mlp_reads_its_own_layers_heads_unless_it_is_parallel(setup_of):
    model, prompts, oracle = setup_of("gemma2")
    effects = ll.sweep_paths(model, prompts, "MLP1").select(sender="L1H0")
    assert_equal(effects, path_drops(oracle, [[(("mlp", 1, None), [L1H0])]]))
    with pytest.raises(ll.LensError, match="L1H0 has no path into MLP1"):
        ll.sweep_paths(*setup_of("gpt_neox")[:2], "MLP1", senders=["L1H0"])


@pytest.mark.parametrize(("kind", "into"), list(zip(tiny.ARCHITECTURES, cycle("qkv"))))
def test_into_heads_of_different_layers(kind, into, setup_of):
    model, prompts, oracle = setup_of(kind)
    position = "last" if into == "q" else "source"
    effects = ll.sweep_paths(model, prompts, [(2, 1), (1, 0)], into, senders=["MLP0", ["embed", "L1H0"]])
    lower, upper = (into, 1, 0), (into, 2, 1)
    variants = [[(lower, [MLP0]), (upper, [MLP0])], [(lower, [EMBED]), (upper, [EMBED, L1H0])]]
    assert_equal(effects, path_drops(oracle, variants, position), least=1e-4, atol=3e-5)


def test_two_edits_compose_into_one_receiver(each_architecture):
    model, prompts, oracle = each_architecture
    senders = [Sender("head", 0, 1), Sender("mlp", 0)]
    edits = [PatchPaths((sender,), (Receiver("q", 2, 1),), "last", "last") for sender in senders]
    measured = Engine(model, prompts).measure([edits], [NAMED["logit_diff"]])
    both, last_alone = np.array(path_drops(oracle, [[(("q", 2, 1), each)] for each in ([L0H1, MLP0], [MLP0])])).T
    assert measured.plain_because is None and np.abs(both - last_alone).max() > 1e-4
    np.testing.assert_allclose(measured.clean["logit_diff"] - measured.values["logit_diff"][:, 0], both, atol=3e-5)


def test_paths_under_a_recipe(each_architecture):
    model, prompts, oracle = each_architecture
    recipe = ll.hooks.zero(model, prompts, [(0, 2), (2, 0)], position="all")
    recipe += ll.hooks.zero(model, prompts, neurons=[(1, 3)])

    def given(row, side):
        heads = [oracle.zeroing(row, "head", *head, "all", side) for head in [(0, 2), (2, 0)]]
        return [*heads, oracle.zeroing(row, "neuron", 1, 3, side=side)]

    effects = ll.sweep_paths(model, prompts, ["MLP1", "L2H1.q", "logits"], senders=["L0H1"], given=recipe)
    paths = [(receiver, [L0H1]) for receiver in [("mlp", 1, None), ("q", 2, 1), LOGITS]]
    assert_equal(effects, path_drops(oracle, [paths], given=given))


def test_a_recipe_that_overwrites_the_stream_along_a_path_is_refused(setup_of):
    model, prompts, _ = setup_of("llama")
    recipe = ll.hooks.zero(model, prompts, component="resid", layers=2)
    with pytest.raises(ll.LensError, match="overwrites the stream"):
        ll.sweep_paths(model, prompts, "logits", given=recipe)
    assert ll.sweep_paths(model, prompts, "logits", senders=["MLP2"], given=recipe).path == "fast"
    assert ll.sweep_paths(model, prompts, "MLP1", given=recipe).path == "fast"
