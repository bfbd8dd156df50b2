import functools
import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

import lnf_lens as ll
from support import shapes, tiny

shapes.enforce("lnf_lens")

settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A folder with a tiny random model of the named architecture."""
    return functools.cache(lambda kind: tiny.save(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    return functools.cache(lambda kind: ll.load_model(tiny_folder(kind), device="cpu"))


@pytest.fixture(scope="session")
def lm(tiny_model):
    return tiny_model("llama")


@pytest.fixture
def with_tokenizer(tiny_folder):
    """Gives a model of its own, since a new tokenizer changes the configuration for good."""

    def load(tokenizer):
        model = ll.load_model(tiny_folder("llama"), device="cpu")
        model.tokenizer = tokenizer
        return model

    return load


def unavailable(reason):
    (pytest.fail if os.environ.get("LNF_LENS_REQUIRE_ALL") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def chromium():
    return shutil.which("chromium") or shutil.which("google-chrome") or unavailable("needs chromium on the PATH")


@pytest.fixture(scope="session")
def pretrained():

    @functools.cache
    def load(name):
        try:
            return ll.load_model(name, device="cpu")
        except ll.LensError as error:
            unavailable(f"needs the pretrained model {name}, which could not be downloaded: {error}")

    return load


@pytest.fixture(scope="session")
def gpt2(pretrained):
    return pretrained("openai-community/gpt2")
