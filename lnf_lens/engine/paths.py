"""Path patching: some receivers read some senders' counterfactual writes, and nothing else does.

A receiver's input is the stream of this very run, with each patched sender's write exchanged. So receivers are taken in
order, and a later one feels what happened to an earlier one.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens.engine.baselines import COUNTERFACTUAL
from lnf_lens.engine.batch_run import BatchRun
from lnf_lens.engine.changes import Add, Set
from lnf_lens.engine.edits import WHOLE_LAYER, Edit, Need, Supplies, Variants, position_label
from lnf_lens.engine.layout import Readings, aligned
from lnf_lens.engine.parts import HEAD_INPUTS, Receiver, Sender
from lnf_lens.engine.sites import ATTENTION, HEAD, MLP, NEURON, RESID, RESID_POST, SITES, Tap
from lnf_lens.engine.writes import Variant, Write
from lnf_lens.errors import LensError
from lnf_lens.prompts.positions import Position

Stream = Float[Tensor, "example token d_model"]


@dataclass(frozen=True)
class PatchPaths(Edit):
    """The senders take their counterfactual values at `sender_position`. A receiving head feels it at `position`."""

    senders: tuple[Sender, ...]
    receivers: tuple[Receiver, ...]
    sender_position: Position
    position: Position

    def taps(self) -> Iterable[Tap]:
        return [Tap(RESID, 0, self.sender_position), Tap(RESID, 0, self.position)]

    def needs(self) -> Iterable[Need]:
        return [Need(COUNTERFACTUAL, _tap_of(sender, self.sender_position)) for sender in self.senders]

    def writes(self, supplies: Supplies) -> Variant:
        return []

    @classmethod
    def finish(cls, variants: Variants, writes: list[Variant], supplies: Supplies, batch: BatchRun) -> None:
        # The paths of all the edits in a variant are joined, and all variants take each stage together.
        stages: dict[_Stage, dict[int, _Inputs]] = defaultdict(lambda: defaultdict(lambda: defaultdict(set)))
        for number, variant in enumerate(variants):
            edits = [edit for edit in variant if isinstance(edit, PatchPaths)]
            if len({(edit.sender_position, edit.position) for edit in edits}) > 1:
                raise LensError("paths that are patched together need the same positions")
            for edit, receiver in [(each, receiver) for each in edits for receiver in each.receivers]:
                if senders := {sender for sender in edit.senders if sender.reaches(receiver, supplies.adapter)}:
                    stage = _Stage(receiver.layer, receiver.input == "mlp", edit.sender_position, edit.position)
                    stages[stage][number][receiver] |= senders
        for stage in sorted(stages, key=lambda stage: (stage.layer, stage.is_mlp)):
            _StageRun(stage, stages[stage], writes, supplies, batch).add_writes()

    def label(self) -> dict[str, Any]:
        name = " + ".join(sender.name for sender in self.senders)
        label = {"mode": "path", "component": "set", "position": position_label(self.sender_position)}
        if len(self.senders) > 1:
            return label | {"layer": WHOLE_LAYER, "head": WHOLE_LAYER, "sender": name}
        (sender,) = self.senders
        return label | {"component": sender.component, "layer": sender.layer, "head": sender.head, "sender": name}


def _tap_of(sender: Sender, position: Position) -> Tap:
    if sender.component == "embed":
        return Tap(RESID, 0, position)
    return Tap(SITES[sender.component], sender.layer, position)


class _Stage(NamedTuple):
    """The receivers that read one stream: a layer's heads, its MLP, or the logits."""

    layer: int
    is_mlp: bool
    sender_position: Position
    position: Position


# One variant's patched senders, by receiver.
_Inputs = dict[Receiver, set[Sender]]


class _StageRun:
    def __init__(
        self, stage: _Stage, inputs: dict[int, _Inputs], writes: list[Variant], supplies: Supplies, batch: BatchRun
    ) -> None:
        self._stage, self._inputs, self._writes, self._supplies, self._batch = stage, inputs, writes, supplies, batch
        self._adapter = supplies.adapter
        self._readings = self._read()

    def add_writes(self) -> None:
        if self._stage.layer == self._adapter.n_layers:
            self._into_logits()
        elif self._stage.is_mlp:
            self._into_mlp()
        else:
            self._into_heads()

    def _here(self, site: Any) -> Tap:
        return Tap(site, self._stage.layer, self._stage.sender_position)

    def _stream_taps(self) -> list[Tap]:
        """The activations whose sum the receivers read. The logits' stream is changed as it passes, unread."""
        if self._stage.layer == self._adapter.n_layers:
            return []
        follows_attention = self._stage.is_mlp and not self._adapter.is_parallel(self._stage.layer)
        return [self._here(RESID), self._here(ATTENTION)] if follows_attention else [self._here(RESID)]

    def _read(self) -> dict[int, Readings]:
        """Each variant's stream and senders, under its writes so far. What lies below those is the clean run's."""
        clean_taps: dict[Tap, None] = {}
        variants_by_taps = defaultdict(list)
        for number, inputs in self._inputs.items():
            senders = set().union(*inputs.values())
            taps = {*self._stream_taps(), *(_tap_of(sender, self._stage.sender_position) for sender in senders)}
            lowest = min((write.tap.layer for write in self._writes[number]), default=self._adapter.n_layers)
            clean_taps |= dict.fromkeys(tap for tap in taps if tap.layer < lowest)
            variants_by_taps[frozenset(tap for tap in taps if tap.layer >= lowest)].append(number)
        clean, readings = self._batch.read(list(clean_taps)), {}
        for changed_taps, numbers in variants_by_taps.items():
            changed = self._batch.read_under(list(changed_taps), [self._writes[number] for number in numbers])
            for place, number in enumerate(numbers):
                readings[number] = clean | {tap: values[:, place] for tap, values in changed.items()}
        return readings

    def _change(self, number: int, senders: Iterable[Sender]) -> Stream:
        """How the stream moves when these senders are patched."""
        heads_by_tap = defaultdict(list)
        for sender in sorted(senders):
            heads_by_tap[_tap_of(sender, self._stage.sender_position)].append(sender.head)
        changes = []
        for tap, heads in heads_by_tap.items():
            own = self._readings[number][tap]
            other = aligned(self._supplies.values[Need(COUNTERFACTUAL, tap)], own.shape[1])
            if tap.site == HEAD:
                patched = own.clone()
                patched[:, :, heads] = other[:, :, heads]
                outputs = self._adapter.attention_output(tap.layer, torch.cat([patched, own])).chunk(2)
                other, own = (self._batch.under_standing(tap._replace(site=ATTENTION), each) for each in outputs)
            changes.append((other - own).to(self._adapter.device))
        return torch.stack(changes).sum(0)

    def _patched_stream(self, number: int, senders: Iterable[Sender]) -> Stream:
        # On the plain path, a block's input is read before it leaves the device of the block below.
        device = self._adapter.block_device(self._stage.layer)
        stream = torch.stack([self._readings[number][tap].to(device) for tap in self._stream_taps()]).sum(0)
        return stream + self._change(number, senders).to(device)

    def _into_logits(self) -> None:
        tap = Tap(RESID_POST, self._adapter.n_layers - 1, self._stage.sender_position)
        for number, inputs in self._inputs.items():
            (senders,) = inputs.values()
            self._writes[number].append(Write(tap, Add(self._change(number, senders), tap.position)))

    def _into_mlp(self) -> None:
        tap = self._here(MLP)
        for number, inputs in self._inputs.items():
            (senders,) = inputs.values()
            with self._batch.standing_inside(self._here(NEURON)):
                output = self._adapter.mlp_output(tap.layer, self._patched_stream(number, senders))
            output = self._batch.under_standing(tap, output)
            self._writes[number].append(Write(tap, Set(output, tap.position)))

    def _into_heads(self) -> None:
        """Recompute each receiver's z with its inputs changed, and patch that z alone.

        Patching the input itself would reach every head that shares its keys, its values or a norm.
        """
        trials, owners = [], []
        for number, inputs in self._inputs.items():
            for senders_by_input, heads in _heads_with_the_same_inputs(inputs).items():
                altered = [self._altered(number, name, senders) for name, senders in senders_by_input if senders]
                trials.append([*self._writes[number], *altered])
                owners.append((number, heads))
        tap = Tap(HEAD, self._stage.layer, self._stage.position)
        z = self._batch.read_under([tap], trials)[tap]
        for (number, heads), own in zip(owners, z.unbind(1), strict=True):
            self._writes[number].append(Write(tap, Set(own, tap.position), tuple(heads)))

    def _altered(self, number: int, name: str, senders: Iterable[Sender]) -> Write:
        tap = self._here(SITES[name])
        values = self._adapter.project(tap.layer, name, self._patched_stream(number, senders))
        return Write(tap, Set(self._batch.under_standing(tap, values), tap.position))


def _heads_with_the_same_inputs(inputs: _Inputs) -> dict[tuple[tuple[str, frozenset[Sender]], ...], list[int]]:
    heads = defaultdict(list)
    for layer, head in sorted({(receiver.layer, receiver.head) for receiver in inputs}):
        senders = tuple((name, frozenset(inputs.get(Receiver(name, layer, head), ()))) for name in HEAD_INPUTS)
        heads[senders].append(head)
    return heads
