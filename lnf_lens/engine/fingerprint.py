"""Fingerprints of edits, baselines and metrics, from their content. What holds a user's code has none."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lnf_lens.digest import digest
from lnf_lens.prompts.prompts import Prompts


class _UsersCode(Exception):
    pass


def fingerprint(*things: Any) -> str | None:
    """Of nested dataclasses, tuples, tensors and plain values."""
    try:
        return digest(_content(things, {}))
    except _UsersCode:
        return None


def _content(thing: Any, seen: dict[int, Any]) -> Any:
    """`seen` saves hashing again what many edits share."""
    if thing is None or isinstance(thing, str | int | float):
        return thing
    if id(thing) not in seen:
        seen[id(thing)] = _first_content(thing, seen)
    return seen[id(thing)]


def _first_content(thing: Any, seen: dict[int, Any]) -> Any:
    if isinstance(thing, Prompts):
        return thing.fingerprint()
    if isinstance(thing, Tensor):
        return digest(str(thing.dtype), thing.shape, thing.detach().cpu().reshape(-1).view(torch.uint8).numpy())
    if isinstance(thing, np.ndarray | np.generic):
        return digest(thing)
    if isinstance(thing, tuple | list):
        return [_content(item, seen) for item in thing]
    if isinstance(thing, dict):
        return [[_content(key, seen), _content(value, seen)] for key, value in thing.items()]
    if dataclasses.is_dataclass(thing) and type(thing).__module__.startswith("lnf_lens."):
        fields = [_content(getattr(thing, field.name), seen) for field in dataclasses.fields(thing)]
        return [type(thing).__name__, *fields]
    raise _UsersCode
