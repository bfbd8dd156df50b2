"""Linear programs on HiGHS, called directly because SciPy's wrapper costs more than our small programs do."""

import math

import highspy
import numpy as np
from jaxtyping import Float
from scipy import sparse


def solve(
    costs: np.ndarray,
    matrix: sparse.csc_array,
    columns: tuple[np.ndarray, np.ndarray],
    rows: tuple[np.ndarray, np.ndarray],
    seconds: float = math.inf,
) -> np.ndarray | None:
    """A vertex that minimises `costs` within the bounds on the columns and rows; None if none is found in time."""
    highs = highspy.Highs()
    highs.silent()
    large = matrix.nnz > 20_000
    highs.setOptionValue("time_limit", max(seconds, 1e-3))
    highs.setOptionValue("presolve", "off")
    highs.setOptionValue("solver", "ipm" if large else "simplex")
    shape = (matrix.shape[1], matrix.shape[0], matrix.nnz)
    layout = (matrix.indptr, matrix.indices, matrix.data, np.zeros(len(costs), np.int32))
    highs.passModel(
        *shape, highspy.MatrixFormat.kColwise, highspy.ObjSense.kMinimize, 0.0, costs, *columns, *rows, *layout
    )
    if large:
        # In a thread of its own, so that Ctrl-C is heard.
        highs.HandleUserInterrupt = True
        thread = highs.startSolve()
        try:
            thread.join()
        finally:
            highs.cancelSolve()
            thread.join()
    else:
        highs.run()
    if highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return None
    return np.array(highs.getSolution().col_value)


def separate(
    features: Float[np.ndarray, "input feature"], signs: Float[np.ndarray, " input"], seconds: float = math.inf
) -> Float[np.ndarray, " feature"] | None:
    """The weights of widest margin for their size, scaled to a least margin of 1; None if none separate the signs."""
    size = np.abs(features).max(0).clip(1e-300)
    signed = signs[:, None] * features / size
    inputs, count = features.shape

    # The variables are the weights, within ±1, and then the margin. Each row says: signed score − margin ≥ 0.
    matrix = sparse.csc_array(np.column_stack([signed, -np.ones(inputs)]))
    variable_bounds = np.r_[-np.ones(count), 0], np.r_[np.ones(count), np.inf]
    row_bounds = np.zeros(inputs), np.full(inputs, np.inf)
    costs = np.r_[np.zeros(count), -1]
    vertex = solve(costs, matrix, variable_bounds, row_bounds, seconds)
    if vertex is None:
        return None
    weights = vertex[:-1]
    margin = (signed @ weights).min()
    return weights / size / margin if margin > 1e-9 else None
