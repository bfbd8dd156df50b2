"""A batch is planned without a look at the machine, so that a run resumes. It runs in pieces that the memory holds."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from accelerate.utils.memory import clear_device_cache

from lnf_lens.engine.batches import Batch
from lnf_lens.engine.clean import stop_sharing_passes
from lnf_lens.jobs.store import Arrays
from lnf_lens.models.adapter import Adapter
from lnf_lens.models.devices import OutOfMemory, free_bytes, memory_for

Join = Callable[[list[np.ndarray]], np.ndarray]
WAY_OUT = "free some memory, or use shorter prompts, narrower weights or a larger device"
# The rest is for what the estimates leave out, and for the gaps between tensors.
_USABLE_SHARE = 0.7


def room(adapter: Adapter) -> int:
    """The bytes that a batch may take at this moment, on the fullest of the model's devices."""
    devices = {adapter.device, *map(adapter.block_device, range(adapter.n_layers))}
    return int(_USABLE_SHARE * min(map(free_bytes, devices)))


def in_pieces[Result](work: Callable[[Batch], Result], batch: Batch, adapter: Adapter) -> list[Result]:
    """`work` of consecutive pieces of the batch: as few as the free memory allows, and halved if it still runs out."""
    results, rows = [], batch.rows
    most = max(1, room(adapter) // batch.example_bytes) if batch.example_bytes else len(rows)
    while len(rows):
        # Pieces of like size leave no small one at the end.
        size = math.ceil(len(rows) / math.ceil(len(rows) / most))
        try:
            with memory_for("even one prompt at a time", WAY_OUT):
                results.append(work(batch._replace(rows=rows[:size])))
            rows = rows[size:]
            continue
        except OutOfMemory:
            could_free_more = stop_sharing_passes()
            if size == 1 and not could_free_more:
                raise
        # Only past the handler has the error let go of the failed piece's tensors.
        release_memory()
        most = math.ceil(size / 2)
    return results


def release_memory() -> None:
    clear_device_cache(garbage_collection=True)


def joined(pieces: Sequence[Arrays], join: Join = np.concatenate) -> Arrays:
    """The pieces' results as the whole batch's."""
    if len(pieces) == 1:
        return pieces[0]
    return {name: join([piece[name] for piece in pieces]) for name in pieces[0]}
