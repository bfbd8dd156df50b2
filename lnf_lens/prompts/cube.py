"""Every input of a Boolean function as a prompt: its bits, and then the query token."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lnf_lens.errors import check_choice

VOCABULARY = {0: "0", 1: "1", 2: "="}
_QUERY = 2


@runtime_checkable
class FiniteFunction(Protocol):
    """A function given by all of its binary inputs and their outputs."""

    @property
    def inputs(self) -> np.ndarray: ...

    @property
    def table(self) -> np.ndarray: ...


class Cube:
    def __init__(self, function: FiniteFunction) -> None:
        inputs = torch.from_numpy(function.inputs).long()
        self.ids = torch.nn.functional.pad(inputs, (0, 1), value=_QUERY)
        self.answers = torch.tensor(function.table).long()[:, None]
        self._bits = [f"x{bit + 1}" for bit in range(inputs.shape[1])]
        self._names = [*self._bits, "query"]

    def spans(self, source: str | Sequence[str]) -> dict[str, Bool[Tensor, " pos"]]:
        """The named positions. Each is one mask that all the prompts share."""
        spans = {name: self._marked("position", name, self._names) for name in self._names}
        return spans | {"source": self._marked("source", source, self._names)}

    def flipped(self, bits: str | Sequence[str]) -> Int[Tensor, "example pos"]:
        return self.ids ^ self._marked("bit to flip", bits, self._bits)

    def _marked(self, what: str, chosen: str | Sequence[str], allowed: list[str]) -> Bool[Tensor, " pos"]:
        chosen = [chosen] if isinstance(chosen, str) else chosen
        for name in chosen:
            check_choice(what, name, allowed)
        return torch.tensor([name in chosen for name in self._names])
