"""Hook recipes: lists for `model.run_with_hooks(prompts.tokens, attention_mask=prompts.mask, fwd_hooks=...)`.

>>> recipe = ll.hooks.zero(lm, prompts, heads=[(9, 9)]) + ll.hooks.patch(lm, prompts, component="mlp", layers=[0])
>>> ll.intervene(lm, prompts, recipe)

Add lists to apply several at once. A recipe acts on `heads` (their output, or the `component` "q", "k" or "v"), on
`neurons`, or on the `component` "attn", "mlp", "resid" (a block's input) or "resid_post" of `layers`. Under `generate`
it acts at its named `position` only, unless `every_step=True`. Gradients flow through every recipe.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor

from lnf_lens.engine.baselines import Mean
from lnf_lens.engine.changes import Add
from lnf_lens.engine.edits import Edit, Replace, Resolved, Transform
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.parts import Head, check_heads, check_layers, check_units
from lnf_lens.engine.sites import HEAD, NEURON, SITES, Tap
from lnf_lens.engine.write_hooks import WriteHooks
from lnf_lens.engine.writes import Write
from lnf_lens.errors import LensError, check_choice
from lnf_lens.interventions.modes import Modes, Positions, Units, by_layer, chosen_units, listed
from lnf_lens.models.adapter import Adapter, Hook, Model
from lnf_lens.prompts.positions import Outside, Position
from lnf_lens.prompts.prompts import Prompts

__all__ = ["add", "edge", "keep_only", "mean", "patch", "transform", "zero"]

type Heads = Iterable[Head] | None


class Options(TypedDict, total=False):
    position: Position
    component: str
    layers: int | Iterable[int]
    neurons: Iterable[tuple[int, int]]
    every_step: bool


def zero(model: Model, prompts: Prompts, heads: Heads = None, **options: Unpack[Options]) -> list[Hook]:
    """Set the output to 0. This also removes whatever is written on every prompt alike.

    >>> ll.hooks.zero(lm, prompts, heads=[(9, 9), (9, 6)], position="all")
    """
    return _recipe(model, prompts, lambda tap, units: Modes().edit("zero", tap, units), heads, **options)


def mean(
    model: Model,
    prompts: Prompts,
    heads: Heads = None,
    *,
    reference: Prompts | None = None,
    per_position: bool = False,
    **options: Unpack[Options],
) -> list[Hook]:
    """Set the output to its mean at that position, over the prompts or over `reference`.

    `per_position` takes a mean for each token of the position, counted from its end.

    >>> ll.hooks.mean(lm, prompts, heads=[(9, 9)], reference=others, position="all", per_position=True)
    """
    modes = Modes(reference=reference, per_position=per_position)
    return _recipe(model, prompts, lambda tap, units: modes.edit("mean", tap, units), heads, **options)


def patch(model: Model, prompts: Prompts, heads: Heads = None, **options: Unpack[Options]) -> list[Hook]:
    """Set the output to its value on the counterfactual prompt, at the position of the same name.

    >>> ll.hooks.patch(lm, prompts, component="mlp", layers=[0, 1], position="source")
    """
    return _recipe(model, prompts, lambda tap, units: Modes().edit("patch", tap, units), heads, **options)


def edge(
    model: Model,
    prompts: Prompts,
    heads: Iterable[Head],
    *,
    position: Position = "last",
    source: Position = "source",
    patch: bool = False,
    every_step: bool = False,
) -> list[Hook]:
    """Remove what the heads read from `source`, with no renormalising. `patch` puts the counterfactual's in.

    >>> ll.hooks.edge(lm, prompts, heads=[(8, 6)], source="source")
    """
    prompts.counts(source)
    mode, modes = "edge_patch" if patch else "edge", Modes(source)
    return _recipe(
        model, prompts, lambda tap, units: modes.edit(mode, tap, units), heads, position=position, every_step=every_step
    )


def transform(
    model: Model, prompts: Prompts, change: Callable[..., Tensor], heads: Heads = None, **options: Unpack[Options]
) -> list[Hook]:
    """Set the output to `change(old, example)`: `old` has a row for each edited token, and `example` says whose.

    >>> ll.hooks.transform(lm, prompts, lambda old, example: 2 * old, heads=[(8, 6)])
    """
    return _recipe(model, prompts, lambda tap, units: Transform(tap, units, change), heads, **options)


def add(
    model: Model, prompts: Prompts, vector: Tensor | np.ndarray, heads: Heads = None, **options: Unpack[Options]
) -> list[Hook]:
    """Add `vector` at each token of the position: one for all the examples, or a row for each.

    It is as wide as the stream, as one head, or as an MLP's neurons. With `layers`, the component defaults to "resid".
    The recipe holds the tensor itself, so it follows a vector that is being trained.

    >>> ll.hooks.add(lm, prompts, direction, component="resid", layers=[6], position="source")
    """
    engine = Engine(model, prompts)
    try:
        vector = vector if isinstance(vector, Tensor) else torch.tensor(np.asarray(vector))
    except (TypeError, ValueError) as error:
        raise LensError(f"the vector to add must be a tensor or an array, not a {type(vector).__name__}") from error
    if not vector.isfinite().all():
        raise LensError("the vector to add holds NaN or an infinity")
    if heads is None and "neurons" not in options:
        options.setdefault("component", "resid")

    def edit(tap: Tap, units: Units) -> Edit:
        adapter, site = engine.adapter, tap.site
        width = {"head": adapter.d_head, "neuron": adapter.d_mlp, None: adapter.d_model}[site.unit]
        if vector.shape not in ((width,), (1, width), (len(prompts), width)):
            shapes = f"[{width}] or [{len(prompts)}, {width}]"
            raise LensError(f"a vector for {site.component!r} has the shape {shapes}, not {list(vector.shape)}")
        values = vector.reshape(-1, 1, 1, width) if site.unit == "head" else vector.reshape(-1, 1, width)
        return Resolved([Write(tap, Add(values), None if units is None else site.indices(adapter, units))])

    return _recipe(model, prompts, edit, heads, **options)


def keep_only(
    model: Model,
    prompts: Prompts,
    heads: Mapping[Head, Positions] | Iterable[Head],
    *,
    reference: Prompts | None = None,
) -> list[Hook]:
    """Keep these heads at their positions, and mean-ablate every other head and position. The MLPs stay.

    Each token takes its own mean, counted from the prompt's end, over the prompts or over `reference`. A list of heads
    keeps them at all positions.

    >>> ll.hooks.keep_only(lm, prompts, {(9, 9): "last", (3, 0): ["source", "last"]}, reference=others)
    """
    engine = Engine(model, prompts)
    adapter, by_position = engine.adapter, Mean(reference, per_position=True)
    wanted = heads.items() if isinstance(heads, Mapping) else [(head, "all") for head in heads]
    kept = {check_heads(adapter, [head])[0]: tuple(listed(positions)) for head, positions in wanted}
    ablated: dict[Tap, list[int]] = {}
    for layer, head in chosen_units(adapter, HEAD, None, None):
        position = Outside(kept[layer, head]) if (layer, head) in kept else "all"
        ablated.setdefault(Tap(HEAD, layer, position), []).append(head)
    edits = [Replace(tap, tuple(units), by_position, span="all") for tap, units in ablated.items()]
    return WriteHooks(adapter, prompts, engine.resolve(edits)).hooks()


def _recipe(
    model: Model,
    prompts: Prompts,
    edit: Callable[[Tap, Units], Edit],
    heads: Heads,
    *,
    position: Position = "last",
    component: str | None = None,
    layers: int | Iterable[int] | None = None,
    neurons: Iterable[tuple[int, int]] | None = None,
    every_step: bool = False,
) -> list[Hook]:
    engine = Engine(model, prompts)
    component = component or ("head" if neurons is None else "neuron")
    check_choice("component", component, SITES)
    units = _units_by_layer(engine.adapter, component, heads, neurons, layers)
    edits: Sequence[Edit] = [edit(Tap(SITES[component], layer, position), chosen) for layer, chosen in units.items()]
    writes = [write._replace(onward=every_step) for write in engine.resolve(edits)]
    return WriteHooks(engine.adapter, prompts, writes).hooks()


def _units_by_layer(
    adapter: Adapter,
    component: str,
    heads: Heads,
    neurons: Iterable[tuple[int, int]] | None,
    layers: int | Iterable[int] | None,
) -> Mapping[int, Units]:
    site = SITES[component]
    only_one = sum(choice is not None for choice in (heads, neurons, layers)) == 1
    if only_one and heads is not None and site.unit == "head":
        return by_layer(check_heads(adapter, heads))
    if only_one and neurons is not None and site == NEURON:
        return by_layer(check_units(adapter, neurons, "neuron", adapter.d_mlp))
    if only_one and layers is not None:
        return dict.fromkeys(check_layers(adapter, layers))
    raise LensError('give either heads=[(layer, head), ...], neurons=, or layers= with a component such as "mlp"')
