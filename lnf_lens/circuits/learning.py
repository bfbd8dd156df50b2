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
# At the first step, and at the last of a lesson that cools.
_RATES = (0.15, 0.03)
_TEMPERATURES = (0.35, 0.15)
# Keeps the logarithm finite where a circuit is already exact.
_LEAST_KL = 1e-7


@dataclass(frozen=True)
class Lesson:
    """`candidates` are in their best order so far, with no dead ends. Sizes are drawn between the two `sizes`.

    A lesson that `cools` ends in small steps on an almost hard top k, so the last few batches don't sway its result.
    """

    candidates: Paths
    batches: list[Batch]
    sizes: tuple[float, float]
    steps: int
    seed: int
    cools: bool


def learn(worker: Worker, lesson: Lesson) -> dict[str, Tensor]:
    """The candidates' logits."""

    @lru_cache(maxsize=0 if worker.is_frugal else None)
    def unedited_runs(number: int) -> PairedRuns:
        with torch.no_grad():
            return PairedRuns(worker, lesson.batches[number])

    wirings, random = wire(worker.graph, lesson.candidates), np.random.default_rng(lesson.seed)
    logits = -torch.arange(1.0, len(lesson.candidates) + 1).log()
    optimiser = torch.optim.Adam([logits.requires_grad_()])
    chances = np.array([len(batch.rows) for batch in lesson.batches], float)
    with torch.enable_grad(), progress_bar("learning the ranking", lesson.steps) as bar:
        for rate, temperature in _schedule(lesson):
            optimiser.param_groups[0]["lr"] = rate
            size = math.exp(random.uniform(*np.log(lesson.sizes)))
            batch = unedited_runs(random.choice(len(chances), p=chances / chances.sum()))
            outputs = batch.as_circuit(wirings, soft_top_k(logits, size, temperature))
            kl = batch.suffix.score(NAMED["kl"], outputs, batch.clean_logits).mean()
            optimiser.zero_grad()
            (kl + _LEAST_KL).log().backward()
            optimiser.step()
            bar.update()
    return {"logits": logits.detach()}


def _schedule(lesson: Lesson) -> list[tuple[float, float]]:
    """Each step's learning rate and temperature."""
    if not lesson.cools:
        return [(_RATES[0], _TEMPERATURES[0])] * lesson.steps
    rates = np.linspace(*_RATES, lesson.steps).tolist()
    temperatures = np.geomspace(*_TEMPERATURES, lesson.steps).tolist()
    return list(zip(rates, temperatures, strict=True))


def soft_top_k(
    logits: Float[Tensor, " path"], size: float, temperature: float = _TEMPERATURES[0]
) -> Float[Tensor, " path"]:
    """Sigmoids, shifted so that they sum to `size`."""
    scaled = logits / temperature
    with torch.no_grad():
        low, high = scaled.min() - 20, scaled.max() + 20
        for _ in range(30):
            shift = (low + high) / 2
            low, high = (shift, high) if torch.sigmoid(scaled - shift).sum() > size else (low, shift)
        slopes = torch.sigmoid(scaled - shift) * torch.sigmoid(shift - scaled)
    # Raising one logit raises the shift too. This term is zero, and carries that gradient.
    moved = ((scaled - scaled.detach()) * slopes).sum() / slopes.sum().clamp(min=1e-12)
    return torch.sigmoid(scaled - shift - moved)
