"""The noise that `Prompts.with_noise` asks for, as a write."""

import torch

from lnf_lens.engine.changes import Add
from lnf_lens.engine.sites import RESID, Tap
from lnf_lens.engine.writes import Variant, Write
from lnf_lens.models.adapter import Adapter
from lnf_lens.prompts.prompts import Prompts


def noise_writes(adapter: Adapter, prompts: Prompts) -> Variant:
    """Each example draws from its own seed, so its noise is the same in any batch."""
    if prompts.noise is None:
        return []
    position, counts = prompts.noise.position, prompts.counts(prompts.noise.position)
    draws = torch.zeros(len(prompts), int(counts.max()), adapter.d_model)
    for row, (seed, count) in enumerate(zip(prompts.noise.seeds.tolist(), counts.tolist(), strict=True)):
        draws[row, -count:] = torch.randn(count, adapter.d_model, generator=torch.Generator().manual_seed(seed))
    return [Write(Tap(RESID, 0, position), Add(prompts.noise.scale * adapter.embedding_std * draws, position))]
