"""Learning the subspace whose patch acts as the counterfactual does (distributed alignment search, Geiger et al. 2023).

Nothing below the patched layer or before the patched token depends on the basis. So each prompt's clean pass runs
once, and a step runs only the tokens from the patch on, from that layer up.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens.engine.baselines import COUNTERFACTUAL
from lnf_lens.engine.batch_run import BatchRun
from lnf_lens.engine.batches import Batch
from lnf_lens.engine.changes import SetWithin
from lnf_lens.engine.clean import SharedPasses, sharing_clean_passes
from lnf_lens.engine.edits import PatchSubspace, Replace
from lnf_lens.engine.engine import Engine, check_finite
from lnf_lens.engine.layout import aligned, span_weights
from lnf_lens.engine.metrics import NAMED
from lnf_lens.engine.pieces import WAY_OUT
from lnf_lens.engine.readout import CleanLogits
from lnf_lens.engine.sites import Tap
from lnf_lens.engine.writes import Variant, Write
from lnf_lens.errors import LensError
from lnf_lens.models.devices import memory_for
from lnf_lens.progress import progress_bar

Basis = Float[Tensor, "d_model _rank"]
PROMPTS_A_STEP = 8
# Whose answer a subspace's patch is to give: the counterfactual's, or that of patching the whole stream at that place.
MATCHES = ("counterfactual", "whole stream")
# How far Adam's first and last steps move a unit vector.
_STEP_LENGTHS = (0.15, 0.01)
_JUDGING_BATCHES = 3
_METRIC = NAMED["logit_diff"]


def random_basis(width: int, rank: int, seed: int) -> Basis:
    return torch.linalg.qr(torch.randn(width, rank, generator=torch.Generator().manual_seed(seed))).Q


def _both_ends(batch: BatchRun) -> dict[str, Tensor]:
    return batch.score([], with_counterfactual=True)


def _under(writes: Variant, batch: BatchRun) -> dict[str, Tensor]:
    return batch.score([[write.take(batch.examples) for write in writes]])


class Aligner:
    """Fits subspaces on an engine's prompts. Its fits share their clean passes, so the weights must not change."""

    def __init__(self, engine: Engine, tap: Tap, seed: int) -> None:
        """The fast path is checked against the plain one at `tap`."""
        self.engine, self._seed = engine, seed
        self._passes: SharedPasses = {}
        self._patched: dict[Tap, Tensor] = {}
        trial = PatchSubspace(tap, None, random_basis(engine.adapter.d_model, 1, seed))
        engine.check_paths([[trial]], [_METRIC])
        with sharing_clean_passes(self._passes):
            ends = engine.per_example("scoring", _both_ends, metrics=[_METRIC])
        check_finite(ends, engine.adapter)
        self._own, self._other = torch.from_numpy(ends[_METRIC.name]).unbind(1)
        self._runner, random = engine.runner([_METRIC]), np.random.default_rng(seed)
        self._batches = [
            batch._replace(rows=rows)
            for batch in engine.plan
            for rows in np.array_split(random.permutation(batch.rows), math.ceil(len(batch.rows) / PROMPTS_A_STEP))
        ]

    def fit(self, tap: Tap, rank: int, steps: int, match: str, shuffled: bool = False) -> Basis:
        """`match` is one of `MATCHES`. With `shuffled`, a random half of the prompts are to keep their own answer."""
        random = np.random.default_rng(self._seed)
        keeps_its_answer = torch.from_numpy(random.permutation(len(self._own)) % 2 == 0) & shuffled
        wanted = self._other if match == "counterfactual" else self._under_whole_patch(tap)
        targets = torch.where(keeps_its_answer, self._own, wanted)
        with sharing_clean_passes(self._passes), memory_for("one step of fitting a subspace", WAY_OUT):
            start = self._largest_differences(tap, rank)
            (patch,) = self.engine.resolve([PatchSubspace(tap, None, start)])
            loss = partial(self._loss, patch, targets)
            end = self._descended(loss, start, steps, random)
            # Where the prompts' effects are small and varied, the steps' noise can outweigh what they learn.
            with self.engine.adapter.inference():
                losses = [sum(loss(each, batch) for batch in self._batches[:_JUDGING_BATCHES]) for each in (start, end)]
        return end if losses[1] < losses[0] else start

    def _largest_differences(self, tap: Tap, rank: int) -> Basis:
        """The directions in which the prompts differ most from their counterfactuals. Random ones fill any lack."""
        own, other = self.engine.read([tap])[tap], self.engine.read_counterfactual([tap])[tap]
        differences = (aligned(other, own.shape[1]) - own)[span_weights(self.engine.prompts, tap.position)].float()
        principal = torch.linalg.svd(differences, full_matrices=False).Vh[:rank].T
        filling = random_basis(len(principal), rank, self._seed)
        return torch.linalg.qr(torch.cat([principal, filling], dim=1)[:, :rank]).Q

    def _descended(
        self, loss: Callable[[Basis, Batch], Tensor], start: Basis, steps: int, random: np.random.Generator
    ) -> Basis:
        adapter, vectors = self.engine.adapter, start.clone().contiguous().requires_grad_()
        optimiser = torch.optim.Adam([vectors], betas=(0.7, 0.9))
        with adapter.inference(gradients=True), progress_bar("fitting a subspace", steps) as bar:
            for length, batch in zip(np.linspace(*_STEP_LENGTHS, steps), self._in_turn(random), strict=False):
                optimiser.param_groups[0]["lr"] = length / math.sqrt(adapter.d_model)
                optimiser.zero_grad()
                loss(torch.linalg.qr(vectors).Q, batch).backward()
                optimiser.step()
                with torch.no_grad():
                    vectors /= vectors.norm(dim=0)
                bar.update()
        if not vectors.isfinite().all():
            raise LensError(f"the gradient is not finite in {adapter.dtype}; try a wider dtype")
        return torch.linalg.qr(vectors.detach()).Q

    def _under_whole_patch(self, tap: Tap) -> Float[Tensor, " example"]:
        if tap not in self._patched:
            with sharing_clean_passes(self._passes):
                whole = self.engine.resolve([Replace(tap, None, COUNTERFACTUAL)])
                scores = self.engine.per_example("scoring", partial(_under, whole), metrics=[_METRIC])
            self._patched[tap] = torch.from_numpy(scores[_METRIC.name][:, 1])
        return self._patched[tap]

    def _in_turn(self, random: np.random.Generator) -> Iterator[Batch]:
        while True:
            yield from (self._batches[k] for k in random.permutation(len(self._batches)))

    def _loss(self, patch: Write, targets: Float[Tensor, " example"], basis: Basis, batch: Batch) -> Float[Tensor, ""]:
        """The squared error in logit_diff, which unlike a cross-entropy still counts where the model is sure."""
        run = self._runner.run(batch)
        assert isinstance(patch.change, SetWithin)
        write = patch._replace(change=replace(patch.change, basis=basis)).take(run.examples)
        logits = run.path.logits([[write]])
        found = run.metrics_of(logits, CleanLogits(logits))[_METRIC.name][:, 0]
        return (found - targets[batch.rows].to(found)).square().mean()
