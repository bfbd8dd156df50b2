"""Exact answers about which heads a Boolean model can do without."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Bool, Float

from lnf_lens import limits
from lnf_lens.boolean.functions.cube import input_label
from lnf_lens.boolean.functions.function import BooleanFunction, FunctionLike
from lnf_lens.boolean.linear_program import separate
from lnf_lens.boolean.normal_form.lnf import LNF
from lnf_lens.boolean.normal_form.model import checked_model
from lnf_lens.boolean.normal_form.terms import attention, presence, token_positions
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.report.display import Shown

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer

ABLATIONS = ("zero", "mean")
# What becomes of the rest when heads go: nothing, the heads' means stay, c is refitted, or all the values are.
REFITS = (*ABLATIONS, "threshold", "numerators")
_BLOCK = 2**21


@dataclass(frozen=True, eq=False, repr=False)
class Redundancy(Shown):
    """Which heads a Boolean model can do without, exactly, as `redundancy` gives it.

    It tells what each head's ablation flips, each head's Shapley value, and the smallest sets of heads that suffice.
    This model computes x1 | x2 with one head, and its second head writes nothing:

    >>> lnf = LNF.from_coefficients(A=[[2, 2], [0, 0]], b=[-1, 0], C=[[0, 0], [0, 0]], d=[1, 1])
    >>> redundancy(lnf, "x1 | x2").smallest_sets()
    [(0,)]
    """

    lnf: LNF
    function: BooleanFunction

    @cached_property
    def _contributions(self) -> Float[np.ndarray, "input head"]:
        return self.lnf.contributions().numpy()

    @cached_property
    def _score(self) -> Float[np.ndarray, " input"]:
        return self._contributions.sum(1) + float(self.lnf.c)

    def flipped(self, mode: str) -> Bool[np.ndarray, "input head"]:
        """Whether ablating each head alone, by "zero" or by "mean", gets each input wrong.

        >>> redundancy(LNF.from_coefficients([[2, 2]], [-1], [[0, 0]], [1]), "x1 | x2").flipped("zero").tolist()
        [[False], [True], [True], [True]]
        """
        check_choice("mode", mode, ABLATIONS)
        removed = self._contributions
        if mode == "mean":
            removed = removed - removed.mean(0)
        outputs = self._score[:, None] > removed
        return outputs != self.function.table[:, None]

    @property
    def needed(self) -> Bool[np.ndarray, " head"]:
        """Whether replacing each head alone by its mean gets some input wrong."""
        return np.asarray(self.flipped("mean").any(0))

    def flips(self, mode: str = "mean") -> pd.DataFrame:
        """A row for each head and each input that its ablation gets wrong.

        >>> redundancy(LNF.from_coefficients([[2, 2]], [-1], [[0, 0]], [1]), "x1 | x2").flips("mean")
           head input
        0     0    00
        """
        heads, inputs = self.flipped(mode).T.nonzero()
        labels = [input_label(index, self.function.bits) for index in inputs.tolist()]
        return pd.DataFrame({"head": heads, "input": labels})

    @cached_property
    def _subsets(self) -> Bool[np.ndarray, "subset head"]:
        """Every set of heads to keep. Set k keeps head h if bit h of k is 1."""
        heads = self.lnf.heads
        check_range("the count of heads, to try every set of them,", heads, 0, limits.SUBSET_HEADS)
        numbers = np.arange(2**heads)[:, None]
        return ((numbers >> np.arange(heads)) & 1).astype(bool)

    @cached_property
    def _outcomes(self) -> dict[str, Float[np.ndarray, " subset"]]:
        """For every set of kept heads: its accuracy under each ablation, and 1 if some threshold makes it right."""
        table = self.function.table
        means = self._contributions.mean(0)
        block_count = math.ceil(len(self._subsets) * len(table) / _BLOCK)
        blocks: dict[str, list[np.ndarray]] = {"zero": [], "mean": [], "threshold": []}
        for kept in np.array_split(self._subsets, block_count):
            score = kept @ self._contributions.T + float(self.lnf.c)
            blocks["zero"].append(((score > 0) == table).mean(1))

            score_with_means = score + (~kept @ means)[:, None]
            blocks["mean"].append(((score_with_means > 0) == table).mean(1))

            least_true = score[:, table].min(1, initial=np.inf)
            greatest_false = score[:, ~table].max(1, initial=-np.inf)
            rounding = 1e-9 * np.abs(score).max(1)
            blocks["threshold"].append(least_true - greatest_false > rounding)
        return {refit: np.concatenate(parts, dtype=float) for refit, parts in blocks.items()}

    def shapley(self, mode: str = "mean") -> Float[np.ndarray, " head"]:
        """Each head's average gain in accuracy over all orders of adding the heads; the absent ones are ablated.

        >>> redundancy(LNF.from_coefficients([[2, 2]], [-1], [[0, 0]], [1]), "x1 | x2").shapley("zero").tolist()
        [0.75]
        """
        check_choice("mode", mode, ABLATIONS)
        kept = self._subsets
        heads = self.lnf.heads
        # The share of the orders in which a head comes straight after one given set of this size.
        share = np.zeros(heads + 1)
        for size in range(heads):
            share[size] = 1 / (heads * math.comb(heads - 1, size))
        # A set's accuracy counts for each head that could have completed it, and against each that could come next.
        sizes = kept.sum(1, keepdims=True)
        weights = np.where(kept, share[sizes - 1], -share[sizes])
        return self._outcomes[mode] @ weights

    def smallest_sets(self, refit: str = "threshold") -> list[tuple[int, ...]]:
        """All the sets of fewest heads that still compute the function. `refit` is as in `prune`.

        >>> twins = LNF.from_coefficients([[2, 2], [2, 2]], [-1, -1], [[0, 0], [0, 0]], [1, 1])
        >>> redundancy(twins, "x1 | x2").smallest_sets("zero")
        [(0,), (1,)]
        """
        check_choice("refit", refit, REFITS)
        if refit == "numerators":
            return self._smallest_sets_with_new_values()
        enough = self._subsets[self._outcomes[refit] == 1]
        fewest = enough.sum(1).min(initial=self.lnf.heads)
        return [tuple(np.flatnonzero(kept).tolist()) for kept in enough if kept.sum() == fewest]

    def _smallest_sets_with_new_values(self) -> list[tuple[int, ...]]:
        """A set that works with a new threshold works with new values too, so no larger set needs a linear program."""
        by_threshold = self.smallest_sets("threshold")
        largest = len(by_threshold[0]) if by_threshold else self.lnf.heads
        for size in range(1, largest + 1):
            candidates = combinations(range(self.lnf.heads), size)
            working = [heads for heads in candidates if heads in by_threshold or self._with_new_values(heads)]
            if working:
                return working
        return by_threshold

    def _with_new_values(self, heads: tuple[int, ...]) -> LNF | None:
        return with_new_values(self.lnf.keep(heads), self.function)

    def enough_sets(self, size: int) -> list[tuple[int, ...]]:
        """All the sets of so many heads that compute the function under some threshold.

        >>> twins = LNF.from_coefficients([[2, 2], [2, 2]], [-1, -1], [[0, 0], [0, 0]], [1, 1])
        >>> redundancy(twins, "x1 | x2").enough_sets(1)
        [(0,), (1,)]
        """
        enough = self._subsets[self._outcomes["threshold"] == 1]
        return [tuple(np.flatnonzero(kept).tolist()) for kept in enough if kept.sum() == size]

    def pruned(self, refit: str = "threshold") -> LNF:
        """The normal form of the smallest set with the widest margin. `prune` makes a model of it.

        >>> twins = LNF.from_coefficients([[2, 2], [2, 2]], [-1, -1], [[0, 0], [0, 0]], [1, 1])
        >>> redundancy(twins, "x1 | x2").pruned().heads
        1
        """
        candidates = (self._refitted(heads, refit) for heads in self.smallest_sets(refit))
        return max(candidates, key=lambda lnf: lnf.margin(self.function))

    def _refitted(self, heads: tuple[int, ...], refit: str) -> LNF:
        if refit == "numerators" and heads and (refitted := self._with_new_values(heads)):
            return refitted
        kept = self.lnf.keep(heads)
        if refit == "zero":
            return kept
        table = self.function.table
        is_constant = table.all() or not table.any()
        if refit == "mean" or is_constant:
            removed = np.delete(self._contributions, heads, axis=1)
            return replace(kept, c=kept.c + removed.mean(0).sum())
        score = kept.score().numpy()
        midpoint = (score[table].min() + score[~table].max()) / 2
        return replace(kept, c=kept.c - midpoint)

    def to_frame(self) -> pd.DataFrame:
        """A row a head. Shapley values are given where there are few enough heads to try every set.

        >>> redundancy(LNF.from_coefficients([[2, 2]], [-1], [[0, 0]], [1]), "x1 | x2").to_frame()
           head  zero_flips  mean_flips  zero_shapley  mean_shapley
        0     0           3           1          0.75          0.25
        """
        columns = {f"{mode}_flips": self.flipped(mode).sum(0) for mode in ABLATIONS}
        if self.lnf.heads <= limits.SUBSET_HEADS:
            columns |= {f"{mode}_shapley": self.shapley(mode) for mode in ABLATIONS}
        return pd.DataFrame(columns).rename_axis("head").reset_index()


def with_new_values(lnf: LNF, function: BooleanFunction) -> LNF | None:
    """The same attention, with values that compute the function, if there are any.

    With attention fixed, the score is linear in each position's value and in what a 1 adds to it.
    """
    bits = lnf.bits
    # Which of those unknowns add up to each token's value: its position's, and for a 1 the last.
    basis = np.zeros((2 * bits + 1, bits + 2))
    basis[np.arange(2 * bits + 1), token_positions(bits)] = 1
    basis[bits : 2 * bits, -1] = 1

    patterns = attention(lnf.log_s, presence(torch.from_numpy(function.inputs))).numpy()
    features = rearrange(patterns @ basis, "head input unknown -> input (head unknown)")
    unknowns = separate(features, function.signs)
    if unknowns is None:
        return None
    refitted = LNF(lnf.log_s, torch.from_numpy(unknowns.reshape(lnf.heads, -1) @ basis.T), 0 * lnf.c)
    return refitted if refitted.margin(function) > 0.5 else None


def redundancy(model: "HookedTransformer | LNF", function: FunctionLike) -> Redundancy:
    """Which heads a model, or an `LNF`, can do without. It must compute `function`.

    >>> lnf = LNF.from_coefficients(A=[[2, 2], [0, 0]], b=[-1, 0], C=[[0, 0], [0, 0]], d=[1, 1])
    >>> redundancy(lnf, "x1 | x2").to_frame()["zero_flips"].tolist()
    [3, 0]
    """
    function = BooleanFunction.parse(function)
    lnf = model if isinstance(model, LNF) else LNF.from_model(model, function.bits)
    margin = lnf.margin(function)
    if not margin > 0:
        raise LensError(f"this model does not compute {function.name}: its least margin is {margin:.3g}")
    return Redundancy(lnf, function)


def prune(model: "HookedTransformer | LNF", function: FunctionLike, refit: str = "threshold") -> "HookedTransformer":
    """A `HookedTransformer` with the fewest of this model's heads that compute `function`, checked on every input.

    `refit` is "zero" (nothing else changes), "mean" (the removed heads' means move into c), "threshold" (c is
    refitted) or "numerators" (the kept heads' values are refitted, and their attention stays).

    >>> lnf = LNF.from_coefficients(A=[[2, 2], [0, 0]], b=[-1, 0], C=[[0, 0], [0, 0]], d=[1, 1])
    >>> prune(lnf, "x1 | x2").cfg.n_heads
    1
    """
    analysis = redundancy(model, function)
    smaller = analysis.pruned(refit).to_model()
    return checked_model(smaller, analysis.function)
