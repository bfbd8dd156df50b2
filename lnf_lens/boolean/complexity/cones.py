"""The search for a proof that two heads are too few. `verify` gives the argument, and what the proof must hold.

For each choice of the bits Y, it starts from the orthants of ℝ^Y. One linear program looks for a cone's t and weights,
and a cone that has none is halved. The choices are tried in turn, the likeliest first.
"""

import time
from collections import Counter
from collections.abc import Generator, Iterator
from itertools import combinations, product
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.linalg import block_diag

from lnf_lens.boolean.complexity.null_line import null_line
from lnf_lens.boolean.functions.cube import input_label
from lnf_lens.boolean.functions.function import BooleanFunction
from lnf_lens.boolean.linear_program import solve

# Yields after each linear program, so that the caller can do other work between them. Returns None on failure.
type Steps[Result] = Generator[None, None, Result | None]
Proof = dict[str, Any]
Generators = Int[np.ndarray, "generator y"]

# Cones that still fail when this narrow are closing in on a direction that no cone can cover.
_MOST_HALVINGS = 24
_MOST_CONES = 4000


class ConeSearch:
    """A search that can be put aside and taken up again. No one linear program gets more than `program_seconds`."""

    def __init__(self, function: BooleanFunction, program_seconds: float) -> None:
        self.proof: Proof | None = None
        self.finished = False
        self._steps = self._try_each_split(function, program_seconds)

    def run(self, until: float) -> None:
        """Go on until there is a `proof`, every split has failed, or the clock passes `until`."""
        for _ in self._steps:
            if time.monotonic() >= until:
                return
        self.finished = True

    def _try_each_split(self, function: BooleanFunction, program_seconds: float) -> Iterator[None]:
        identities = _Identities(function)
        for y_bits in _likeliest_first(function, identities.rank):
            self.proof = yield from _Split(identities, y_bits, program_seconds).cover()
            if self.proof:
                return


def _likeliest_first(function: BooleanFunction, rank: int) -> list[tuple[int, ...]]:
    """Every Y that could serve. The function's own Walsh coefficients stand in for K, which must have full rank."""
    spins = 2.0 * function.inputs - 1
    walsh = (spins.T * function.signs) @ spins / len(spins)
    seen: Counter[tuple[float, ...]] = Counter()
    order = {}
    for size in (rank, rank + 1):
        if 2 * size > function.bits:
            continue
        for y_bits in combinations(range(function.bits), size):
            across = np.delete(walsh[:, y_bits], y_bits, axis=0)
            singular_values = tuple(np.linalg.svd(across, compute_uv=False).round(9))
            # Splits with the same values are mostly mirror images, so each kind is tried once before any repeats.
            seen[singular_values] += 1
            order[y_bits] = (seen[singular_values], -singular_values[-1])
    return sorted(order, key=order.__getitem__)


class _Identities:
    """For each set of at most two bits, a row: the function's sign times those spins, on each input."""

    def __init__(self, function: BooleanFunction) -> None:
        self.bits = function.bits
        is_even = np.array_equal(function.table, function.table[::-1])
        self.rank = 3 if is_even else 4
        sizes = (0, 2) if is_even else (0, 1, 2)
        sets = [bits for size in sizes for bits in combinations(range(self.bits), size)]
        self.row_of = {bits: row for row, bits in enumerate(sets)}
        # Opposite inputs of an even function have the same column, so half of them are enough.
        count = len(function.table) // (2 if is_even else 1)
        spins = 2 * function.inputs[:count].astype(int) - 1
        products = np.stack([spins[:, list(bits)].prod(1) for bits in sets])
        self.matrix = products * function.signs[:count].astype(int)
        self.sparse = sparse.csc_array(self.matrix.astype(float))


class _Split:
    """The search for one choice of Y."""

    def __init__(self, identities: _Identities, y_bits: tuple[int, ...], program_seconds: float) -> None:
        self.identities = identities
        self.y_bits = y_bits
        self.x_bits = [bit for bit in range(identities.bits) if bit not in y_bits]
        self.needs_positive_t = len(y_bits) == identities.rank
        self.program_seconds = program_seconds
        self.cones_tried = 0

    def cover(self) -> Steps[Proof]:
        all_signs = product((1, -1), repeat=len(self.y_bits))
        orthants = [np.array(signs) for signs in all_signs if self.needs_positive_t or signs[0] == 1]
        # Most splits already fail along an axis or a diagonal, where the programs are small.
        for direction in [*np.eye(len(self.y_bits), dtype=int), *orthants]:
            if not (yield from self._can_cover(direction)):
                return None
        trees = {}
        for signs in orthants:
            tree = yield from self._tree(np.diag(signs), _MOST_HALVINGS)
            if tree is None:
                return None
            trees["".join("+" if sign > 0 else "-" for sign in signs)] = tree
        split = {"X": [bit + 1 for bit in self.x_bits], "Y": [bit + 1 for bit in self.y_bits]}
        return {"rank": self.identities.rank, **split, "orthants": trees}

    def _can_cover(self, direction: Int[np.ndarray, " y"]) -> Steps[bool]:
        vertex = self._vertex(direction[None])
        yield
        return vertex is not None

    def _tree(self, generators: Generators, halvings_left: int) -> Steps[Proof]:
        self.cones_tried += 1
        leaf = self._leaf(generators)
        yield
        if leaf:
            return leaf
        if not halvings_left or self.cones_tried > _MOST_CONES:
            return None
        edge = _widest_edge(generators)
        # Sums reach every rational direction, as a cone's border often must. True midpoints would not.
        middle = generators[edge].sum(0)
        if not (yield from self._can_cover(middle)):
            return None
        halves = []
        for end in edge:
            half = generators.copy()
            half[end] = middle
            tree = yield from self._tree(half, halvings_left - 1)
            if tree is None:
                return None
            halves.append(tree)
        return {"edge": edge, "halves": halves}

    def _t_columns(self, generators: Generators) -> Int[np.ndarray, "generator_and_set x"]:
        """The identities' right-hand sides t_i g_k, moved to the left."""
        columns = np.zeros((len(generators), len(self.identities.row_of), len(self.x_bits)), int)
        for (i, x_bit), (k, y_bit) in product(enumerate(self.x_bits), enumerate(self.y_bits)):
            row = self.identities.row_of[min(x_bit, y_bit), max(x_bit, y_bit)]
            columns[:, row, i] = -generators[:, k]
        return columns.reshape(-1, len(self.x_bits))

    def _vertex(self, generators: Generators) -> Float[np.ndarray, " unknown"] | None:
        """A solution in floats: t, and then each generator's weights, which have a mean of 1."""
        t_columns = self._t_columns(generators)
        weight_columns = sparse.block_diag([self.identities.sparse] * len(generators))
        is_weight = np.repeat([0.0, 1.0], [len(self.x_bits), weight_columns.shape[1]])
        identities = sparse.hstack([sparse.csc_array(t_columns), weight_columns])
        matrix = sparse.vstack([identities, sparse.csc_array(is_weight[None])], format="csc")
        totals = np.r_[np.zeros(len(t_columns)), is_weight.sum()]
        least = np.where(is_weight, 0, 0 if self.needs_positive_t else -np.inf)
        bounds = least, np.full(len(least), np.inf)
        return solve(np.zeros(len(least)), matrix, bounds, (totals, totals), self.program_seconds)

    def _leaf(self, generators: Generators) -> Proof | None:
        """The cone's t and weights in integers. A vertex's support leaves one line of solutions."""
        vertex = self._vertex(generators)
        if vertex is None:
            return None
        used = np.abs(vertex) > 1e-9
        used_t = np.flatnonzero(used[: len(self.x_bits)])
        used_inputs = [np.flatnonzero(row) for row in used[len(self.x_bits) :].reshape(len(generators), -1)]
        weight_columns = block_diag(*(self.identities.matrix[:, inputs] for inputs in used_inputs))
        line = null_line(np.hstack([self._t_columns(generators)[:, used_t], weight_columns]), vertex[used])
        if line is None or not all(map(len, used_inputs)):
            return None

        values = iter(line)
        t = [next(values) if place in used_t else 0 for place in range(len(self.x_bits))]
        bits = self.identities.bits
        weights = [{input_label(index, bits): next(values) for index in inputs.tolist()} for inputs in used_inputs]
        return {"t": t, "weights": weights}


def _widest_edge(generators: Generators) -> list[int]:
    directions = generators / np.linalg.norm(generators, axis=1, keepdims=True)
    cosines = directions @ directions.T
    return list(min(combinations(range(len(generators)), 2), key=cosines.__getitem__))
