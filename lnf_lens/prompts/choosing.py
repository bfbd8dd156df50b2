"""The examples that a user chose, by number or by mask."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from lnf_lens.errors import LensError, check_range

type Rows = Sequence[int] | np.ndarray | Tensor | pd.Series


def row_numbers(rows: Rows, count: int) -> Int[Tensor, " chosen"]:
    chosen = np.array(rows.cpu().numpy() if isinstance(rows, Tensor) else rows)
    if chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "biu"):
        raise LensError("choose examples with a flat list of whole numbers, or of True and False, as in take([0, 2])")
    if chosen.dtype == bool:
        if len(chosen) != count:
            raise LensError(f"the mask has {len(chosen):,} entries, and there are {count:,} prompts")
        chosen = np.flatnonzero(chosen)
    if not len(chosen):
        raise LensError("no example was chosen")
    check_range("an example's number", chosen.min(), -count, count - 1)
    check_range("an example's number", chosen.max(), -count, count - 1)
    return torch.from_numpy(chosen.astype(np.int64))
