"""Subspaces of the residual stream: learning the one that carries a difference, and testing any on other prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens import limits
from lnf_lens.engine.alignment import MATCHES, PROMPTS_A_STEP, Aligner, random_basis
from lnf_lens.engine.baselines import COUNTERFACTUAL
from lnf_lens.engine.edits import Edit, PatchSubspace, Replace
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.metrics import choose_metric
from lnf_lens.engine.parts import check_layers
from lnf_lens.engine.sites import RESID, Tap
from lnf_lens.engine.write_hooks import WriteHooks
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.interventions.measure import independent_units
from lnf_lens.models.adapt import adapt
from lnf_lens.models.adapter import Hook, Model
from lnf_lens.prompts.positions import Position
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report.display import Shown
from lnf_lens.statistics import Sample, proportion

# A basis may be this far from orthonormal, and a vector this close to the span of the others.
_ROUNDING = 1e-5


@dataclass(frozen=True, eq=False, repr=False)
class Subspace:
    """Some directions of the stream that enters `layer`, at `position`. The columns of `basis` are orthonormal.

    >>> subspace = ll.fit_subspace(lm, prompts, layer=6, position="source", rank=1)
    >>> subspace.evaluate(other_prompts)
    >>> ll.intervene(lm, other_prompts, subspace.hooks(other_prompts), "kl")
    """

    model: Model
    basis: Float[Tensor, "d_model rank"]
    layer: int
    position: Position
    # The prompts that it was fitted on, and their counterfactuals.
    _seen: frozenset[bytes] = frozenset()

    def __post_init__(self) -> None:
        adapter = adapt(self.model)
        check_layers(adapter, [self.layer])
        if self.basis.ndim != 2 or len(self.basis) != adapter.d_model:
            raise LensError(
                f"a basis of this model is [{adapter.d_model}, rank], not {list(self.basis.shape)}; "
                "Subspace.spanned_by takes a vector, or rows of them"
            )
        if not torch.allclose(self.basis.T @ self.basis, torch.eye(self.rank).to(self.basis), atol=_ROUNDING):
            raise LensError("a basis has orthonormal columns; Subspace.spanned_by makes one of any vectors")

    @classmethod
    def spanned_by(
        cls, model: Model, vectors: Tensor | np.ndarray, layer: int, position: Position = "last"
    ) -> "Subspace":
        """From one vector, or a row for each of several, such as a probe's weights.

        >>> ll.Subspace.spanned_by(lm, direction, layer=6, position="source").evaluate(prompts)
        """
        adapter = adapt(model)
        rows = torch.atleast_2d(torch.as_tensor(vectors).detach().cpu().double())
        if rows.ndim != 2 or rows.shape[1] != adapter.d_model or not len(rows):
            raise LensError(f"give a vector of {adapter.d_model} numbers, or rows of them, not {list(rows.shape)}")
        units = torch.nn.functional.normalize(rows, eps=torch.finfo(rows.dtype).tiny)
        if not units.isfinite().all() or torch.linalg.matrix_rank(units, rtol=_ROUNDING) < len(units):
            raise LensError("these vectors must be finite, and none of them zero or a sum of multiples of the others")
        return cls(model, torch.linalg.qr(units.T).Q.float(), check_layers(adapter, [layer])[0], position)

    @property
    def rank(self) -> int:
        """The count of its dimensions."""
        return self.basis.shape[1]

    @property
    def _edit(self) -> PatchSubspace:
        return PatchSubspace(Tap(RESID, self.layer, self.position), None, self.basis)

    def hooks(self, prompts: Prompts) -> list[Hook]:
        """The recipe that gives each prompt its counterfactual's values within the subspace: a + BBᵀ(a′ − a).

        >>> ll.sweep_heads(lm, prompts, given=subspace.hooks(prompts))
        """
        engine = Engine(self.model, prompts)
        return WriteHooks(engine.adapter, prompts, engine.resolve([self._edit])).hooks()

    def evaluate(self, prompts: Prompts) -> "Interchange":
        """What patching it does, beside a random subspace of its rank and the whole stream. Give it unseen prompts.

        >>> subspace.evaluate(other_prompts).to_frame()
        """
        edit, (width, rank) = self._edit, self.basis.shape
        variants: dict[str, list[Edit]] = {
            "subspace": [edit],
            "random subspace": [PatchSubspace(edit.tap, None, random_basis(width, rank, seed=1))],
            "whole stream": [Replace(edit.tap, None, COUNTERFACTUAL)],
        }
        table = interchange_table(Engine(self.model, prompts), variants)
        seen = sum(key in self._seen for key in prompts.keys)
        return Interchange(table.assign(rank=[rank, rank, width]), len(prompts), seen)

    def __repr__(self) -> str:
        return f"A subspace of rank {self.rank} in the stream that enters layer {self.layer}, at {self.position!r}"


@dataclass(frozen=True, eq=False, repr=False)
class Interchange(Shown):
    """What a subspace's patch does to some prompts. `seen` of them took part in fitting it.

    >>> subspace.evaluate(other_prompts).share
    """

    _table: pd.DataFrame
    examples: int
    seen: int

    @property
    def share(self) -> float:
        """The drop in logit_diff, as a share of the gap to the counterfactual. It is NaN if there is no clear gap."""
        return float(self._table["share"].iloc[0])

    @property
    def flipped(self) -> float:
        """The share of the prompts on which the foil beats the answer, once they are patched."""
        return float(self._table["flipped"].iloc[0])

    def to_frame(self) -> pd.DataFrame:
        """`share` and `flipped` with their intervals, for the subspace, a random one, and the whole stream."""
        return self._table.copy()

    def _preview(self) -> tuple[str, pd.DataFrame]:
        seen = f", {self.seen:,} of which it was fitted on, which flatters it" if self.seen else ""
        return f"Patching from the counterfactual, on {self.examples:,} prompts{seen}", self._table


def interchange_table(engine: Engine, variants: Mapping[str, Sequence[Edit]]) -> pd.DataFrame:
    """For each named variant: its share of the gap in logit_diff, and how often the foil wins under it."""
    metric = choose_metric(engine.prompts, "logit_diff")
    measured = engine.measure(list(variants.values()), [metric], with_counterfactual=True)
    assert measured.counterfactual is not None
    clean, patched = measured.clean[metric.name][:, None], measured.values[metric.name]
    gaps = np.broadcast_to(clean - measured.counterfactual[metric.name][:, None], patched.shape)
    sample = Sample(independent_units(engine.prompts), engine.prompts.population)
    shares = sample.ratio(clean - patched, gaps, float(measured.rounding[metric.name].max()))
    table = pd.DataFrame(
        {"patched": list(variants)} | dict(zip(("share", "share_low", "share_high"), shares, strict=True))
    )
    flipped = (patched < 0).mean(0)
    intervals = [(each,) * 3 if sample.population else proportion(each, sample.units) for each in flipped]
    return table.join(pd.DataFrame(intervals, columns=["flipped", "flipped_low", "flipped_high"]))


def fit_subspace(
    model: Model,
    prompts: Prompts,
    layer: int,
    position: Position = "last",
    rank: int = 1,
    *,
    steps: int = 60,
    match: str = MATCHES[0],
    shuffled: bool = False,
    seed: int = 0,
    fast: bool = True,
) -> Subspace:
    """The `rank` directions of the stream whose patch best makes the model answer as it does on the counterfactual.

    >>> subspace = ll.fit_subspace(lm, prompts, layer=6, position="source", rank=1)
    >>> subspace.evaluate(other_prompts)

    Each prompt needs a counterfactual, whose answer is the prompt's foil. Each of the `steps` takes 8 prompts, and
    moves their logit_diff towards the counterfactual's own. `shuffled=True` fits the control, in which
    a random half of the prompts are to keep their answer.

    A fitted subspace can steer the model where the model itself uses no such feature. So judge it on unseen prompts,
    and doubt one that does more than the whole stream's patch. Where that patch does only part of the work,
    `match="whole stream"` aims for its logit_diff instead.
    """
    engine = Engine(model, prompts, fast)
    tap = Tap(RESID, check_layers(engine.adapter, [layer])[0], position)
    choose_metric(prompts, "logit_diff")
    COUNTERFACTUAL.check(prompts, tap)
    check_choice("match", match, MATCHES)
    check_range("rank", rank, 1, engine.adapter.d_model)
    check_range("steps", steps, 1, limits.STEPS)
    check_range("seed", seed, 0, 2**63 - 1)
    # The steps meet no more prompts than this.
    used = prompts.take(np.sort(np.random.default_rng(seed).permutation(len(prompts))[: steps * PROMPTS_A_STEP]))
    with torch.inference_mode(False):
        return fitted(Aligner(engine.on(used), tap, seed), tap, rank, steps, match, shuffled)


def fitted(aligner: Aligner, tap: Tap, rank: int, steps: int, match: str, shuffled: bool = False) -> Subspace:
    prompts, basis = aligner.engine.prompts, aligner.fit(tap, rank, steps, match, shuffled)
    seen = frozenset([*prompts.keys, *prompts.paired().keys])
    return Subspace(aligner.engine.adapter.model, basis, tap.layer, tap.position, seen)
