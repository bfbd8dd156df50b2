"""Sweeps: one edit at a time, over heads, over layers and positions, or over the paths into one head."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from lnf_lens.choices import HEAD_MODES, LAYER_MODES
from lnf_lens.digest import digest
from lnf_lens.engine.edits import Edit, Head, Receiver, check_heads, check_layers, layer_edit
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.metrics import choose_metrics
from lnf_lens.errors import LensError, check_choice
from lnf_lens.interventions.effects import WHOLE_LAYER, Effects
from lnf_lens.jobs.job import Job
from lnf_lens.models.adapter import Adapter, Model
from lnf_lens.prompts.prompts import FromEnd, Position, Prompts

EFFECTS_FILE = "effects.safetensors"

Names = str | Sequence[str]
Positions = Position | Sequence[Position]
Layers = int | Iterable[int] | None


def sweep_heads(
    model: Model,
    prompts: Prompts,
    mode: Names = "zero",
    metric: Names | None = None,
    *,
    layers: Layers = None,
    heads: Iterable[Head] | None = None,
    position: Positions = "last",
    source: Position = "source",
    fast: bool = True,
    job: Job | None = None,
) -> Effects:
    """Edit each head's output z in turn. `mode`, `metric` and `position` may be lists, which share one pass.

    zero: z becomes 0. mean: its mean over the prompts. patch: its value on the counterfactual. edge: it loses what it
    reads from `source`. edge_patch: that term is taken from the counterfactual. restore: the counterfactual runs
    with this z taken from the prompt; `clean` is that run and `intervened` the unedited one, so the drop is what the
    head wins back.
    """
    engine = Engine(model, prompts, fast, job)
    edits = [
        Edit(name, "head", layer, (head,), place, source)
        for name, place, (layer, head) in product(
            _choices("mode", mode, HEAD_MODES),
            _positions(prompts, position),
            chosen_heads(engine.adapter, layers, heads),
        )
    ]
    return run_sweep(engine, edits, metric)


def sweep_layers(
    model: Model,
    prompts: Prompts,
    component: Names = "mlp",
    mode: Names = "patch",
    metric: Names | None = None,
    *,
    layers: Layers = None,
    position: Positions = "last",
    fast: bool = True,
    job: Job | None = None,
) -> Effects:
    """Edit each layer's "mlp" output, "attn" output or "resid" input in turn. `position="each"` tries every token."""
    engine = Engine(model, prompts, fast, job)
    edits = [
        layer_edit(name, part, layer, place)
        for name, part, place, layer in product(
            _choices("mode", mode, LAYER_MODES),
            _listed(component),
            _positions(prompts, position),
            check_layers(engine.adapter, layers),
        )
    ]
    return run_sweep(engine, edits, metric)


def sweep_paths(
    model: Model,
    prompts: Prompts,
    head: Head,
    into: str = "q",
    metric: Names | None = None,
    *,
    position: Position = "last",
    sender_position: Position | None = None,
    fast: bool = True,
    job: Job | None = None,
) -> Effects:
    """Patch the direct path from each earlier head and MLP into `head`'s "q", "k" or "v".

    The sender takes its counterfactual value at `sender_position` (by default `position` for the query, and the
    source for keys and values). Only the receiver's z at `position` feels it. MLP rows have head −1.
    """
    check_choice("input of a head", into, "qkv")
    engine = Engine(model, prompts, fast, job)
    receiver = Receiver(*check_heads(engine.adapter, [head])[0], into, position)
    if receiver.layer == 0:
        raise LensError("nothing lies upstream of a head in layer 0")
    if sender_position is None:
        sender_position = position if into == "q" else "source"
    prompts.marks(position)
    senders: list[tuple[str, Any]] = [("head", (sender,)) for sender in range(engine.adapter.n_heads)]
    senders += [("mlp", None)] * (not model.cfg.attn_only)
    edits = [
        Edit("path", component, layer, heads, sender_position, receiver=receiver)
        for layer in range(receiver.layer)
        for component, heads in senders
    ]
    return run_sweep(engine, edits, metric)


def run_sweep(engine: Engine, edits: list[Edit], metric: Names | None) -> Effects:
    prompts, metrics = engine.prompts, choose_metrics(engine.prompts, metric)
    forward = [edit for edit in edits if edit.mode != "restore" and prompts.has(edit.position).any()]
    restoring = [edit for edit in edits if edit.mode == "restore" and prompts.paired().has(edit.position).any()]
    sides = [(engine, forward)] if forward else []
    if restoring:
        swapped = Engine(engine.adapter.model, prompts.swapped(), engine.plain_because is None, engine.job)
        sides.append((swapped, restoring))
    settings = {name: list(dict.fromkeys(getattr(edit, name) for edit in edits)) for name in vars(edits[0])}
    with engine.running("sweep", metric=metrics, edits=digest(repr(edits)), **settings) as whole:
        parts = []
        for side, own in sides:
            variants = [[replace(edit, mode="patch") if own is restoring else edit] for edit in own]
            part = Effects.of(side.measure(variants, metrics), labels_of(own), prompts)
            parts.append(replace(part, clean=part.intervened, intervened=part.clean) if own is restoring else part)
        effects = Effects.join(parts)
        engine.job.note(path=effects.path, plain_because=effects.plain_because, no_op_noise=effects.noise)
        if whole:
            engine.job.write(EFFECTS_FILE, effects.encode)
    return effects


def labels_of(edits: Sequence[Edit]) -> list[dict[str, Any]]:
    any_heads = any(edit.heads for edit in edits)
    return [
        {
            "mode": edit.mode,
            "component": edit.component,
            "position": _position_label(edit.position),
            "layer": edit.layer,
        }
        | ({"head": edit.heads[0] if edit.heads else WHOLE_LAYER} if any_heads else {})
        for edit in edits
    ]


def _position_label(position: Position) -> str | int:
    return -position.tokens if isinstance(position, FromEnd) else position


def chosen_heads(adapter: Adapter, layers: Layers, heads: Iterable[Head] | None) -> list[Head]:
    """`heads` are (layer, head) pairs, or head numbers to take in each of `layers`."""
    wanted: list[Any] = list(range(adapter.n_heads) if heads is None else heads)
    in_layers = check_layers(adapter, layers)
    if all(not isinstance(head, Iterable) for head in wanted):
        if isinstance(heads, tuple) and len(heads) == 2:
            raise LensError(f"write heads=[{heads}] for that one head, or heads={list(heads)} for two in each layer")
        wanted = list(product(in_layers, wanted))
    chosen = [head for head in check_heads(adapter, wanted) if head[0] in in_layers]
    if not chosen:
        raise LensError("no head was chosen")
    return chosen


def _listed(value: Any) -> list[Any]:
    listed = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not listed:
        raise LensError("an empty list leaves nothing to sweep")
    return list(dict.fromkeys(listed))


def _choices(what: str, value: Names, choices: Sequence[str]) -> list[str]:
    names = _listed(value)
    for name in names:
        check_choice(what, name, choices)
    return names


def _positions(prompts: Prompts, position: Positions) -> list[Position]:
    return [place for name in _listed(position) for place in (_every_token(prompts) if name == "each" else [name])]


def _every_token(prompts: Prompts) -> list[Position]:
    """Prompts of different lengths line up at their ends."""
    sides = [prompts] if prompts.counterfactual is None else [prompts, prompts.counterfactual]
    lengths = torch.cat([side.lengths for side in sides])
    shortest, longest = int(lengths.min()), int(lengths.max())
    if shortest == longest:
        return list(range(longest))
    return [FromEnd(tokens) for tokens in range(longest, 0, -1)]
