"""What an activation is replaced by."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from lnf_lens.engine.layout import Readings, span_weights
from lnf_lens.engine.sites import Tap
from lnf_lens.errors import LensError
from lnf_lens.prompts.prompts import Prompts


class Reader(Protocol):
    """Some prompts whose activations can be read: one batch, or all of them."""

    @property
    def prompts(self) -> Prompts: ...

    def read(self, taps: Sequence[Tap]) -> Readings: ...

    def read_counterfactual(self, taps: Sequence[Tap]) -> Readings: ...


class Summer(Protocol):
    """All the prompts."""

    prompts: Prompts

    def total(self, label: str, task: partial, key: object, prompts: Prompts | None) -> dict[str, Tensor]: ...


class Baseline:
    # The mode that users ask for.
    mode: ClassVar[str]

    def check(self, prompts: Prompts, tap: Tap) -> None:
        """Raise now what would otherwise be raised after minutes of work."""

    def prepared(self, engine: Summer, taps: Sequence[Tap]) -> "Baseline":
        """This baseline after any work that needs all the prompts, ready for `values`."""
        return self

    def values(self, reader: Reader, taps: Sequence[Tap]) -> Readings:
        """[example, token, ...] for each tap. Any axis may have length 1."""
        raise NotImplementedError


@dataclass(frozen=True)
class Zero(Baseline):
    mode = "zero"

    def values(self, reader: Reader, taps: Sequence[Tap]) -> Readings:
        return dict.fromkeys(taps, torch.zeros(1, 1))


@dataclass(frozen=True)
class Counterfactual(Baseline):
    mode = "patch"

    def check(self, prompts: Prompts, tap: Tap) -> None:
        other = prompts.paired()
        other.counts(tap.position)
        if tap.position == "all" and (unequal := prompts.lengths != other.lengths).any():
            raise LensError(
                f"patching at all positions needs prompts as long as their counterfactuals, and example "
                f"{int(unequal.nonzero()[0])} is not; patch at a named position"
            )

    def values(self, reader: Reader, taps: Sequence[Tap]) -> Readings:
        return reader.read_counterfactual(taps)


@dataclass(frozen=True, eq=False)
class Given(Baseline):
    """Values that are the same for every example."""

    mode = "given"
    readings: Readings

    def values(self, reader: Reader, taps: Sequence[Tap]) -> Readings:
        return {tap: self.readings[tap] for tap in taps}


@dataclass(frozen=True)
class Mean(Baseline):
    """The mean over the prompts, or over `reference`: of all the position's tokens, or of each from its end."""

    mode = "mean"
    reference: Prompts | None = None
    per_position: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.reference, Prompts | None):
            raise LensError(f"reference must be Prompts, not a {type(self.reference).__name__}; see Prompts.from_frame")

    def check(self, prompts: Prompts, tap: Tap) -> None:
        if self.reference is None:
            return
        try:
            available = int(self._counts(self.reference, tap).max())
        except LensError as error:
            raise LensError(f"in the reference prompts: {error}") from error
        needed = int(self._counts(prompts, tap).max()) if self.per_position else 1
        if available < needed:
            raise LensError(
                f"this mean needs reference prompts with {needed} tokens at the position {tap.position!r}, "
                f"and the longest has {available}; add longer ones"
            )

    @staticmethod
    def _counts(prompts: Prompts, tap: Tap) -> Tensor:
        return prompts.counts(tap.position) * prompts.has(tap.position)

    def prepared(self, engine: Summer, taps: Sequence[Tap]) -> Baseline:
        prompts = engine.prompts if self.reference is None else self.reference
        widths = [int(prompts.counts(tap.position).max()) if self.per_position else 1 for tap in taps]
        totals = engine.total("means", partial(_sums, taps, widths), (taps, widths), self.reference)
        means = {tap: totals[f"sum {number}"] / totals[f"count {number}"] for number, tap in enumerate(taps)}
        return Given({tap: mean[None] for tap, mean in means.items()})


def _sums(taps: Sequence[Tap], widths: Sequence[int], batch: Reader) -> dict[str, Tensor]:
    """For each tap, the sum and the count of its real tokens: in one place, or in `width` places up to the end."""
    readings, totals = batch.read(taps), {}
    for number, (tap, width) in enumerate(zip(taps, widths, strict=True)):
        values = readings.pop(tap).cpu().double()
        is_real = span_weights(batch.prompts, tap.position).double()
        weights = is_real.view(*is_real.shape, *[1] * (values.ndim - 2))
        for name, terms in (("sum", values * weights), ("count", weights)):
            by_token = terms.sum(0)
            if width == 1:
                total = by_token.sum(0, keepdim=True)
            else:
                total = torch.cat([by_token.new_zeros(width - len(by_token), *by_token.shape[1:]), by_token])
            totals[f"{name} {number}"] = total
    return totals


ZERO, COUNTERFACTUAL = Zero(), Counterfactual()
