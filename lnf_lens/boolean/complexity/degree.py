"""Lower bounds: integer witnesses that no polynomial of low degree has a function's signs."""

import math
import time
from functools import lru_cache

import numpy as np
from jaxtyping import Float
from scipy import sparse

from lnf_lens.boolean.complexity.null_line import null_line
from lnf_lens.boolean.linear_program import solve

# The weight of each input, by its index. See `verify` for what it must satisfy.
Witness = dict[int, int]
# Monomials × inputs in the largest linear program that is worth starting.
_LARGEST = 2**25


@lru_cache(maxsize=4)
def _monomials_and_ones(bits: int, degree: int) -> sparse.csc_array:
    """[row, input]: every monomial of at most this degree on every input, and then a row of ones."""
    inputs = np.arange(2**bits, dtype=np.uint16)
    masks = np.append(inputs[np.bitwise_count(inputs) <= degree], np.uint16(0))[:, None]
    return sparse.csc_array(inputs & masks == masks).astype(float)


def find_witness(signs: Float[np.ndarray, " input"], degree: int, seconds: float = math.inf) -> Witness | None:
    """Proof that the threshold degree exceeds `degree`, or None where it doesn't or the time runs out."""
    # Weights with the function's signs and a mean size of 1, orthogonal to every monomial.
    matrix = _monomials_and_ones(len(signs).bit_length() - 1, degree).copy()
    last_of_each_column = matrix.indptr[1:] - 1
    matrix.data[last_of_each_column] = signs
    bounds = np.where(signs > 0, 0, -np.inf), np.where(signs > 0, np.inf, 0)
    totals = np.append(np.zeros(matrix.shape[0] - 1), len(signs))
    vertex = solve(np.zeros(len(signs)), matrix, bounds, (totals, totals), seconds)
    if vertex is None:
        return None
    # A vertex's support leaves one line of solutions, which exact arithmetic then finds.
    support = np.flatnonzero(np.abs(vertex) > 1e-9)
    weights = null_line(matrix[:, support].toarray()[:-1].astype(int), signs[support])
    return None if weights is None else dict(zip(support.tolist(), weights, strict=True))


def find_witness_by_restriction(signs: Float[np.ndarray, " input"], degree: int, deadline: float) -> Witness | None:
    """The same, trying subcubes of growing size first: a witness for one of them is a witness for the function."""
    bits = len(signs).bit_length() - 1
    random = np.random.default_rng(degree)
    grid = np.arange(len(signs)).reshape((2,) * bits)
    for free in [*range(2 * degree + 1, bits - 1), bits]:
        monomial_count = sum(math.comb(free, size) for size in range(degree + 1))
        if time.monotonic() > deadline or monomial_count * 2**free > _LARGEST:
            return None
        # A random subcube: shuffle the bits, and fix all but the last `free` of them.
        shuffled = grid.transpose(random.permutation(bits).tolist())
        fixed_values = random.integers(2, size=bits - free)
        inputs = shuffled[tuple(fixed_values)].ravel()
        if witness := find_witness(signs[inputs], degree, deadline - time.monotonic()):
            return {int(inputs[index]): weight for index, weight in witness.items()}
    return None
