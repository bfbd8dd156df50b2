from functools import cache

import pytest

import lnf_lens as ll
from support import tiny
from support.edit_oracle import EditOracle


@pytest.fixture(scope="session")
def setup_of(tiny_model, tiny_folder):
    """A tiny model, two ragged prompts whose answers and foils have several tokens, and their oracle."""

    @cache
    def build(kind):
        # Each counterfactual ends in another word, so that it differs within even the shortest window.
        frame = tiny.frame().iloc[[1, 3]]
        frame = frame.assign(prompt=["A pilot finds a big map. A map", "A big nurse was"])
        frame = frame.assign(counterfactual=["A pilot found a map. A box", "The pilot is"])
        model = tiny_model(kind)
        return model, ll.Prompts.from_frame(model, frame), EditOracle(tiny_folder(kind), frame)

    return build


@pytest.fixture(params=tiny.ARCHITECTURES)
def each_architecture(request, setup_of):
    return setup_of(request.param)
