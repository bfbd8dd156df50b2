"""Certificates for many small functions at once."""

from collections import deque
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int
from threadpoolctl import threadpool_limits

from lnf_lens.boolean.complexity.certificate import Certificate
from lnf_lens.boolean.complexity.classes import Codes, input_maps, tables_of
from lnf_lens.boolean.complexity.degree import find_witness
from lnf_lens.boolean.complexity.fit import ENOUGH_MARGIN, Fits
from lnf_lens.boolean.complexity.rounding import round_fits
from lnf_lens.jobs.store import Arrays

_POPULATION = 256
_LEAST_POPULATION = 32
_RESTARTS = 600
# After so many linear programs in a row find no witness, searching for heads is the cheaper test.
_MISSES = 6


def certify_many(bits: int, codes: Codes) -> Arrays:
    """Verified proofs for each truth table, in arrays. The heads of all the functions follow one another."""
    with threadpool_limits(1):
        tables = tables_of(codes, bits)
        lower = _LowerBounds(tables, bits)
        constant = np.flatnonzero(tables.all(1) | ~tables.any(1)).tolist()
        solutions: dict[int, np.ndarray] = {row: np.empty((0, 2 * bits + 2), np.int64) for row in constant}
        lower.raise_eagerly(np.flatnonzero(tables.any(1) & ~tables.all(1)), 0)
        random, heads = np.random.default_rng(int(codes[0])), 0
        while unsolved := [row for row in range(len(codes)) if row not in solutions]:
            heads += 1
            lower.raise_eagerly(np.array(unsolved), heads)
            solutions |= _search([row for row in unsolved if lower.bounds[row] <= heads], heads, lower, random)
    ordered = [solutions[row] for row in range(len(codes))]
    arrays = {"code": codes, "lower": lower.bounds, "witness": lower.witnesses}
    arrays |= {"upper": np.array(list(map(len, ordered))), "heads": np.concatenate(ordered)}
    for certificate in certificates(bits, arrays):
        certificate.verify()
    return arrays


def certificates(bits: int, arrays: Arrays) -> Iterator[Certificate]:
    ends = arrays["upper"].cumsum()
    for code, lower, witness, upper, end in zip(
        *(arrays[k] for k in ("code", "lower", "witness", "upper")), ends, strict=True
    ):
        table = format(code, f"0{2**bits}b")
        weights = {index: weight for index, weight in enumerate(witness.tolist()) if weight}
        yield Certificate.of(
            table, int(lower), weights, 0 if upper else int(table[0]), arrays["heads"][end - upper : end].tolist()
        )


class _LowerBounds:
    """A witness stays one when inputs are permuted or negated, and it serves every function that has its signs."""

    def __init__(self, tables: Bool[np.ndarray, "function input"], bits: int) -> None:
        self.signs, self._maps = 2.0 * tables - 1, input_maps(bits, every_negation=True)
        self._codes = (tables @ 2 ** np.arange(2**bits)).astype(np.uint32)
        self.bounds, self.witnesses = np.zeros(len(tables), np.int64), np.zeros(tables.shape, np.int32)
        self._exact = np.zeros(len(tables), bool)

    def raise_eagerly(self, rows: Int[np.ndarray, " row"], degree: int) -> None:
        misses = 0
        for row in rows[np.random.default_rng(0).permutation(len(rows))]:
            if self.bounds[row] == degree:
                misses = 0 if self.try_raising(row, rows) else misses + 1
            if misses == _MISSES:
                return

    def try_raising(self, row: int, others: Int[np.ndarray, " row"]) -> bool:
        degree = self.bounds[row]
        witness = None if self._exact[row] else find_witness(self.signs[row], int(degree))
        if witness is None:
            self._exact[row] = True
            return False
        images, weights = self._maps[:, list(witness)], np.array(list(witness.values()))
        support, ones = ((2**images * chosen).sum(1).astype(np.uint32) for chosen in (1, weights > 0))
        distinct = np.unique(support.astype(np.uint64) << 32 | np.minimum(ones, support ^ ones), return_index=True)[1]
        rows = np.append(others[(self.bounds[others] == degree) & ~self._exact[others]], row)
        seen = (self._codes[rows, None] ^ ones[distinct]) & support[distinct]
        fits = (seen == 0) | (seen == support[distinct])
        rows, inputs = rows[fits.any(1)], images[distinct[fits.argmax(1)[fits.any(1)]]]
        self.bounds[rows], self.witnesses[rows] = degree + 1, 0
        self.witnesses[rows[:, None], inputs] = np.abs(weights) * self.signs[rows[:, None], inputs]
        return True


def _search(rows: list[int], heads: int, lower: _LowerBounds, random: np.random.Generator) -> dict[int, np.ndarray]:
    """Heads for those of `rows` that can be solved with so many. The last and hardest get several fits at once."""
    solved: dict[int, np.ndarray] = {}
    wanted, failures = np.zeros(len(lower.bounds), bool), np.zeros(len(lower.bounds), int)
    wanted[rows] = True
    queue, owners = deque(rows), np.empty(0, int)
    fits = Fits.random(lower.signs[owners], heads, random)
    while wanted.any():
        fresh = [queue.popleft() for _ in range(min(len(queue), _POPULATION - len(owners)))]
        fresh += random.choice(np.flatnonzero(wanted), max(0, _LEAST_POPULATION - len(owners) - len(fresh))).tolist()
        fits += Fits.random(lower.signs[fresh], heads, random)
        owners = np.append(owners, fresh).astype(int)
        for _ in range(5):
            margins = fits.step()
        done = np.flatnonzero(margins.min(1) >= ENOUGH_MARGIN)
        rounded_heads, rounded = round_fits(fits[done])
        solved |= dict(zip(owners[done[rounded]].tolist(), rounded_heads[rounded], strict=True))
        wanted[owners[done[rounded]]] = False
        ended = fits.stalled(margins, 10, 0.05)
        ended[done] = True
        for row in owners[ended & wanted[owners]]:
            failures[row] += 1
            if lower.bounds[row] == heads:
                lower.try_raising(row, np.flatnonzero(wanted))
            queue.append(row)
        wanted &= (lower.bounds <= heads) & (failures < _RESTARTS)
        queue = deque(row for row in queue if wanted[row])
        going = ~ended & wanted[owners]
        fits, owners = fits[going], owners[going]
    return solved
