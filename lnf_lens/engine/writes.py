"""The one place where activations are changed and read, whichever way their tokens are laid out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lnf_lens.errors import LensError
from lnf_lens.prompts.prompts import Position


class Layout(NamedTuple):
    """Token t of an example lies at `t + shift` along an activation's position axis.

    Along an attention pattern's key axis it lies at `t + key_shift` if t is `own_from` or later, and otherwise at `t`.
    """

    shift: Int[Tensor, " example"]
    key_shift: Int[Tensor, " example"]
    own_from: Int[Tensor, " example"]

    @classmethod
    def shifted(cls, shift: Int[Tensor, " example"], key_shift: Int[Tensor, " example"] | None = None) -> "Layout":
        return cls(shift, shift if key_shift is None else key_shift, torch.zeros_like(shift))

    def key_columns(self, width: int) -> Int[Tensor, "example pos"]:
        token = torch.arange(width)
        return token + self.key_shift[:, None] * (token >= self.own_from[:, None])


@dataclass(frozen=True, eq=False)
class Write:
    """A change to one hook point at the tokens in `where`, for some `heads` or for the whole activation.

    The activation becomes `change(old, values)`. `values` has the axes [example, token, ...], with a span's tokens
    aligned at its end; either axis may have length 1. At the site "pattern", the attention to `source` is zeroed.
    """

    site: str
    layer: int
    where: Bool[Tensor, "example pos"]
    heads: tuple[int, ...] | None = None
    values: Tensor | None = None
    change: Callable[[Tensor, Any], Tensor] = lambda old, values: values
    source: Bool[Tensor, "example pos"] | None = None

    def take(self, rows: Int[Tensor, " row"]) -> "Write":
        values = self.values[rows] if self.values is not None and len(self.values) > 1 else self.values
        source = None if self.source is None else self.source[rows]
        return replace(self, where=self.where[rows], values=values, source=source)

    def apply(self, activation: Tensor, layout: Layout, onward: Int[Tensor, " example"] | None = None) -> None:
        """Change `activation` in place. With `onward`, every token from that index on is changed too."""
        size = activation.shape[2 if self.site == "pattern" else 1]
        rows, tokens = self.where.nonzero(as_tuple=True)
        from_end = self.where.sum(1).cumsum(0)[rows] - torch.arange(len(rows))
        slots = tokens + layout.shift[rows]
        if onward is not None:
            more_rows, more_slots = (torch.arange(size) >= (onward + layout.shift)[:, None]).nonzero(as_tuple=True)
            rows, slots = torch.cat([rows, more_rows]), torch.cat([slots, more_slots])
            from_end = torch.cat([from_end, torch.ones_like(more_rows)])
        inside = (slots >= 0) & (slots < size)
        rows, slots, from_end = rows[inside], slots[inside], from_end[inside]
        if self.heads is not None and activation.ndim != 4:
            raise LensError(f"this model does not split layer {self.layer}'s hook_{self.site} into heads")
        if self.site == "pattern":
            self._knock_out(activation, layout, rows, slots)
            return
        index = (rows, slots) if self.heads is None else (rows[:, None], slots[:, None], torch.tensor(self.heads))
        values = self.values
        if values is not None:
            values = values[rows % len(values), -from_end.clamp(max=values.shape[1])]
            values = values.to(activation) if values.is_floating_point() else values
        activation[index] = self.change(activation[index], values)

    def _knock_out(self, pattern: Tensor, layout: Layout, rows: Tensor, slots: Tensor) -> None:
        assert self.source is not None
        columns = layout.key_columns(self.source.shape[1])
        cut = self.source & (columns >= 0) & (columns < pattern.shape[3])
        kept = torch.ones(len(pattern), pattern.shape[3], dtype=torch.bool)
        kept[cut.nonzero()[:, 0], columns[cut]] = False
        pattern[rows[:, None], torch.tensor(self.heads), slots[:, None]] *= kept[rows, None].to(pattern.device)


Variant = list[Write]


class Tap(NamedTuple):
    """An activation to read: "z", "v", "pattern", "resid_pre", "resid_post", "attn_out" or "mlp_out"."""

    site: str
    layer: int
    position: Position = "last"


def span_tokens(where: Bool[Tensor, "example pos"]) -> Int[Tensor, "example token"]:
    """The marked tokens in order, aligned at the end. A short span repeats its first token."""
    counts = where.sum(1, keepdim=True)
    rank = (torch.arange(-int(counts.max()), 0) + counts).clamp(min=0)
    return where.nonzero()[:, 1][counts.cumsum(0) - counts + rank]


def span_weights(where: Bool[Tensor, "example pos"]) -> Bool[Tensor, "example token"]:
    """False for the repeats in `span_tokens`."""
    counts = where.sum(1, keepdim=True)
    return torch.arange(-int(counts.max()), 0) + counts >= 0


def aligned(values: Tensor, count: int) -> Tensor:
    """[example, token, ...] cut or lengthened at its start to `count` tokens, as `span_tokens` does."""
    return values[:, torch.arange(-count, 0).clamp(min=-values.shape[1])]


def read(activation: Tensor, site: str, where: Bool[Tensor, "example pos"], layout: Layout) -> Tensor:
    """[example, token, ...] at the marked tokens. A pattern comes as [example, token, head, key token]."""
    tokens = span_tokens(where)
    rows, slots = torch.arange(len(where))[:, None], tokens + layout.shift[:, None]
    if site != "pattern":
        return activation[rows, slots]
    pattern = activation[rows, :, slots]
    columns = layout.key_columns(where.shape[1]).clamp(0, pattern.shape[3] - 1).to(pattern.device)
    earlier = (torch.arange(where.shape[1]) <= tokens[..., None]).to(pattern.device)
    return pattern.take_along_dim(columns[:, None, None], dim=3) * earlier[:, :, None]


def check_fired(expected: Iterable[str], fired: Iterable[str]) -> None:
    """`fired` is in order of firing. An edit that never acted must not pass for a drop of zero."""
    order = {name: number for number, name in enumerate(dict.fromkeys(fired))}
    for name in expected:
        if name not in order:
            raise LensError(f"the hook {name} never fired in this model, so it had no effect")
        attention, _, point = name.rpartition(".")
        if point in ("hook_pattern", "hook_attn_scores") and order[name] > order.get(f"{attention}.hook_z", len(order)):
            raise LensError(f"this model fires {name} only after using the pattern, so edges can't be edited in it")
