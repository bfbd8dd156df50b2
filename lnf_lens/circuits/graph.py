"""Every path of a model, numbered.

Receivers that read one stream form a stage: a layer's queries, keys and values, its MLP, or the logits. A stage reads
the first so many senders, so its paths are a full table of receivers by senders. By position, each place has its own
copy of all the paths, and a path's number is `place × size + its number in the copy`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from lnf_lens.engine.parts import EMBEDDING, HEAD_INPUTS, Receiver, Sender
from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Adapter

Paths = Int[np.ndarray, " _path"]


class Stage(NamedTuple):
    """`kind` is "heads", "mlp" or "logits". It writes as the senders in `writes`."""

    kind: str
    layer: int
    receivers: tuple[Receiver, ...]
    sender_count: int
    writes: range
    first_path: int

    @property
    def paths(self) -> slice:
        return slice(self.first_path, self.first_path + len(self.receivers) * self.sender_count)


class Ends(NamedTuple):
    """Of some paths. `receiver` counts within its stage."""

    place: Paths
    stage: Paths
    receiver: Paths
    sender: Paths


@dataclass(frozen=True)
class Graph:
    n_layers: int
    n_heads: int
    d_model: int
    has_mlps: bool
    parallel: bool
    # Then one changed head rescales its whole layer.
    norm_after_attention: bool
    # The places that paths belong to, in the prompts' order. None where a path holds at every token.
    places: tuple[str, ...] | None = None

    @classmethod
    def of(cls, adapter: Adapter, places: Sequence[str] | None = None) -> "Graph":
        return cls(
            adapter.n_layers,
            adapter.n_heads,
            adapter.d_model,
            adapter.has_mlps,
            parallel=adapter.has_mlps and adapter.is_parallel(0),
            norm_after_attention=adapter.norms(0).after_attention is not None,
            places=None if places is None else tuple(places),
        )

    @cached_property
    def senders(self) -> list[Sender]:
        senders = [EMBEDDING]
        for layer in range(self.n_layers):
            senders += [Sender("head", layer, head) for head in range(self.n_heads)]
            senders += [Sender("mlp", layer)] if self.has_mlps else []
        return senders

    @cached_property
    def stages(self) -> list[Stage]:
        stages: list[Stage] = []

        def add(kind: str, layer: int, receivers: list[Receiver], sender_count: int, writers: int) -> None:
            first_path = stages[-1].paths.stop if stages else 0
            first_writer = stages[-1].writes.stop if stages else 1
            writes = range(first_writer, first_writer + writers)
            stages.append(Stage(kind, layer, tuple(receivers), sender_count, writes, first_path))

        for layer in range(self.n_layers):
            below = 1 + layer * (self.n_heads + self.has_mlps)
            inputs = [Receiver(name, layer, head) for name in HEAD_INPUTS for head in range(self.n_heads)]
            add("heads", layer, inputs, below, self.n_heads)
            if self.has_mlps:
                add("mlp", layer, [Receiver("mlp", layer)], below if self.parallel else below + self.n_heads, 1)
        add("logits", self.n_layers, [Receiver("logits", self.n_layers)], len(self.senders), 0)
        return stages

    @property
    def size(self) -> int:
        """The count of paths at one place."""
        return self.stages[-1].paths.stop

    @property
    def place_count(self) -> int:
        return 1 if self.places is None else len(self.places)

    @property
    def path_count(self) -> int:
        return self.place_count * self.size

    def ends(self, paths: Paths) -> Ends:
        place, within = np.divmod(paths, self.size)
        first_paths = np.array([stage.first_path for stage in self.stages])
        sender_counts = np.array([stage.sender_count for stage in self.stages])
        stage = np.searchsorted(first_paths, within, side="right") - 1
        receiver, sender = np.divmod(within - first_paths[stage], sender_counts[stage])
        return Ends(place, stage, receiver, sender)

    def frame(self, paths: Paths) -> pd.DataFrame:
        """The paths by name."""
        ends = self.ends(paths)
        receivers = [receiver.name for stage in self.stages for receiver in stage.receivers]
        first_receivers = np.cumsum([0, *(len(stage.receivers) for stage in self.stages)])
        columns = {
            "sender": np.array([sender.name for sender in self.senders], object)[ends.sender],
            "receiver": np.array(receivers, object)[first_receivers[ends.stage] + ends.receiver],
        }
        if self.places is not None:
            columns["position"] = np.array(self.places, object)[ends.place]
        return pd.DataFrame(columns)

    def numbers(self, frame: pd.DataFrame) -> Paths:
        """The inverse of `frame`."""
        senders = {sender.name: number for number, sender in enumerate(self.senders)}
        receivers = {r.name: (stage, k) for stage in self.stages for k, r in enumerate(stage.receivers)}
        places: Any = [0] * len(frame) if self.places is None else map(self.places.index, frame["position"])
        numbers = []
        for sender, receiver, place in zip(frame["sender"], frame["receiver"], places, strict=True):
            if sender not in senders or receiver not in receivers:
                raise LensError(f"this model has no {sender if sender not in senders else receiver}")
            stage, within = receivers[receiver]
            if senders[sender] >= stage.sender_count:
                raise LensError(f"in this model {sender} has no path into {receiver}")
            numbers.append(place * self.size + stage.first_path + within * stage.sender_count + senders[sender])
        return np.array(numbers, dtype=np.int64)

    def open_ends(self, kept: Paths, paths: Paths) -> Bool[np.ndarray, " path"]:
        """Which of `paths` could act, beside the `kept` ones: the embedding reaches it, and it reaches the logits."""
        ends = self.ends(kept)
        in_stage = [Ends(*(part[ends.stage == number] for part in ends)) for number in range(len(self.stages))]
        # Upward: which senders the embedding's change reaches.
        changed = np.zeros((self.place_count, len(self.senders)), bool)
        changed[:, 0] = True
        for stage, own in zip(self.stages, in_stage, strict=True):
            fed = np.zeros((self.place_count, len(stage.receivers)), bool)
            is_live = changed[own.place, own.sender]
            fed[own.place[is_live], own.receiver[is_live]] = True
            changed[:, stage.writes] = self._changed_by(stage, fed)

        # Downward: which senders the logits hear, and so which receivers matter.
        heard = np.zeros_like(changed)
        listens = np.zeros((len(self.stages), self.place_count, len(HEAD_INPUTS) * self.n_heads), bool)
        for number in reversed(range(len(self.stages))):
            stage, own = self.stages[number], in_stage[number]
            listens[number, :, : len(stage.receivers)] = self._needed_for(stage, heard[:, stage.writes])
            is_live = listens[number, own.place, own.receiver]
            heard[own.place[is_live], own.sender[is_live]] = True

        asked = self.ends(paths)
        return changed[asked.place, asked.sender] & listens[asked.stage, asked.place, asked.receiver]

    def without_dead_ends(self, paths: Paths) -> Paths:
        """The same circuit, as a function."""
        return paths[self.open_ends(paths, paths)]

    def _changed_by(self, stage: Stage, fed: Bool[np.ndarray, "place receiver"]) -> Bool[np.ndarray, "place writer"]:
        if stage.kind != "heads":
            return fed[:, : len(stage.writes)]
        query, key, value = np.split(fed, len(HEAD_INPUTS), axis=1)
        # Keys and values are read from other places too.
        return self._over_the_layer(query | (key | value).any(0))

    def _needed_for(self, stage: Stage, heard: Bool[np.ndarray, "place writer"]) -> Bool[np.ndarray, "place receiver"]:
        if stage.kind != "heads":
            return heard if stage.kind == "mlp" else np.ones((self.place_count, 1), bool)
        heard = self._over_the_layer(heard)
        anywhere = np.broadcast_to(heard.any(0), heard.shape)
        return np.concatenate([heard, anywhere, anywhere], axis=1)

    def _over_the_layer(self, heads: Bool[np.ndarray, "place head"]) -> Bool[np.ndarray, "place head"]:
        return np.broadcast_to(heads.any(1, keepdims=True), heads.shape) if self.norm_after_attention else heads
