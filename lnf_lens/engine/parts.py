"""The parts of a model that write to the residual stream, the parts that read it, and their names."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.models.adapter import Adapter

Head = tuple[int, int]
HEAD_INPUTS = ("q", "k", "v")
_HEAD_NAME = re.compile(r"l([0-9]{1,6})h([0-9]{1,6})(?:\.([qkv]))?")
_MLP_NAME = re.compile(r"mlp ?([0-9]{1,6})")


class Sender(NamedTuple):
    """The embedding, a head or an MLP."""

    component: str
    layer: int
    head: int = -1

    @property
    def name(self) -> str:
        return {"embed": "embed", "head": f"L{self.layer}H{self.head}", "mlp": f"MLP{self.layer}"}[self.component]

    def reaches(self, receiver: "Receiver", adapter: Adapter) -> bool:
        if self.layer != receiver.layer:
            return self.layer < receiver.layer
        return self.component == "head" and receiver.input == "mlp" and not adapter.is_parallel(self.layer)


class Receiver(NamedTuple):
    """A head's "q", "k" or "v", an "mlp", or the "logits", which lie one layer above the last."""

    input: str
    layer: int
    head: int = -1

    @property
    def name(self) -> str:
        if self.input in HEAD_INPUTS:
            return f"L{self.layer}H{self.head}.{self.input}"
        return "logits" if self.input == "logits" else f"MLP{self.layer}"


EMBEDDING = Sender("embed", -1)


def all_senders(adapter: Adapter) -> list[Sender]:
    """In the order in which they write."""
    senders = [EMBEDDING]
    for layer in range(adapter.n_layers):
        senders += [Sender("head", layer, head) for head in range(adapter.n_heads)]
        if adapter.has_mlps:
            senders.append(Sender("mlp", layer))
    return senders


def parse_sender(adapter: Adapter, part: Any) -> Sender:
    """From "embed", "L9H9", "MLP3" or (9, 9)."""
    if not isinstance(part, str):
        return Sender("head", *check_heads(adapter, [part])[0])
    name = part.strip().lower()
    if name == "embed":
        return EMBEDDING
    if (match := _HEAD_NAME.fullmatch(name)) and not match[3]:
        return parse_sender(adapter, (int(match[1]), int(match[2])))
    if match := _MLP_NAME.fullmatch(name):
        return Sender("mlp", _mlp_layer(adapter, int(match[1])))
    raise LensError(f"a sender is named like 'embed', 'L9H9' or 'MLP3', not {part!r}")


def parse_receiver(adapter: Adapter, part: Any, into: str = "q") -> Receiver:
    """From "L9H9.q", "MLP3" or "logits". A head alone, "L9H9" or (9, 9), means its input `into`."""
    check_choice("input of a head", into, HEAD_INPUTS)
    if not isinstance(part, str):
        return Receiver(into, *check_heads(adapter, [part])[0])
    name = part.strip().lower()
    if name == "logits":
        return Receiver("logits", adapter.n_layers)
    if match := _HEAD_NAME.fullmatch(name):
        return parse_receiver(adapter, (int(match[1]), int(match[2])), match[3] or into)
    if match := _MLP_NAME.fullmatch(name):
        return Receiver("mlp", _mlp_layer(adapter, int(match[1])))
    raise LensError(f"a receiver is named like 'L9H9.q', 'MLP3' or 'logits', not {part!r}")


def _mlp_layer(adapter: Adapter, layer: int) -> int:
    if not adapter.has_mlps:
        raise LensError("this model has no MLPs")
    return check_layers(adapter, layer)[0]


def check_layers(adapter: Adapter, layers: int | Iterable[int] | None) -> list[int]:
    """The layers that a user chose: all by default."""
    if layers is None:
        return list(range(adapter.n_layers))
    chosen = list(layers) if isinstance(layers, Iterable) else [layers]
    if not chosen:
        raise LensError("no layer was chosen")
    for layer in chosen:
        check_range("a layer of this model", layer, 0, adapter.n_layers - 1)
    return list(dict.fromkeys(map(int, chosen)))


def check_heads(adapter: Adapter, heads: Iterable[Any]) -> list[Head]:
    return check_units(adapter, heads, "head", adapter.n_heads)


def check_units(adapter: Adapter, pairs: Iterable[Any], unit: str, count: int) -> list[tuple[int, int]]:
    """(layer, head) or (layer, neuron) pairs, each once."""
    checked = []
    for pair in pairs:
        if isinstance(pair, Integral | str) or not isinstance(pair, Iterable) or len(pair := tuple(pair)) != 2:
            raise LensError(f"{unit}s are (layer, {unit}) pairs, as in {unit}s=[(8, 6)], not {pair!r}")
        layer, number = pair
        check_range("a layer of this model", layer, 0, adapter.n_layers - 1)
        check_range(f"a {unit} of this model", number, 0, count - 1)
        checked.append((int(layer), int(number)))
    return list(dict.fromkeys(checked))
