"""Short hashes that tell one run's settings and data from another's."""

import hashlib
import json
from typing import Any


def digest(*parts: Any) -> str:
    """Of NumPy arrays and JSON values."""
    total = hashlib.sha256()
    for part in parts:
        if hasattr(part, "tobytes"):
            total.update(f"{part.dtype}{part.shape}".encode() + part.tobytes())
        else:
            total.update(json.dumps(part, sort_keys=True, default=str).encode())
    return total.hexdigest()[:16]
