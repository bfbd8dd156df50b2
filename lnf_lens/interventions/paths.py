"""A sweep over the direct paths into some receivers."""

from collections.abc import Iterable, Sequence
from itertools import product
from numbers import Integral
from typing import Any

from lnf_lens.engine.additive import check_additive
from lnf_lens.engine.changes import Add
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.metrics import Metrics
from lnf_lens.engine.parts import (
    EMBEDDING,
    HEAD_INPUTS,
    Head,
    Receiver,
    Sender,
    all_senders,
    parse_receiver,
    parse_sender,
)
from lnf_lens.engine.paths import PatchPaths
from lnf_lens.engine.sites import HEAD
from lnf_lens.errors import LensError
from lnf_lens.interventions.effects import Effects
from lnf_lens.interventions.modes import recipe_writes
from lnf_lens.interventions.sweep import run_sweep
from lnf_lens.jobs.job import Job
from lnf_lens.models.adapter import Adapter, Hook, Model
from lnf_lens.prompts.positions import Position
from lnf_lens.prompts.prompts import Prompts

type Part = str | Head
type Parts = Part | Sequence[Part]


def sweep_paths(
    model: Model,
    prompts: Prompts,
    head: Parts,
    into: str = "q",
    metric: Metrics = None,
    *,
    senders: Sequence[Parts] | None = None,
    position: Position = "last",
    sender_position: Position | None = None,
    given: Sequence[Hook] | None = None,
    fast: bool = True,
    job: Job | None = None,
) -> Effects:
    """The effect of patching the direct path from each earlier part into a receiver, and no other path.

    >>> ll.sweep_paths(lm, prompts, "logits")
    >>> ll.sweep_paths(lm, prompts, [(9, 6), (9, 9)], "q", senders=["embed", "MLP0", ["L8H6", "L8H10"]])

    `head` is the receiver: "logits", an MLP ("MLP9"), a head, whose input `into` is "q", "k" or "v", or a list of
    those, which are patched together. `senders` default to every earlier head and MLP, and to the embedding too
    unless the receiver is one (layer, head) pair. A list among them is patched together. MLP rows have head −1.

    A sender takes its counterfactual value at `sender_position`: by default the source for keys and values, and
    otherwise `position`. A receiving head feels it only at `position`.
    """
    engine = Engine(model, prompts, fast, job, recipe_writes(given, prompts))
    adapter = engine.adapter
    receivers = tuple(dict.fromkeys(parse_receiver(adapter, part, into) for part in _listed(head)))
    if not _only_reads_hooked_heads(adapter, receivers):
        check_additive(adapter, "path patching")
    if sender_position is None:
        sender_position = _default_position(receivers, position)
    if senders is not None:
        named = [senders] if _is_one_part(senders) else _listed(senders)
        groups = [tuple(dict.fromkeys(parse_sender(adapter, part) for part in _listed(each))) for each in named]
        _check_upstream(adapter, [sender for group in groups for sender in group], receivers)
    else:
        upstream = [sender for sender in all_senders(adapter) if any(sender.reaches(r, adapter) for r in receivers)]
        if _is_one_part(head) and not isinstance(head, str) and upstream != [EMBEDDING]:
            upstream.remove(EMBEDDING)
        groups = [(sender,) for sender in upstream]
    _check_unblocked(engine, [sender for group in groups for sender in group], receivers, sender_position)
    return run_sweep(engine, [PatchPaths(group, receivers, sender_position, position) for group in groups], metric)


def _only_reads_hooked_heads(adapter: Adapter, receivers: Sequence[Receiver]) -> bool:
    """Paths into heads are right under a user's hooks on z, since those act before each reading of z."""
    into_heads = all(receiver.input in HEAD_INPUTS for receiver in receivers)
    return into_heads and adapter.has_own_hooks and adapter.only_hooked_at(HEAD.hook)


def _is_one_part(parts: Any) -> bool:
    if isinstance(parts, str) or not isinstance(parts, Iterable):
        return True
    return any(isinstance(item, Integral) for item in parts)


def _listed(parts: Any) -> list[Any]:
    listed = [parts] if _is_one_part(parts) else list(parts)
    if not listed:
        raise LensError("an empty list names no sender or receiver")
    return listed


def _default_position(receivers: Sequence[Receiver], position: Position) -> Position:
    defaults = {"source" if receiver.input in ("k", "v") else position for receiver in receivers}
    if len(defaults) > 1:
        raise LensError("these receivers read at different positions; give sender_position")
    return defaults.pop()


def _check_unblocked(
    engine: Engine, senders: Sequence[Sender], receivers: Sequence[Receiver], position: Position
) -> None:
    """A direct path runs along the stream. An added vector leaves it whole, and other edits of the stream don't."""
    for write in engine.given:
        depth = write.tap.blocks_below
        # An edit of the first block's input is part of the embedding.
        if not depth or isinstance(write.change, Add) or not write.meets(engine.prompts, position):
            continue
        for sender, receiver in product(senders, receivers):
            if sender.layer < depth <= receiver.layer:
                raise LensError(
                    f"the given recipe overwrites the stream between {sender.name} and {receiver.name}, so no direct "
                    "path is left; choose senders above that edit"
                )


def _check_upstream(adapter: Adapter, senders: Iterable[Sender], receivers: Sequence[Receiver]) -> None:
    for sender in senders:
        if not any(sender.reaches(receiver, adapter) for receiver in receivers):
            raise LensError(f"{sender.name} has no path into {', '.join(receiver.name for receiver in receivers)}")
