"""Short hashes that tell one run's settings and data from another's."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence, Set
from enum import Enum
from pathlib import PurePath
from typing import Any

from lnf_lens.errors import LensError


def digest(*parts: Any) -> str:
    """Of the content of NumPy arrays, JSON values, and whatever `as_json` takes. Anything else is refused."""
    total = hashlib.sha256()
    for part in parts:
        # An array of objects holds their addresses, not their content.
        if hasattr(part, "tobytes") and not part.dtype.hasobject:
            total.update(f"{part.dtype}{part.shape}".encode())
            total.update(part.tobytes())
        else:
            total.update(json.dumps(part, sort_keys=True, default=as_json).encode())
    return total.hexdigest()[:16]


def as_json(value: Any) -> Any:
    """The `default` for `json.dumps`: a value's content, and never a repr, which may leave some of it out."""
    import pandas as pd

    if hasattr(value, "tolist"):
        return value.tolist()
    if value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, PurePath | Enum) or pd.api.types.is_scalar(value):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {type(value).__name__: {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    if isinstance(value, Set):
        return sorted(value, key=digest)
    raise LensError(
        f"a {type(value).__name__} cannot be compared with a saved run's; give numbers, text or lists of them"
    )
