"""What a write does to the tokens that it meets."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lnf_lens.engine.layout import Layout
from lnf_lens.engine.logits import at_least_float32
from lnf_lens.errors import LensError
from lnf_lens.prompts.positions import Position
from lnf_lens.prompts.prompts import Prompts


class Cells(NamedTuple):
    """The tokens being changed, a row each."""

    layout: Layout
    example: Int[Tensor, " row"]
    token: Int[Tensor, " row"]


class Change(ABC):
    @abstractmethod
    def __call__(self, old: Tensor, cells: Cells) -> Tensor:
        """New values for `old`, which is [row, ...] with every head or neuron. Only the write's own are kept."""

    @property
    def per_example(self) -> bool:
        """Whether this holds something for each example, so that it suits no other prompts."""
        return False

    def take(self, rows: Int[Tensor, " row"]) -> "Change":
        """The same change, for only some of its examples."""
        return self

    def kinds(self, prompts: Prompts) -> Int[Tensor, "example #pos"]:
        """Numbers that are equal where two examples' tokens are changed alike."""
        return torch.arange(len(prompts))[:, None]


@dataclass(frozen=True, eq=False)
class Set(Change):
    """The activation becomes `values`, which is [example, token, ...]; any axis may have length 1.

    The tokens are those of `span`, lined up at its end. The first of them fills any places left.
    """

    values: Tensor
    span: Position = "last"

    def __call__(self, old: Tensor, cells: Cells) -> Tensor:
        return self._at(cells).to(old).expand_as(old)

    def _at(self, cells: Cells) -> Tensor:
        if self.values.shape[:2] == (1, 1):
            return self.values[0]
        example = cells.example if self.per_example else torch.zeros_like(cells.example)
        places = self._places(cells.layout.prompts)
        # What follows the prompt takes the last value.
        token = cells.token.clamp(max=places.shape[1] - 1)
        index = torch.stack([example, places[cells.example, token]]).to(self.values.device)
        return self.values[index[0], index[1]]

    def _places(self, prompts: Prompts) -> Int[Tensor, "example pos"]:
        """Which of the values each token takes."""
        marks = prompts.marks(self.span)
        marked_later = marks.sum(1, keepdim=True) - marks.cumsum(1)
        return (self.values.shape[1] - 1 - marked_later).clamp(min=0)

    @property
    def per_example(self) -> bool:
        return len(self.values) > 1

    def take(self, rows: Int[Tensor, " row"]) -> "Change":
        return replace(self, values=self.values[rows]) if self.per_example else self

    def kinds(self, prompts: Prompts) -> Int[Tensor, "example #pos"]:
        return super().kinds(prompts) if self.per_example else self._places(prompts)


class Add(Set):
    """`values`, laid out as for `Set`, are added to the activation."""

    def __call__(self, old: Tensor, cells: Cells) -> Tensor:
        return old + self._at(cells).to(old)


@dataclass(frozen=True, eq=False, kw_only=True)
class SetWithin(Set):
    """Within the span of the orthonormal `basis`, the activation becomes `values`. The rest of it stays."""

    basis: Float[Tensor, "width rank"]

    def __call__(self, old: Tensor, cells: Cells) -> Tensor:
        wide = at_least_float32(old)
        basis = self.basis.to(wide)
        difference = self._at(cells).to(wide) - wide
        return (wide + difference @ basis @ basis.T).to(old.dtype)


@dataclass(frozen=True, eq=False)
class Cut(Change):
    """The attention to `source` becomes zero, with no renormalising."""

    source: Position

    def __call__(self, old: Tensor, cells: Cells) -> Tensor:
        layout = cells.layout
        if isinstance(self.source, int) and self.source >= 0:
            # An index past a short prompt's end marks nothing there, so that one sweep covers ragged attention rows.
            is_source = (layout.keys == self.source) & layout.marked("all", layout.keys)
        else:
            is_source = layout.marked(self.source, layout.keys)
        return old.masked_fill(is_source[cells.example, None].to(old.device), 0)


@dataclass(frozen=True, eq=False)
class Apply(Change):
    """A user's `function(old, example)`, which sees only `units`. `examples` are the numbers that the user knows."""

    function: Callable[..., Tensor]
    units: tuple[int, ...] | None
    examples: Int[Tensor, " example"]

    def __call__(self, old: Tensor, cells: Cells) -> Tensor:
        example = self.examples[cells.example].to(old.device)
        if self.units is None:
            return self._checked(old, example)
        units = torch.tensor(self.units, device=old.device)
        return old.index_copy(1, units, self._checked(old[:, units], example))

    def _checked(self, old: Tensor, example: Int[Tensor, " row"]) -> Tensor:
        # A copy, since the function may work in place.
        new = self.function(old.clone(), example)
        try:
            return torch.as_tensor(new).to(old).expand_as(old)
        except (RuntimeError, TypeError) as error:
            found = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise LensError(f"a transform must return a tensor like `old`, {list(old.shape)}, not {found}") from error

    @property
    def per_example(self) -> bool:
        return True

    def take(self, rows: Int[Tensor, " row"]) -> "Change":
        return replace(self, examples=self.examples[rows])
