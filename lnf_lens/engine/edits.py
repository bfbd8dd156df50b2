"""Interventions as plain descriptions. Each knows the activations that it needs, and the writes that it makes of them.

To add one, subclass `Edit`. It then works on both paths, in sweeps, in recipes, and together with the others.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lnf_lens.engine.baselines import COUNTERFACTUAL, Baseline, Reader
from lnf_lens.engine.changes import Add, Apply, Change, Cut, Set, SetWithin
from lnf_lens.engine.layout import Readings, span_tokens, span_weights
from lnf_lens.engine.sites import HEAD, PATTERN, VALUE, Tap
from lnf_lens.engine.writes import Variant, Write
from lnf_lens.models.adapter import Adapter
from lnf_lens.prompts.positions import FromEnd, Position
from lnf_lens.prompts.prompts import Prompts

# The head of a row that is about a whole layer's attention, MLP or residual stream.
WHOLE_LAYER = -1


class Need(NamedTuple):
    baseline: Baseline
    tap: Tap


@dataclass(frozen=True)
class Supplies:
    """What edits make their writes from. `examples` are the rows' numbers among all the prompts."""

    adapter: Adapter
    prompts: Prompts
    examples: Int[Tensor, " example"]
    values: dict[Need, Tensor]
    _changes: dict[Hashable, Change] = field(default_factory=dict)

    def shared(self, key: Hashable, make: Callable[[], Change]) -> Change:
        """One change for all the edits with this key, so that their writes are applied in one step."""
        if key not in self._changes:
            self._changes[key] = make()
        return self._changes[key]


class Edit(ABC):
    """Subclasses are frozen dataclasses. Their fields are their fingerprint."""

    def taps(self) -> Iterable[Tap]:
        """Where it acts."""
        return []

    def needs(self) -> Iterable[Need]:
        return []

    @abstractmethod
    def writes(self, supplies: Supplies) -> Variant: ...

    @classmethod
    def finish(cls, variants: "Variants", writes: list[Variant], supplies: Supplies, batch: Any) -> None:
        """Add to `writes` those that can only be found by running the batch under the others."""
        return None

    def label(self) -> dict[str, Any]:
        """Its columns in a result."""
        return {"edit": type(self).__name__}


Variants = Sequence[Sequence[Edit]]


def needs_by_baseline(edits: Iterable[Edit]) -> dict[Baseline, list[Tap]]:
    taps = defaultdict(list)
    for need in dict.fromkeys(need for edit in edits for need in edit.needs()):
        taps[need.baseline].append(need.tap)
    return taps


def fetch(edits: Iterable[Edit], prepared: dict[Baseline, Baseline], reader: Reader) -> dict[Need, Tensor]:
    """Everything that the edits need, with one reading for each baseline."""
    values: dict[Need, Tensor] = {}
    for baseline, taps in needs_by_baseline(edits).items():
        values |= {Need(baseline, tap): value for tap, value in prepared[baseline].values(reader, taps).items()}
    return values


def position_label(position: Position) -> Any:
    return -position.tokens if isinstance(position, FromEnd) else position


@dataclass(frozen=True)
class AtOneTap(Edit):
    """An edit of some heads or neurons at one tap, or of all of it."""

    tap: Tap
    units: tuple[int, ...] | None

    def taps(self) -> Iterable[Tap]:
        return [self.tap]

    def _indices(self, adapter: Adapter) -> tuple[int, ...] | None:
        return None if self.units is None else self.tap.site.indices(adapter, self.units)

    def _label(self, mode: str) -> dict[str, Any]:
        site, layer, position = self.tap
        label = {"mode": mode, "component": site.component, "position": position_label(position), "layer": layer}
        if self.units is not None:
            label[str(site.unit)] = self.units[0]
            if len(self.units) > 1:
                label["heads"] = f"{self.units[0]} to {self.units[-1]}"
        return label


@dataclass(frozen=True)
class Replace(AtOneTap):
    """The activation becomes the baseline's. That is read at `span`, where this is wider than the tap's position."""

    baseline: Baseline
    span: Position | None = None

    @property
    def _need(self) -> Need:
        return Need(self.baseline, self.tap if self.span is None else self.tap._replace(position=self.span))

    def needs(self) -> Iterable[Need]:
        return [self._need]

    def writes(self, supplies: Supplies) -> Variant:
        need = self._need
        change = supplies.shared(need, lambda: Set(supplies.values[need], need.tap.position))
        return [Write(self.tap, change, self._indices(supplies.adapter))]

    def label(self) -> dict[str, Any]:
        return self._label(self.baseline.mode)


@dataclass(frozen=True, eq=False)
class PatchSubspace(AtOneTap):
    """Within the span of the orthonormal `basis`, the activation becomes the counterfactual's."""

    basis: Float[Tensor, "width rank"]

    def needs(self) -> Iterable[Need]:
        return [Need(COUNTERFACTUAL, self.tap)]

    def writes(self, supplies: Supplies) -> Variant:
        values = supplies.values[Need(COUNTERFACTUAL, self.tap)]
        return [Write(self.tap, SetWithin(values, self.tap.position, basis=self.basis))]

    def label(self) -> dict[str, Any]:
        return self._label("subspace")


@dataclass(frozen=True)
class Transform(AtOneTap):
    """The activation becomes `function(old, example)`, where `example` numbers each row of `old`."""

    function: Callable[..., Tensor]

    def writes(self, supplies: Supplies) -> Variant:
        units = self._indices(supplies.adapter)
        return [Write(self.tap, Apply(self.function, units, supplies.examples), units)]

    def label(self) -> dict[str, Any]:
        return self._label("transform")


@dataclass(frozen=True)
class CutAttention(AtOneTap):
    """Heads lose what they read from `source`. With `patch`, they get what they read there in the counterfactual."""

    source: Position
    patch: bool = False

    def needs(self) -> Iterable[Need]:
        taps = edge_taps(self.tap.layer, self.tap.position, self.source) if self.patch else ()
        return [Need(COUNTERFACTUAL, tap) for tap in taps]

    def taps(self) -> Iterable[Tap]:
        # An index may lie past a short prompt's end, and so cut nothing there.
        at_source = [] if isinstance(self.source, int) else [Tap(VALUE, self.tap.layer, self.source)]
        return [self.tap, self.tap._replace(site=PATTERN), *at_source]

    def writes(self, supplies: Supplies) -> Variant:
        cut = supplies.shared(("cut", self.source), lambda: Cut(self.source))
        writes = [Write(self.tap._replace(site=PATTERN), cut, self.units)]
        if self.patch:
            refill = supplies.shared(("refill", self.tap, self.source), lambda: self._refill(supplies))
            writes.append(Write(self.tap._replace(site=HEAD), refill, self.units))
        return writes

    def _refill(self, supplies: Supplies) -> Change:
        readings = {need.tap: supplies.values[need] for need in self.needs()}
        term = source_term(readings, supplies.prompts.paired(), self.tap.layer, self.tap.position, self.source)
        return Add(term, self.tap.position)

    def label(self) -> dict[str, Any]:
        return self._label("edge_patch" if self.patch else "edge")


@dataclass(frozen=True, eq=False)
class Resolved(Edit):
    """Writes that are already known for all the prompts, as a recipe's are."""

    known: Variant

    def taps(self) -> Iterable[Tap]:
        return [write.tap for write in self.known]

    def writes(self, supplies: Supplies) -> Variant:
        return [write.take(supplies.examples) for write in self.known]


def edge_taps(layer: int, position: Position, source: Position) -> tuple[Tap, Tap]:
    return Tap(PATTERN, layer, position), Tap(VALUE, layer, source)


def source_attention(
    pattern: Float[Tensor, "example token head key"], prompts: Prompts, source: Position
) -> Float[Tensor, "example token head source_token"]:
    tokens = span_tokens(prompts.marks(source))[:, None, None].to(pattern.device)
    is_real = span_weights(prompts, source)[:, None, None].to(pattern.device)
    return pattern.take_along_dim(tokens, dim=3) * is_real


def source_term(
    readings: Readings, prompts: Prompts, layer: int, position: Position, source: Position
) -> Float[Tensor, "example token head d_head"]:
    """The part of z that comes from the source. Under grouped-query attention, each head reads its own group."""
    pattern, v = (readings[tap] for tap in edge_taps(layer, position, source))
    v = v.repeat_interleave(pattern.shape[2] // v.shape[2], dim=2)
    return torch.einsum("ethk,ekhd->ethd", source_attention(pattern, prompts, source).to(v.dtype), v)
