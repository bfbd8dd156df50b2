import pytest

import lnf_lens as ll
from lnf_lens.engine import batches
from lnf_lens.engine.engine import Engine
from lnf_lens.interventions.generate import continuations
from support import tiny


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "gemma2"])
def test_decoding_after_a_shared_header_equals_generate(kind, tiny_model, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_WEIGHT_BYTES", 0)
    monkeypatch.setattr(batches, "_BATCH_TOKENS", 4)
    model, frame = tiny_model(kind), tiny.frame()[["prompt", "answer", "source"]]
    prompts = ll.Prompts.from_frame(model, frame.assign(prompt="One two, then. " + frame["prompt"]))
    assert max(batch.header_length for batch in Engine(model, prompts).plan) > 4
    recipes = {
        "none": [],
        "once": ll.hooks.zero(model, prompts, component="mlp", layers=[0], position="all"),
        "every step": ll.hooks.zero(model, prompts, layers=[0, 1], every_step=True),
        "edge": ll.hooks.edge(model, prompts, [(0, 0), (1, 1)], every_step=True),
    }
    found = {name: continuations(model, prompts, 6, recipe) for name, recipe in recipes.items()}
    assert found == {name: continuations(model, prompts, 6, recipe, fast=False) for name, recipe in recipes.items()}
    assert found["none"] != found["once"] and found["none"] != found["every step"]
