"""The cases of the pretend GPUs, on a real one."""

from functools import partial

import pytest
import torch

import lnf_lens as ll
from support import on_pretend_gpus as cases
from support import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("case", cases.COMPARED, ids=lambda case: case.__name__)
def test_cuda_gives_the_cpus_results(case, kind, tiny_folder, tiny_model):
    cases.compare(case, partial(ll.load_model, tiny_folder(kind), device="cuda"), case(tiny_model(kind)))


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_every_family_keeps_its_fast_path(kind, tiny_folder, tiny_model):
    cases.compare(cases.modes, partial(ll.load_model, tiny_folder(kind), device="cuda"), cases.modes(tiny_model(kind)))


def test_a_subspace_is_that_of_the_cpu(tiny_folder, lm):
    def fitted(model):
        return [ll.fit_subspace(model, cases.ragged(model), 1, "source", steps=2).basis.abs()]

    cases.compare(fitted, partial(ll.load_model, tiny_folder("llama"), device="cuda"), fitted(lm))
