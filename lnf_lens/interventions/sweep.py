"""Sweeps: one edit at a time, over heads, layers or neurons."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from lnf_lens import limits
from lnf_lens.engine.edits import Edit
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.metrics import Metrics, choose_metrics
from lnf_lens.engine.parts import Head, check_layers
from lnf_lens.engine.sites import NEURON, SITES, Site, Tap
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.interventions.effects import EFFECTS_FILE, Effects
from lnf_lens.interventions.measure import effects_of
from lnf_lens.interventions.modes import (
    Layers,
    Modes,
    Names,
    Positions,
    Units,
    by_layer,
    chosen_positions,
    chosen_units,
    listed,
    recipe_writes,
    site_named,
)
from lnf_lens.jobs.job import Job
from lnf_lens.models.adapter import Adapter, Hook, Model
from lnf_lens.prompts.positions import Position
from lnf_lens.prompts.prompts import Prompts

# A site, a layer, and the heads or neurons that are edited together.
_Part = tuple[Site, int, Units]


def sweep_heads(
    model: Model,
    prompts: Prompts,
    mode: Names = "zero",
    metric: Metrics = None,
    *,
    layers: Layers = None,
    heads: Iterable[Head] | Iterable[int] | None = None,
    position: Positions = "last",
    source: Position = "source",
    component: Names = "head",
    reference: Prompts | None = None,
    per_position: bool = False,
    given: Sequence[Hook] | None = None,
    fast: bool = True,
    job: Job | None = None,
) -> Effects:
    """The effect of editing each head in turn. `mode`, `metric`, `position` and `component` may be lists.

    >>> effects = ll.sweep_heads(lm, prompts, "patch", "logit_diff", layers=[8, 9])
    >>> effects.top(3)

    The `mode` says what the head's output z becomes:

    - zero: 0.
    - mean: its mean over the prompts, or over `reference`. `per_position` takes a mean for each token from the end.
    - patch: its value on the counterfactual.
    - restore: the counterfactual runs with this z taken from the prompt. `clean` is that run and `intervened` the
      unedited one, so the drop is what the head wins back.
    - edge: it loses what it reads from `source`. edge_patch takes that term from the counterfactual.

    `metric` is a name, or a function `f(logits, clean_logits, example)` that gives a number for each row.
    `component` "q", "k" or "v" edits that input instead of z; heads that share a key or a value are one row.
    With a recipe as `given`, every run is under it, the clean one too.
    """
    engine = Engine(model, prompts, fast, job, recipe_writes(given, prompts))
    sites = [site_named(name, "head") for name in listed(component)]
    parts = _parts(engine.adapter, sites, layers, heads)
    return _sweep(engine, parts, mode, metric, position, Modes(source, reference, per_position))


def sweep_layers(
    model: Model,
    prompts: Prompts,
    component: Names = "mlp",
    mode: Names = "patch",
    metric: Metrics = None,
    *,
    layers: Layers = None,
    position: Positions = "last",
    reference: Prompts | None = None,
    per_position: bool = False,
    given: Sequence[Hook] | None = None,
    fast: bool = True,
    job: Job | None = None,
) -> Effects:
    """The effect of editing each layer's "mlp" output, "attn" output, input ("resid") or output ("resid_post").

    `position="each"` tries every token. The other arguments are those of `sweep_heads`.

    >>> ll.sweep_layers(lm, prompts.with_noise("source"), "resid", "restore", position="each").plot()
    """
    engine = Engine(model, prompts, fast, job, recipe_writes(given, prompts))
    sites = [site_named(name, None) for name in listed(component)]
    parts = _parts(engine.adapter, sites, layers)
    return _sweep(engine, parts, mode, metric, position, Modes(reference=reference, per_position=per_position))


def sweep_neurons(
    model: Model,
    prompts: Prompts,
    mode: Names = "zero",
    metric: Metrics = None,
    *,
    layers: Layers = None,
    neurons: Iterable[tuple[int, int]] | Iterable[int] | None = None,
    position: Positions = "last",
    reference: Prompts | None = None,
    per_position: bool = False,
    given: Sequence[Hook] | None = None,
    fast: bool = True,
    job: Job | None = None,
) -> Effects:
    """The effect of editing each neuron, an input of an MLP's down projection, in turn.

    Give `neurons` as (layer, neuron) pairs, or `layers` for all of theirs. The rest is as in `sweep_heads`.

    >>> ll.sweep_neurons(lm, prompts, "patch", layers=[10]).top(5)
    """
    engine = Engine(model, prompts, fast, job, recipe_writes(given, prompts))
    parts = _parts(engine.adapter, [NEURON], layers, neurons)
    return _sweep(engine, parts, mode, metric, position, Modes(reference=reference, per_position=per_position))


def sweep_components(
    engine: Engine, component: Names, mode: Names, metric: Metrics, layers: Layers, position: Positions, modes: Modes
) -> Effects:
    """Whichever of the three sweeps suits each component."""
    names = listed(component)
    for name in names:
        check_choice("component", name, SITES)
    if NEURON.component in names and len(names) > 1:
        raise LensError("neurons are swept apart from other components")
    return _sweep(
        engine, _parts(engine.adapter, [SITES[name] for name in names], layers), mode, metric, position, modes
    )


def _parts(adapter: Adapter, sites: Sequence[Site], layers: Layers, units: Iterable[Any] | None = None) -> list[_Part]:
    in_layers, parts = check_layers(adapter, layers), list[_Part]()
    units = list(units) if isinstance(units, Iterator) else units
    for site in sites:
        if site.unit is None:
            parts += [(site, layer, None) for layer in in_layers]
            continue
        chosen = chosen_units(adapter, site, in_layers, units)
        for of_one_layer in by_layer(chosen).values():
            # This refuses a part of the heads that share a key or a value.
            site.indices(adapter, of_one_layer)
        parts += dict.fromkeys((site, layer, site.sharing(adapter, unit)) for layer, unit in chosen)
    return parts


def _sweep(
    engine: Engine, parts: list[_Part], mode: Names, metric: Metrics, position: Positions, modes: Modes
) -> Effects:
    prompts, names = engine.prompts, listed(mode)
    modes.check_used(names)
    positions = chosen_positions(prompts, position)
    check_range("examples × variants", len(prompts) * len(names) * len(positions) * len(parts), 1, limits.EFFECTS)
    sites = dict.fromkeys(site for site, _, _ in parts)
    forward: list[Edit] = []
    restoring: list[Edit] = []
    for name, site, place in product(names, sites, positions):
        edits, edited_prompts = (restoring, prompts.paired()) if name == "restore" else (forward, prompts)
        if edited_prompts.has(place).any():
            edits += [modes.edit(name, Tap(site, layer, place), units) for at, layer, units in parts if at == site]
    return run_sweep(engine, forward, metric, restoring)


def run_sweep(engine: Engine, edits: Sequence[Edit], metric: Metrics, restoring: Sequence[Edit] = ()) -> Effects:
    """Each edit alone. Those in `restoring` act on the counterfactual, and take their values from the prompt."""
    metrics = choose_metrics(engine.prompts, metric)
    labels = [edit.label() for edit in edits]
    restored_labels = [edit.label() | {"mode": "restore"} for edit in restoring]
    settings = _distinct_values([*labels, *restored_labels]) | {"metric": [each.name for each in metrics]}
    with engine.running("sweep", (edits, restoring, metrics), **settings) as whole_run:
        parts = []
        if edits:
            parts.append(effects_of(engine, [[edit] for edit in edits], labels, metrics))
        if restoring:
            parts.append(effects_of(engine, [[edit] for edit in restoring], restored_labels, metrics, restoring=True))
        effects = Effects.join(parts)
        engine.job.note(path=effects.path, plain_because=effects.plain_because, no_op_noise=effects.noise)
        if whole_run:
            engine.job.write(EFFECTS_FILE, effects.encode)
    return effects


def _distinct_values(labels: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """What `run.json` says of a sweep. Its fingerprint covers the rest."""
    names = [name for name in ("mode", "component", "position", "layer") if name in labels[0]]
    return {name: list(dict.fromkeys(label.get(name) for label in labels)) for name in names}
