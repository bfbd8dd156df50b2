"""Interventions as plain descriptions, and how each becomes writes once its reference activations are known."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple, Protocol, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lnf_lens.engine.writes import Tap, Variant, Write, aligned, span_tokens, span_weights
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.models.adapter import Adapter
from lnf_lens.prompts.prompts import Position, Prompts

Head = tuple[int, int]
SITES = {"head": "z", "attn": "attn_out", "mlp": "mlp_out", "resid": "resid_pre"}
Readings = dict[Tap, Tensor]


class Receiver(NamedTuple):
    layer: int
    head: int
    site: str
    position: Position


@dataclass(frozen=True)
class Edit:
    """`mode` is zero, mean, patch, edge, edge_patch, path (which patches only what reaches `receiver`), or transform.

    A transform sets the activation to `change(old, example)`, where `example` numbers each row of `old`.
    """

    mode: str
    component: str
    layer: int
    heads: tuple[int, ...] | None = None
    position: Position = "last"
    source: Position = "source"
    receiver: Receiver | None = None
    change: Callable[..., Tensor] | None = None

    @property
    def tap(self) -> Tap:
        return Tap(SITES[self.component], self.layer, self.position)

    def check(self, adapter: Adapter, prompts: Prompts) -> None:
        """Raise now what would otherwise be raised after minutes of work."""
        adapter.hook_name(self.tap.site, self.layer)
        sides = [prompts, prompts.paired()] if self.mode in ("patch", "edge_patch", "path") else [prompts]
        for side in sides:
            side.marks(self.position)
            if self.mode in ("edge", "edge_patch") and isinstance(self.source, str):
                side.marks(self.source)
        if self.position == "all" and (unequal := sides[0].lengths != sides[-1].lengths).any():
            raise LensError(
                f"patching at all positions needs prompts as long as their counterfactuals, and example "
                f"{int(unequal.nonzero()[0])} is not; patch at a named position"
            )


def check_layers(adapter: Adapter, layers: int | Iterable[int] | None) -> list[int]:
    chosen = list(range(adapter.n_layers) if layers is None else layers if isinstance(layers, Iterable) else [layers])
    if not chosen:
        raise LensError("no layer was chosen")
    for layer in chosen:
        check_range("a layer of this model", layer, 0, adapter.n_layers - 1)
    return list(dict.fromkeys(map(int, chosen)))


def check_heads(adapter: Adapter, heads: Iterable[Head]) -> list[Head]:
    checked = []
    for pair in heads:
        if isinstance(pair, Integral | str) or len(pair) != 2:
            raise LensError(f"heads are (layer, head) pairs, as in heads=[(8, 6)], not {pair!r}")
        check_range("a head of this model", pair[1], 0, adapter.n_heads - 1)
        checked.append((*check_layers(adapter, [pair[0]]), int(pair[1])))
    return list(dict.fromkeys(checked))  # type: ignore[arg-type]


def head_edits(mode: str, heads: Iterable[Head], position: Position, source: Position = "source") -> list[Edit]:
    """One edit for each layer that has some of `heads`."""
    by_layer: dict[int, list[int]] = {}
    for layer, head in heads:
        by_layer.setdefault(layer, []).append(head)
    return [Edit(mode, "head", layer, tuple(chosen), position, source) for layer, chosen in by_layer.items()]


def layer_edit(mode: str, component: str, layer: int, position: Position) -> Edit:
    check_choice("component", component, list(SITES)[1:])
    return Edit(mode, component, layer, position=position)


class References(Protocol):
    """Some prompts, and the activations that its edits refer to. Readings are [example, token, ...]."""

    adapter: Adapter
    prompts: Prompts
    examples: Int[Tensor, " example"]

    def clean(self, taps: Iterable[Tap]) -> Readings: ...

    def counterfactual(self, taps: Iterable[Tap]) -> Readings: ...


class Runnable(References, Protocol):
    def under(self, tap: Tap, variants: Sequence[Variant]) -> Tensor: ...


def edge_taps(layer: int, position: Position, source: Position) -> tuple[Tap, Tap]:
    return Tap("pattern", layer, position), Tap("v", layer, source)


def source_attention(
    pattern: Float[Tensor, "example token head key"], prompts: Prompts, source: Position
) -> Float[Tensor, "example token head source_token"]:
    where = prompts.marks(source)
    tokens, real = (part[:, None, None].to(pattern.device) for part in (span_tokens(where), span_weights(where)))
    return pattern.take_along_dim(tokens, dim=3) * real


def source_term(
    readings: Readings, prompts: Prompts, layer: int, position: Position, source: Position
) -> Float[Tensor, "example token head d_head"]:
    """The part of z that comes from the source. Under grouped-query attention, each head reads its own group."""
    pattern, v = (readings[tap] for tap in edge_taps(layer, position, source))
    v = v.repeat_interleave(pattern.shape[2] // v.shape[2], dim=2)
    return torch.einsum("ethk,ekhd->ethd", source_attention(pattern, prompts, source).to(v.dtype), v)


def resolve(variants: Sequence[Sequence[Edit]], batch: References, means: Readings) -> list[Variant]:
    edits = list(dict.fromkeys(edit for variant in variants for edit in variant))
    taps = [edit.tap for edit in edits if edit.mode in ("patch", "path")]
    edges = {(edit.layer, edit.position, edit.source) for edit in edits if edit.mode == "edge_patch"}
    other = batch.counterfactual([*taps, *(tap for edge in edges for tap in edge_taps(*edge))])
    terms = {edge: source_term(other, batch.prompts.paired(), *edge) for edge in edges}
    writes = _path_writes([edit for edit in edits if edit.receiver], cast(Runnable, batch), other)
    for edit in edits:
        if edit.receiver:
            continue
        where = batch.prompts.marks(edit.position)
        if edit.mode in ("edge", "edge_patch"):
            writes[edit] = [Write("pattern", edit.layer, where, edit.heads, source=_source(batch.prompts, edit))]
            if edit.mode == "edge_patch":
                term = _of_heads(terms[edit.layer, edit.position, edit.source], edit.heads)
                writes[edit].append(Write("z", edit.layer, where, edit.heads, term, torch.add))
        elif edit.mode in ("zero", "transform"):
            examples = batch.examples[:, None]
            writes[edit] = [Write(edit.tap.site, edit.layer, where, edit.heads, examples, edit.change or _zeros)]
        else:
            values = _of_heads((means if edit.mode == "mean" else other)[edit.tap], edit.heads)
            writes[edit] = [Write(edit.tap.site, edit.layer, where, edit.heads, values)]
    return [[write for edit in variant for write in writes[edit]] for variant in variants]


def _source(prompts: Prompts, edit: Edit) -> Tensor:
    if isinstance(edit.source, int) and edit.source >= 0:
        # An index past a short prompt's end marks nothing there, so that one sweep covers ragged attention rows.
        return (torch.arange(prompts.right_padded_ids.shape[1]) == edit.source) & prompts.marks("all")
    return prompts.marks(edit.source)


def _zeros(old: Tensor, example: Tensor) -> Tensor:
    return torch.zeros_like(old)


def _of_heads(values: Tensor, heads: tuple[int, ...] | None) -> Tensor:
    return values if heads is None else values[:, :, list(heads)]


def _path_writes(edits: list[Edit], batch: Runnable, other: Readings) -> dict[Edit, Variant]:
    """Recompute the receiver's z with the sender's change in one of its inputs, and patch that z alone.

    Patching the input itself would reach every head that shares its keys, its values or a norm.
    """
    adapter, prompts, writes = batch.adapter, batch.prompts, {}
    for receiver in {edit.receiver for edit in edits if edit.receiver}:
        senders = [edit for edit in edits if edit.receiver == receiver]
        inputs = {edit: Tap("resid_pre", receiver.layer, edit.position) for edit in senders}
        clean = batch.clean([*inputs.values(), *(edit.tap for edit in senders)])
        altered = []
        for edit in senders:
            resid = clean[inputs[edit]]
            resid = resid + _sender_change(adapter, edit, clean[edit.tap], other[edit.tap]).to(resid.device)
            values = adapter.project(receiver.layer, receiver.site, resid)
            altered.append([Write(receiver.site, receiver.layer, prompts.marks(edit.position), values=values)])
        z = batch.under(Tap("z", receiver.layer, receiver.position), altered)
        for edit, own in zip(senders, z.unbind(1), strict=True):
            heads, where = (receiver.head,), prompts.marks(receiver.position)
            writes[edit] = [Write("z", receiver.layer, where, heads, _of_heads(own, heads))]
    return writes


def _sender_change(adapter: Adapter, edit: Edit, clean: Tensor, other: Tensor) -> Tensor:
    """How the residual stream moves when this one sender is patched."""
    other = aligned(other, clean.shape[1])
    if edit.heads is None:
        return other - clean
    patched = clean.clone()
    patched[:, :, list(edit.heads)] = _of_heads(other, edit.heads)
    return torch.sub(*adapter.attention_output(edit.layer, torch.cat([patched, clean])).chunk(2))
