"""A better ranking than the estimates give, learned by gradient descent on the KL.

Each candidate path has a logit. Each step draws a size k, keeps a soft top k, and lowers the KL of that circuit on a
few prompts. So one ranking is trained for every size at once, as in Matryoshka attribution
(aryamanarora/matryoshka-attribution).
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens.circuits.graph import Paths
from lnf_lens.circuits.running import PairedRuns
from lnf_lens.circuits.task import Worker
from lnf_lens.circuits.wiring import wire
from lnf_lens.engine.batches import Batch
from lnf_lens.engine.metrics import NAMED
from lnf_lens.progress import progress_bar

PROMPTS_A_STEP = 8
_RATE = 0.15
_TEMPERATURE = 0.35
# Keeps the logarithm finite where a circuit is already exact.
_LEAST_KL = 1e-7


@dataclass(frozen=True)
class Lesson:
    """`candidates` are in order of their estimates, with no dead ends. Sizes are drawn between the two `sizes`."""

    candidates: Paths
    batches: list[Batch]
    sizes: tuple[int, int]
    steps: int
    seed: int


def learn(worker: Worker, lesson: Lesson) -> dict[str, Tensor]:
    """The candidates' logits."""

    @lru_cache(maxsize=0 if worker.is_frugal else None)
    def unedited_runs(number: int) -> PairedRuns:
        with torch.no_grad():
            return PairedRuns(worker, lesson.batches[number])

    wirings, random = wire(worker.graph, lesson.candidates), np.random.default_rng(lesson.seed)
    logits = -torch.arange(1.0, len(lesson.candidates) + 1).log()
    optimiser = torch.optim.Adam([logits.requires_grad_()], _RATE)
    chances = np.array([len(batch.rows) for batch in lesson.batches], float)
    with torch.enable_grad(), progress_bar("learning the ranking", lesson.steps) as bar:
        for _ in range(lesson.steps):
            size = math.exp(random.uniform(*np.log(lesson.sizes)))
            batch = unedited_runs(random.choice(len(chances), p=chances / chances.sum()))
            outputs = batch.as_circuit(wirings, soft_top_k(logits, size))
            kl = batch.suffix.score(NAMED["kl"], outputs, batch.clean_logits).mean()
            optimiser.zero_grad()
            (kl + _LEAST_KL).log().backward()
            optimiser.step()
            bar.update()
    return {"logits": logits.detach()}


def soft_top_k(logits: Float[Tensor, " path"], size: float) -> Float[Tensor, " path"]:
    """Sigmoids, shifted so that they sum to `size`."""
    scaled = logits / _TEMPERATURE
    with torch.no_grad():
        low, high = scaled.min() - 20, scaled.max() + 20
        for _ in range(30):
            shift = (low + high) / 2
            low, high = (shift, high) if torch.sigmoid(scaled - shift).sum() > size else (low, shift)
        slopes = torch.sigmoid(scaled - shift) * torch.sigmoid(shift - scaled)
    # Raising one logit raises the shift too. This term is zero, and carries that gradient.
    moved = ((scaled - scaled.detach()) * slopes).sum() / slopes.sum().clamp(min=1e-12)
    return torch.sigmoid(scaled - shift - moved)
