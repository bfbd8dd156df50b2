"""How far the rounding of a head's coefficients could move its output.

Where attention is sharp, C·x + d is the small difference of large numbers, and their last digits decide the score.
"""

import numpy as np
from jaxtyping import Float

Affine = Float[np.ndarray, "head bit_then_constant"]


def uncertainty(coefficients: np.ndarray) -> np.ndarray | np.floating:
    """How far each number may be from the one that it stands for, given the type that it came in."""
    size, double = np.abs(coefficients.astype(float)), np.finfo(float)
    # An LNF's coefficients come from their logarithms, so the very large and the very small have lost more digits.
    relative = 2 * double.eps * (2 + np.abs(np.log(np.where(size > 0, size, 1))))
    stored = np.finfo(coefficients.dtype if coefficients.dtype.kind == "f" else float)
    return size * (relative + float(stored.eps) / 2) + float(stored.smallest_subnormal)


def score_uncertainty(A: np.ndarray, b: np.ndarray, C: np.ndarray, d: np.ndarray, c: np.ndarray) -> float:
    """A bound on how far rounding moves any score on the cube, for admissible heads.

    If N and D are off by at most δN and δD, then N/D is off by at most (δN/D + |N/D| δD/D) / (1 − δD/D).
    """
    numerator, denominator = np.column_stack([A, b]).astype(float), np.column_stack([C, d]).astype(float)
    with np.errstate(all="ignore"):
        output = _largest_ratio(numerator, denominator)
        above = _largest_ratio(np.column_stack([uncertainty(A), uncertainty(b)]), denominator)
        below = _largest_ratio(np.column_stack([uncertainty(C), uncertainty(d)]), denominator)
        by_head = np.where(below < 1, (above + output * below) / (1 - below), np.inf)
        return float(np.nan_to_num(by_head.sum() + uncertainty(c).sum(), nan=np.inf, posinf=np.inf))


def _largest_ratio(above: Affine, below: Affine) -> Float[np.ndarray, " head"]:
    """The largest |above(x) / below(x)| on the cube.

    The slopes below share a sign, so at an extreme the 1s of x are the first or the last bits in order of slope ratio.
    """
    rising = np.argsort(above[:, :-1] / below[:, :-1], axis=1)
    ratios = [_running_sums(above, order) / _running_sums(below, order) for order in (rising, rising[:, ::-1])]
    return np.abs(np.hstack(ratios)).max(1)


def _running_sums(affine: Affine, order: np.ndarray) -> np.ndarray:
    """The values at x = 0, and then as the bits turn on in `order`."""
    slopes = np.take_along_axis(affine[:, :-1], order, axis=1)
    return np.hstack([affine[:, -1:], slopes]).cumsum(1)
