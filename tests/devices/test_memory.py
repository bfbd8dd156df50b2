"""Where memory is short, batches run in pieces and give the same results."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lnf_lens as ll
from lnf_lens.benchmarks.timing import peak_bytes
from lnf_lens.engine import batches, clean, pieces
from lnf_lens.engine.engine import Engine
from lnf_lens.interventions.generate import continuations
from lnf_lens.models import devices
from support import pairs


@pytest.fixture
def prompts(lm):
    return ll.Prompts.from_frame(lm, pairs.sentences().iloc[:7])


@pytest.fixture
def memory(lm, monkeypatch):
    """The middle block runs out of memory on over `most` sequences at once. `sizes` are those that it has run."""
    memory = SimpleNamespace(most=np.inf, unit="sequences", sizes=[], failures=0)
    projection = lm.blocks[1].attn.o.original_component
    forward = torch.nn.Linear.forward

    def limited(module, z):
        if module is not projection:
            return forward(module, z)
        # Circuits lay all their tokens along one axis.
        size = len(z) if memory.unit == "sequences" else z.shape[:2].numel()
        if size > memory.most:
            memory.failures += 1
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation.")
        memory.sizes.append(size)
        return forward(module, z)

    monkeypatch.setattr(torch.nn.Linear, "forward", limited)
    monkeypatch.setattr(pieces, "clear_device_cache", lambda garbage_collection: None)
    return memory


def sweep(lm, prompts, **options):
    effects = ll.sweep_heads(lm, prompts, ["mean", "patch"], heads=[(0, 1), (2, 3)], **options)
    assert effects.path == ("fast" if options.get("fast", True) else "plain")
    return effects.drop


@pytest.mark.parametrize(("most", "fast"), [(3, True), (1, True), (3, False)])
def test_a_sweep_shrinks_and_retries(most, fast, lm, prompts, memory):
    expected = sweep(lm, prompts, fast=fast)
    memory.most = most
    np.testing.assert_allclose(sweep(lm, prompts, fast=fast), expected, atol=1e-4)
    assert memory.failures and np.abs(expected).max() > 0.01


@pytest.mark.parametrize("fast", [True, False])
def test_generation_shrinks_and_retries(fast, lm, prompts, memory):
    expected = continuations(lm, prompts, 2, fast=fast)
    memory.most = 1
    assert continuations(lm, prompts, 2, fast=fast) == expected and memory.failures


def test_pieces_come_from_the_free_memory(lm, prompts, memory, monkeypatch):
    expected, (batch,) = sweep(lm, prompts), Engine(lm, prompts).plan
    assert max(memory.sizes) == 7
    memory.sizes.clear()
    monkeypatch.setattr(pieces, "free_bytes", lambda device: 5 * batch.example_bytes)
    np.testing.assert_allclose(sweep(lm, prompts), expected, atol=1e-4)
    assert max(memory.sizes) == 3


def test_a_run_resumes_with_other_free_memory(lm, prompts, tmp_path, monkeypatch):
    expected = sweep(lm, prompts, job=ll.Job(tmp_path))
    (lost,), (kept,) = tmp_path.glob("shards/sweep*/*"), tmp_path.glob("shards/means*/*")
    written = kept.stat().st_mtime_ns
    lost.unlink()
    monkeypatch.setattr(pieces, "free_bytes", lambda device: 0)
    np.testing.assert_allclose(sweep(lm, prompts, job=ll.Job(tmp_path)), expected, atol=1e-4)
    assert set(tmp_path.glob("shards/*/*")) == {lost, kept} and kept.stat().st_mtime_ns == written


def test_shared_passes_are_given_up_when_memory_runs_out(lm, prompts, memory):
    store = {}
    with clean.sharing_clean_passes(store):
        expected = sweep(lm, prompts)
        assert store
        memory.most = 3
        np.testing.assert_allclose(sweep(lm, prompts), expected, atol=1e-4)
    assert not store


def test_circuits_shrink_and_retry(lm, memory):
    # The rows of a group are in one pool, which several pieces then add to.
    prompts = ll.Prompts.from_frame(lm, pairs.sentences().iloc[[0, 1, 2, 3] * 2])

    def results():
        scores = ll.attribute(lm, prompts, steps=3)
        return np.concatenate([scores.estimates, scores.verify(top=2)["exact"]])

    memory.unit = "tokens"
    expected = results()
    memory.most = 2 * prompts.width
    np.testing.assert_allclose(results(), expected, atol=1e-4)
    assert memory.failures


def test_a_circuit_is_learned_alike_with_no_memory_to_spare(lm, prompts, monkeypatch):
    def curve():
        return ll.find_circuit(lm, prompts.take(range(4)), 6, steps=1, learning_steps=3).curve.select_dtypes("number")

    expected = curve()
    monkeypatch.setattr(pieces, "free_bytes", lambda device: 0)
    np.testing.assert_allclose(curve(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "call",
    [
        ll.sweep_heads,
        ll.direct_effects,
        ll.attribute,
        lambda lm, prompts: ll.score(lm, prompts, fast=False),
        lambda lm, prompts: ll.intervene(lm, prompts, [("blocks.0.attn.hook_z", lambda z, hook: z / 2)]),
    ],
)
def test_no_room_at_all_is_one_line(call, lm, prompts, memory):
    memory.most = 0
    with pytest.raises(ll.LensError, match=r"^out of memory for .+; .+\Z"):
        call(lm, prompts)


def test_no_room_to_load_or_to_prove_the_fast_path_is_one_line(tiny_folder, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation.")

    fresh = ll.load_model(tiny_folder("llama"), device="cpu")
    prompts = ll.Prompts.from_frame(fresh, pairs.sentences())
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Linear, "forward", full)
        with pytest.raises(ll.LensError, match=r"out of memory for the model; free"):
            ll.load_model(tiny_folder("llama"), device="cpu")
        with pytest.raises(ll.LensError, match=r"^out of memory for .+; .+\Z"):
            ll.sweep_heads(fresh, prompts)
    assert ll.sweep_heads(fresh, prompts, heads=[(2, 0)]).path == "fast"


def test_only_a_lack_of_memory_is_called_so():
    with pytest.raises(devices.OutOfMemory), devices.memory_for("this", "do less"):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="size"), devices.memory_for("this", "do less"):
        torch.ones(2) + torch.ones(3)


def test_a_gpus_free_memory_includes_what_pytorch_keeps_for_reuse(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 500)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 470)
    assert devices.free_bytes(torch.device("cuda:1")) == 130


@pytest.mark.parametrize(("weight_bytes", "most"), [(2.5e9, 0.4e9), (16.1e9, 1.1e9)])
def test_a_large_models_batch_on_a_cpu_is_small_beside_it(weight_bytes, most):
    assert batches._budget(SimpleNamespace(device=torch.device("cpu"), weight_bytes=int(weight_bytes))) < most


def test_the_peak_is_in_bytes():
    held = np.ones(2**26, np.uint8)
    assert held.nbytes < peak_bytes() < 2**40
