"""From a linear program's solution in floats to an exact one in integers."""

import math

import flint
import numpy as np
from jaxtyping import Float, Int


def null_line(matrix: Int[np.ndarray, "row unknown"], near: Float[np.ndarray, " unknown"]) -> list[int] | None:
    """The solution of matrix · x = 0 in lowest terms, if there is just one line of them and it has `near`'s signs."""
    basis, dimension = flint.fmpz_mat(matrix.tolist()).nullspace()
    if dimension != 1:
        return None
    line = [int(basis[row, 0]) for row in range(len(near))]
    signs = np.sign(near).astype(int).tolist()
    for unit in (math.gcd(*line), -math.gcd(*line)):
        if all(sign * value * unit > 0 for sign, value in zip(signs, line, strict=True)):
            return [value // unit for value in line]
    return None
