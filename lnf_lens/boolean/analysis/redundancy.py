"""Exact answers about which heads a Boolean model can do without."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float

from lnf_lens import limits
from lnf_lens.boolean.functions.cube import input_label
from lnf_lens.boolean.functions.function import BooleanFunction, FunctionLike
from lnf_lens.boolean.linear_program import separate
from lnf_lens.boolean.normal_form.lnf import LNF
from lnf_lens.boolean.normal_form.model import checked_model
from lnf_lens.boolean.normal_form.terms import attention, presence
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.report.display import Shown

# What becomes of the rest when heads go: nothing, the heads' means stay, c is refitted, or all the values are.
REFITS = ("zero", "mean", "threshold", "numerators")
_BLOCK = 2**21


@dataclass(frozen=True, eq=False, repr=False)
class Redundancy(Shown):
    """What each head's ablation flips, and its Shapley value for the share of the truth table that is right."""

    lnf: LNF
    function: BooleanFunction

    @cached_property
    def _contributions(self) -> Float[np.ndarray, "input head"]:
        return self.lnf.contributions().numpy()

    def _removable(self, mode: str) -> Float[np.ndarray, "input head"]:
        check_choice("mode", mode, REFITS[:2])
        return self._contributions - (self._contributions.mean(0) if mode == "mean" else 0)

    @cached_property
    def _score(self) -> Float[np.ndarray, " input"]:
        return self._contributions.sum(1) + float(self.lnf.c)

    def flipped(self, mode: str) -> Bool[np.ndarray, "input head"]:
        return (self._score[:, None] > self._removable(mode)) != self.function.table[:, None]

    def flips(self, mode: str = "mean") -> pd.DataFrame:
        """A row for each head and each input that its ablation gets wrong."""
        heads, inputs = self.flipped(mode).T.nonzero()
        return pd.DataFrame(
            {"head": heads, "input": [input_label(index, self.function.bits) for index in inputs.tolist()]}
        )

    @cached_property
    def _kept(self) -> Bool[np.ndarray, "subset head"]:
        check_range("the count of heads, to try every set of them,", self.lnf.heads, 0, limits.SUBSET_HEADS)
        return (np.arange(2**self.lnf.heads)[:, None] >> np.arange(self.lnf.heads) & 1).astype(bool)

    @cached_property
    def _outcomes(self) -> dict[str, Float[np.ndarray, " subset"]]:
        """For every set of kept heads: its accuracy under each ablation, and whether some threshold makes it right."""
        table, means, blocks = self.function.table, self._contributions.mean(0), []
        for kept in np.array_split(self._kept, math.ceil(len(self._kept) * len(table) / _BLOCK)):
            score = kept @ self._contributions.T + float(self.lnf.c)
            gap = score[:, table].min(1, initial=np.inf) - score[:, ~table].max(1, initial=-np.inf)
            accuracies = [((score + rest > 0) == table).mean(1) for rest in (0, (~kept @ means)[:, None])]
            blocks.append([*accuracies, gap > 1e-9 * np.abs(score).max(1)])
        return dict(zip(REFITS, np.concatenate(blocks, axis=1), strict=False))

    def shapley(self, mode: str = "mean") -> Float[np.ndarray, " head"]:
        """Each head's average gain in accuracy over all orders of adding the heads; the absent ones are ablated."""
        check_choice("mode", mode, REFITS[:2])
        kept, heads = self._kept, self.lnf.heads
        shares = np.array([1 / (heads * math.comb(heads - 1, size)) for size in range(heads)] + [0])
        sizes = kept.sum(1, keepdims=True)
        return self._outcomes[mode] @ np.where(kept, shares[sizes - 1], -shares[sizes])

    def smallest_sets(self, refit: str = "threshold") -> list[tuple[int, ...]]:
        """All the sets of fewest heads that still compute the function. See `REFITS`."""
        check_choice("refit", refit, REFITS)
        enough = self._kept[self._outcomes["threshold" if refit == "numerators" else refit] == 1]
        least = enough.sum(1).min(initial=self.lnf.heads)
        sets = [tuple(np.flatnonzero(kept).tolist()) for kept in enough if kept.sum() == least]
        for size in range(1, least + 1) if refit == "numerators" else ():
            if found := [s for s in combinations(range(self.lnf.heads), size) if s in sets or self._with_new_values(s)]:
                return found
        return sets

    def _with_new_values(self, heads: tuple[int, ...]) -> LNF | None:
        """With attention fixed, the score is linear in each position's value and in what a 1 adds to it."""
        bits = self.lnf.bits
        basis = np.zeros((2 * bits + 1, bits + 2))
        basis[np.arange(2 * bits + 1), [*range(bits), *range(bits + 1)]] = basis[bits:-1, -1] = 1
        weights = attention(self.lnf.log_s[list(heads)], presence(torch.from_numpy(self.function.inputs))).numpy()
        values = separate(np.hstack(list(weights @ basis)), self.function.signs)
        if values is None:
            return None
        v = torch.from_numpy(values.reshape(len(heads), -1) @ basis.T)
        refitted = replace(self.lnf.keep(heads), v=v, c=0 * self.lnf.c)
        return refitted if refitted.margin(self.function) > 0.5 else None

    def pruned(self, refit: str = "threshold") -> LNF:
        """Of the smallest sets, the one with the widest margin."""
        return max((self._refitted(s, refit) for s in self.smallest_sets(refit)), key=lambda n: n.margin(self.function))

    def _refitted(self, heads: tuple[int, ...], refit: str) -> LNF:
        kept, table = self.lnf.keep(heads), self.function.table
        if refit == "numerators" and heads and (refitted := self._with_new_values(heads)):
            return refitted
        if refit == "zero":
            return kept
        if refit == "mean" or table.all() or not table.any():
            return replace(kept, c=kept.c + np.delete(self._contributions, heads, axis=1).mean(0).sum())
        score = kept.score().numpy()
        return replace(kept, c=kept.c - (score[table].min() + score[~table].max()) / 2)

    def to_frame(self) -> pd.DataFrame:
        """A row a head. Shapley values are given where there are few enough heads to try every set."""
        columns = {f"{mode}_flips": self.flipped(mode).sum(0) for mode in REFITS[:2]}
        if self.lnf.heads <= limits.SUBSET_HEADS:
            columns |= {f"{mode}_shapley": self.shapley(mode) for mode in REFITS[:2]}
        return pd.DataFrame(columns).rename_axis("head").reset_index()


def redundancy(model: Any, function: FunctionLike) -> Redundancy:
    """For a model, or an LNF, that computes `function`."""
    function = BooleanFunction.parse(function)
    lnf = model if isinstance(model, LNF) else LNF.from_model(model, function.bits)
    if not (margin := lnf.margin(function)) > 0:
        raise LensError(f"this model does not compute {function.name}: its least margin is {margin:.3g}")
    return Redundancy(lnf, function)


def prune(model: Any, function: FunctionLike, refit: str = "threshold") -> Any:
    """A `HookedTransformer` with the fewest of this model's heads that compute `function`, checked on every input.

    `refit` is "zero" (nothing else changes), "mean" (the removed heads' means move into c), "threshold" (c is
    refitted) or "numerators" (the kept heads' values are refitted, and their attention stays).
    """
    analysis = redundancy(model, function)
    return checked_model(analysis.pruned(refit).to_model(), analysis.function)
