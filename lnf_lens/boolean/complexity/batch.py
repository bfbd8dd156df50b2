"""Certificates for many small functions at once.

The count of heads rises from 1. At each count, a function either gets a witness that it needs more, or joins a
population of fits that look for so many heads. A `row` is a function's place among the truth tables.

Most fits start from the heads of a solved function that differs on few inputs, and then need only a few steps. So
functions are quickest in their sorted order, where neighbours share most of their truth table.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int, UInt32
from threadpoolctl import threadpool_limits

from lnf_lens.boolean.complexity.bounds import head_complexity
from lnf_lens.boolean.complexity.certificate import Certificate
from lnf_lens.boolean.complexity.classes import Codes, input_maps, tables_of
from lnf_lens.boolean.complexity.degree import Witness, find_witness
from lnf_lens.boolean.complexity.fit import Fits
from lnf_lens.boolean.complexity.rounding import round_fits
from lnf_lens.jobs.store import Arrays

_POPULATION = 256
_LEAST_POPULATION = 8
_RESTARTS = 300
# Of a function's starts, one in so many is random.
_RANDOM_EVERY = 4
# A function that the population leaves open gets the whole search, with each of these budgets in seconds.
_BUDGETS = (10, 20, 40, 80)
PROOF_ARRAYS = ("code", "lower", "witness", "upper", "heads")
# After so many linear programs in a row find no witness, searching for heads is the cheaper test.
_MISSES = 6
_STEPS_PER_ROUND = 2
# A fit has stalled once so many steps cut its loss by less than this share.
_STALL_STEPS = 6
_STALL_GAIN = 0.05


def certify_many(bits: int, codes: Codes) -> Arrays:
    """Verified proofs for each truth table, in arrays. The heads of all the functions follow one another.

    `steps` counts the fitting steps that each function took.
    """
    with threadpool_limits(1):
        tables = tables_of(codes, bits)
        is_constant = tables.all(1) | ~tables.any(1)
        no_heads = np.empty((0, 2 * bits + 2), np.int64)
        solutions: dict[int, np.ndarray] = dict.fromkeys(np.flatnonzero(is_constant).tolist(), no_heads)
        lower = _LowerBounds(tables, bits)
        lower.raise_while_easy(np.flatnonzero(~is_constant), degree=0)

        random = np.random.default_rng(int(codes[0]))
        steps = np.zeros(len(codes), np.int32)
        heads = 0
        while unsolved := [row for row in range(len(codes)) if row not in solutions]:
            heads += 1
            lower.raise_while_easy(np.array(unsolved), degree=heads)
            candidates = [row for row in unsolved if lower.bounds[row] <= heads]
            population = _Population(candidates, heads, lower, random)
            solutions |= population.solve()
            steps += population.steps

    for row, solution in solutions.items():
        if len(solution) > lower.bounds[row]:
            solutions[row] = _searched_longer(tables[row], solution)

    in_order = [solutions[row] for row in range(len(codes))]
    arrays = {
        "code": codes,
        "lower": _narrowest(lower.bounds),
        "witness": _narrowest(lower.witnesses),
        "upper": _narrowest(np.array([len(solution) for solution in in_order])),
        "heads": _narrowest(np.concatenate(in_order)),
        "steps": steps,
    }
    for certificate in certificates(bits, arrays):
        certificate.verify()
    return arrays


def _searched_longer(
    table: Bool[np.ndarray, " input"], heads: Int[np.ndarray, "_head entry"]
) -> Int[np.ndarray, "_fewer entry"]:
    """Fewer heads than these, if the search for one function finds them."""
    for seed, budget in enumerate(_BUDGETS):
        found = head_complexity(table, budget, seed).certificate
        if found.upper < len(heads):
            heads = np.array([[*head["A"], head["b"], *head["C"], head["d"]] for head in found.heads])
            # The arrays have no place for c, which the first numerator can carry.
            numerator, denominator = np.split(heads[0], 2)
            numerator += found.c * denominator
        if found.upper == found.lower:
            break
    return heads


def _narrowest(integers: np.ndarray) -> np.ndarray:
    """In the smallest signed type that holds them, since nine million classes must fit on a disk."""
    largest = int(np.abs(integers).max(initial=0))
    return integers.astype(np.min_scalar_type(-largest - 1))


def take(arrays: Arrays, rows: Int[np.ndarray, " row"]) -> Arrays:
    """The arrays of `certify_many` for some of its functions."""
    ends = arrays["upper"].cumsum()
    heads = [arrays["heads"][ends[row] - arrays["upper"][row] : ends[row]] for row in rows]
    return {name: np.concatenate(heads) if name == "heads" else values[rows] for name, values in arrays.items()}


def certificates(bits: int, arrays: Arrays) -> Iterator[Certificate]:
    """The arrays of `certify_many` as a certificate for each function."""
    ends = arrays["upper"].cumsum()
    columns = (arrays["code"], arrays["lower"], arrays["witness"], arrays["upper"], ends)
    for code, lower, witness, upper, end in zip(*columns, strict=True):
        table = format(code, f"0{2**bits}b")
        weights = {index: weight for index, weight in enumerate(witness.tolist()) if weight}
        heads = arrays["heads"][end - upper : end].tolist()
        # Fitted heads carry the constant in their numerators. With no head, c is the output itself.
        c = 0 if upper else int(table[0])
        yield Certificate.of(table, int(lower), weights, c, heads)


class _LowerBounds:
    """Each function's best lower bound so far, and its witness.

    A witness costs a linear program, so each one found is shared. It stays a witness when the inputs are permuted or
    negated, and it serves every function that has its signs, or the opposite signs, on the inputs that it weighs.
    """

    def __init__(self, tables: Bool[np.ndarray, "function input"], bits: int) -> None:
        self.signs = 2.0 * tables - 1
        self.bounds = np.zeros(len(tables), np.int64)
        self.witnesses = np.zeros(tables.shape, np.int32)
        self._symmetries = input_maps(bits, every_negation=True)
        # Sets of inputs are bit masks, in which bit i stands for input i.
        self.true_inputs = (tables @ 2 ** np.arange(2**bits)).astype(np.uint32)
        # Where the bound is known to be the threshold degree, which no witness can pass.
        self._is_final = np.zeros(len(tables), bool)

    def raise_while_easy(self, rows: Int[np.ndarray, " row"], degree: int) -> None:
        """Raise those of `rows` whose bound is `degree`, in random order, until several in a row have no witness."""
        misses = 0
        shuffled = rows[np.random.default_rng(0).permutation(len(rows))]
        for row in shuffled.tolist():
            if self.bounds[row] != degree:
                continue
            raised = self.try_raising(row, rows)
            misses = 0 if raised else misses + 1
            if misses == _MISSES:
                return

    def try_raising(self, row: int, others: Int[np.ndarray, " row"]) -> bool:
        """Whether a witness raises this function's bound by one. It also raises those of `others` that it fits."""
        if self._is_final[row]:
            return False
        degree = int(self.bounds[row])
        witness = find_witness(self.signs[row], degree)
        if witness is None:
            self._is_final[row] = True
            return False
        could_gain = (self.bounds[others] == degree) & ~self._is_final[others]
        self._share(witness, degree + 1, np.append(others[could_gain], row))
        return True

    def _share(self, witness: Witness, bound: int, rows: Int[np.ndarray, " row"]) -> None:
        """Give each of `rows` the first image of the witness that fits it, if one does."""
        weights = np.array(list(witness.values()))
        images, support, positive = self._distinct_images(witness)
        # Neighbours agree on many inputs, and those alone rule out most images.
        first = self.true_inputs[rows[0]]
        agreed = support & ~np.bitwise_or.reduce(self.true_inputs[rows] ^ first)
        clashing = (first ^ positive) & agreed
        possible = (clashing == 0) | (clashing == agreed)
        images, support, positive = images[possible], support[possible], positive[possible]

        # For each function and image: the weighed inputs on which their signs differ.
        differing = (self.true_inputs[rows, None] ^ positive) & support
        fits = (differing == 0) | (differing == support)
        is_served = fits.any(1)
        served = rows[is_served]
        first_fit = fits.argmax(1)[is_served]
        weighed = served[:, None], images[first_fit]

        self.bounds[served] = bound
        self.witnesses[served] = 0
        self.witnesses[weighed] = np.abs(weights) * self.signs[weighed]

    def _distinct_images(
        self, witness: Witness
    ) -> tuple[Int[np.ndarray, "image weight"], UInt32[np.ndarray, " image"], UInt32[np.ndarray, " image"]]:
        """Where the symmetries move the witness's inputs; and as masks, all those inputs and the positive ones."""
        images = self._symmetries[:, list(witness)]
        is_positive = np.array(list(witness.values())) > 0
        masks = 2**images
        support = masks.sum(1).astype(np.uint32)
        positive = masks[:, is_positive].sum(1).astype(np.uint32)
        negative = support ^ positive
        # Two images serve the same functions if they have the same inputs, and the same or the opposite signs.
        keys = (support.astype(np.uint64) << 32) | np.minimum(positive, negative)
        _, distinct = np.unique(keys, return_index=True)
        return images[distinct], support[distinct], positive[distinct]


class _Population:
    """Fits with one count of heads, which run side by side. Each has an owner: the function that it tries to solve.

    A function whose fit fails waits for another, until it is solved, proved to need more heads, or out of restarts.
    """

    def __init__(self, rows: list[int], heads: int, lower: _LowerBounds, random: np.random.Generator) -> None:
        self.heads = heads
        self.lower = lower
        self.random = random
        # In random order, the first to be solved are spread out, and every later one has a neighbour among them.
        self.waiting = deque(random.permutation(np.array(rows, int)).tolist())
        self.is_wanted = np.zeros(len(lower.bounds), bool)
        self.is_wanted[rows] = True
        self.failures = np.zeros(len(lower.bounds), int)
        self.owners = np.empty(0, int)
        self.fits = Fits.random(lower.signs[self.owners], heads, random)
        self.steps = np.zeros(len(lower.bounds), np.int32)
        self.solved_rows = np.empty(0, int)
        self.solved_fits = self.fits[:0]

    def solve(self) -> dict[int, np.ndarray]:
        """Integer heads for each row that could be solved."""
        while self.is_wanted.any():
            self._start_fits()
            for _ in range(_STEPS_PER_ROUND):
                margins = self.fits.step()
            np.add.at(self.steps, self.owners, _STEPS_PER_ROUND)
            converged = self.fits.settle()
            self._keep_solutions(np.flatnonzero(converged))
            ended = converged | self.fits.stalled(margins, _STALL_STEPS, _STALL_GAIN)
            self._retry_or_give_up(self.owners[ended & self.is_wanted[self.owners]])

            still_running = ~ended & self.is_wanted[self.owners]
            self.fits = self.fits[still_running]
            self.owners = self.owners[still_running]

        integer_heads, survived_rounding = round_fits(self.solved_fits)
        return dict(zip(self.solved_rows[survived_rounding].tolist(), integer_heads[survived_rounding], strict=True))

    def _start_fits(self) -> None:
        # Few start before there are solutions to start from.
        room = min(_POPULATION, _LEAST_POPULATION + len(self.solved_rows)) - len(self.owners)
        starting: list[int] = []
        while self.waiting and len(starting) < room:
            row = self.waiting.popleft()
            if self.is_wanted[row]:
                starting.append(row)
        # The last functions are the hardest, and get several fits at once.
        shortfall = max(0, _LEAST_POPULATION - len(self.owners) - len(starting))
        starting += self.random.choice(np.flatnonzero(self.is_wanted), shortfall).tolist()
        rows = np.array(starting, int)
        is_random = (self.failures[rows] % _RANDOM_EVERY == _RANDOM_EVERY - 1) | (len(self.solved_rows) == 0)
        self.fits += Fits.random(self.lower.signs[rows[is_random]], self.heads, self.random)
        if not is_random.all():
            self.fits += self._from_neighbours(rows[~is_random])
        self.owners = np.concatenate([self.owners, rows[is_random], rows[~is_random]])

    def _from_neighbours(self, rows: Int[np.ndarray, " row"]) -> Fits:
        """Fits that start from the solution of a nearby function. The noise makes each retry take another."""
        true_inputs = self.lower.true_inputs
        distances = np.bitwise_count(true_inputs[rows, None] ^ true_inputs[self.solved_rows])
        is_retry = self.failures[rows] > 0
        distances[is_retry] += self.random.integers(3, size=distances[is_retry].shape, dtype=np.uint8)
        return self.solved_fits[distances.argmin(1)].restarted_on(self.lower.signs[rows])

    def _keep_solutions(self, converged: Int[np.ndarray, " fit"]) -> None:
        if not len(converged):
            return
        solved = self.owners[converged]
        self.is_wanted[solved] = False
        self.solved_rows = np.append(self.solved_rows, solved)
        self.solved_fits += self.fits[converged]

    def _retry_or_give_up(self, failed: Int[np.ndarray, " row"]) -> None:
        for row in failed.tolist():
            self.failures[row] += 1
            # Failures hint that the function needs more heads, so a linear program is worth its cost.
            if self.failures[row] > 1 and self.lower.bounds[row] == self.heads:
                self.lower.try_raising(row, np.flatnonzero(self.is_wanted))
            self.waiting.append(row)
        self.is_wanted &= self.lower.bounds <= self.heads
        self.is_wanted &= self.failures < _RESTARTS
