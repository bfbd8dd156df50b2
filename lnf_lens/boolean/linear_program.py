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
    return (
        np.array(highs.getSolution().col_value) if highs.getModelStatus() == highspy.HighsModelStatus.kOptimal else None
    )


def separate(
    features: Float[np.ndarray, "input feature"], signs: Float[np.ndarray, " input"], seconds: float = math.inf
) -> Float[np.ndarray, " feature"] | None:
    """The weights of widest margin for their size, scaled to a least margin of 1; None if none separate the signs."""
    size = np.abs(features).max(0).clip(1e-300)
    signed, (inputs, count) = signs[:, None] * features / size, features.shape
    # The last variable is the margin.
    matrix = sparse.csc_array(np.column_stack([signed, -np.ones(inputs)]))
    bounds = np.r_[-np.ones(count), 0], np.r_[np.ones(count), np.inf]
    vertex = solve(np.r_[np.zeros(count), -1], matrix, bounds, (np.zeros(inputs), np.full(inputs, np.inf)), seconds)
    margin = 0 if vertex is None else (signed @ vertex[:-1]).min()
    return vertex[:-1] / size / margin if vertex is not None and margin > 1e-9 else None
