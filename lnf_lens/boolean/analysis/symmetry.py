"""The symmetries of a function that carry one model of it to another."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from jaxtyping import Int

from lnf_lens.boolean.functions.cube import cube
from lnf_lens.boolean.functions.function import BooleanFunction
from lnf_lens.boolean.normal_form.lnf import LNF


@dataclass(frozen=True)
class Symmetry:
    """New bit k is old bit `order[k]`, all negated if `negates`; the score is multiplied by `sign`."""

    order: tuple[int, ...]
    negates: bool
    sign: int

    def old_inputs(self) -> Int[np.ndarray, " input"]:
        """For each new input, the index of the old one."""
        bits = len(self.order)
        return (cube(bits) ^ self.negates) @ 2 ** (bits - 1 - np.array(self.order))

    def apply(self, lnf: LNF) -> LNF:
        zeros = list(self.order)
        ones = [lnf.bits + bit for bit in self.order]
        if self.negates:
            zeros, ones = ones, zeros
        tokens = [*zeros, *ones, 2 * lnf.bits]
        return LNF(lnf.log_s[:, tokens], self.sign * lnf.v[:, tokens], self.sign * lnf.c)


def symmetries(function: BooleanFunction) -> Iterator[Symmetry]:
    """Every way to permute the inputs, negate them all, or negate the output, that leaves the function as it is."""
    target = function.signs.reshape([2] * function.bits)
    for negates, sign in product((False, True), (1, -1)):
        # Reversing every axis of the table negates every input.
        table = np.flip(target) if negates else target
        for order in _orders(sign * table, target, ()):
            yield Symmetry(order, negates, sign)


def _orders(table: np.ndarray, target: np.ndarray, chosen: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Backtracking: summed over the bits not yet placed, the two tables must already agree."""
    rest = [axis for axis in range(table.ndim) if axis not in chosen]
    chosen_first = table.transpose([*chosen, *rest])
    sums = chosen_first.reshape(2 ** len(chosen), -1).sum(1)
    target_sums = target.reshape(2 ** len(chosen), -1).sum(1)
    if not np.array_equal(sums, target_sums):
        return
    if not rest:
        yield chosen
    for axis in rest:
        yield from _orders(table, target, (*chosen, axis))
