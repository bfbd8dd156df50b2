"""The ways to name tokens of a prompt, and the tokens that each one marks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral

import torch
from jaxtyping import Bool
from torch import Tensor

from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.prompts.ragged import Ragged

BUILT_IN = ("last", "all")
_END_OF_SPAN = re.compile(r"(?P<span>.+)\[(?P<end>0|-1)\]")


@dataclass(frozen=True)
class FromEnd:
    """The token so many from each prompt's end, which a short prompt lacks. There it marks the first token.

    >>> prompts.marks(FromEnd(1)).equal(prompts.marks("last"))
    True
    """

    tokens: int


@dataclass(frozen=True)
class Outside:
    """Every token of a prompt that is in none of these positions. That may be no token at all.

    >>> prompts.counts(Outside(("last",))).equal(prompts.lengths - 1)
    True
    """

    positions: "tuple[Position, ...]"


Position = str | int | FromEnd | Outside


def check_position(position: object) -> None:
    """Refuse what is no kind of position. Whether some prompts have it is for `Marker` to say."""
    if isinstance(position, Outside):
        for inner in position.positions:
            check_position(inner)
    elif isinstance(position, bool) or not isinstance(position, str | Integral | FromEnd):
        raise LensError(f"a position is a name, such as 'last', or a token's index, not {position!r}")


@dataclass(frozen=True, eq=False)
class Marker:
    """Finds positions in some prompts, as flat masks. `spans` and `unusable` are those of `Prompts`."""

    ragged: Ragged
    spans: Mapping[str, Bool[Tensor, " _token"]]
    unusable: Mapping[str, str]

    def mark(self, position: Position) -> Bool[Tensor, " token"]:
        check_position(position)
        if isinstance(position, Outside):
            return self._outside(position)
        if isinstance(position, FromEnd):
            index = self.ragged.lengths - position.tokens
            return self.ragged.mark_one(index.clamp(min=0))
        if isinstance(position, str):
            return self._named(position)
        shortest = int(self.ragged.lengths.min())
        check_range("a token index that every prompt has", position, -shortest, shortest - 1)
        return self.ragged.mark_one(int(position) % self.ragged.lengths)

    def _outside(self, outside: Outside) -> Bool[Tensor, " token"]:
        inside = torch.zeros(self.ragged.total, dtype=torch.bool)
        for position in outside.positions:
            if isinstance(position, FromEnd):
                # A prompt that is too short has no token there, so its first token stays outside.
                index = self.ragged.lengths - position.tokens
                inside |= self.ragged.mark_range(index, index + 1)
            else:
                inside |= self.mark(position)
        return ~inside

    def _named(self, name: str) -> Bool[Tensor, " token"]:
        if piece := _END_OF_SPAN.fullmatch(name):
            first, last = self.ragged.ends(self._named(piece["span"]))
            return self.ragged.mark_one(first if piece["end"] == "0" else last)
        if name in self.unusable:
            raise LensError(self.unusable[name])
        if name == "source" and name not in self.spans:
            raise LensError("these prompts have no source; add a column 'source' with the words to read from")
        check_choice("position", name, [*BUILT_IN, *self.spans])
        if name == "last":
            return self.ragged.mark_one(self.ragged.lengths - 1)
        if name == "all":
            return torch.ones(self.ragged.total, dtype=torch.bool)
        span = self.spans[name]
        is_shared = len(span) < self.ragged.total
        return span.repeat(len(self.ragged.lengths)) if is_shared else span
