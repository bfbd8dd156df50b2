"""A table as a report shows it: headings in words, and three digits. The CSV files keep every digit."""

import numpy as np
import pandas as pd

_HEADINGS = {
    "low": "95% low",
    "high": "95% high",
    "p_adjusted": "adjusted p",
    "significant": "differs from zero",
    "n_examples": "examples",
    "clean": "score unedited",
    "intervened": "score edited",
    "edge_over_full": "Edge/Full",
    "frac_norm": "frac_norm",
    "full_drop": "zero-ablation drop",
    "c_sign": "sign of C",
    "auroc": "AUROC",
    "spearman": "rank correlation",
    "lower": "heads at least",
    "upper": "heads at most",
    "estimate": "estimated drop",
    "exact": "exact drop",
    "count": "heads",
}


def for_readers(frame: pd.DataFrame) -> pd.DataFrame:
    """Every cell as text."""
    return frame.astype(object).map(_cell).rename(columns=heading)


def heading(column: object) -> str:
    return _HEADINGS.get(str(column), str(column).replace("_", " "))


def _cell(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if not isinstance(value, float | np.floating):
        return "–" if value is None or value is pd.NA else str(value)
    if np.isnan(value):
        return "–"
    return f"{value:,.0f}" if 1000 <= abs(float(value)) < 1e9 else f"{value:z.3g}"
