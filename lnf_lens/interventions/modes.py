"""From the modes, components and positions that users name to the engine's edits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from lnf_lens.choices import EDGE_MODES, LAYER_MODES
from lnf_lens.engine.baselines import COUNTERFACTUAL, ZERO, Mean
from lnf_lens.engine.edits import CutAttention, Edit, Replace
from lnf_lens.engine.parts import Head, check_layers, check_units
from lnf_lens.engine.sites import HEAD, SITES, Site, Tap
from lnf_lens.engine.write_hooks import writes_in
from lnf_lens.engine.writes import Variant
from lnf_lens.errors import LensError, check_choice
from lnf_lens.models.adapter import Adapter, Hook
from lnf_lens.prompts.positions import FromEnd, Position
from lnf_lens.prompts.prompts import Prompts

type Names = str | Sequence[str]
type Positions = Position | Sequence[Position]
type Layers = int | Iterable[int] | None
type Units = tuple[int, ...] | None


@dataclass(frozen=True)
class Modes:
    """What the modes draw on: the source of edges, and how means are taken."""

    source: Position = "source"
    reference: Prompts | None = None
    per_position: bool = False

    def check_used(self, modes: Iterable[str]) -> None:
        if "mean" not in modes and (self.reference is not None or self.per_position):
            raise LensError('reference and per_position are for the mode "mean", which was not chosen')

    def edit(self, mode: str, tap: Tap, units: Units) -> Edit:
        """`restore` is `patch` once the prompts and counterfactuals have been swapped."""
        check_choice("mode", mode, (*LAYER_MODES, *EDGE_MODES) if tap.site == HEAD else LAYER_MODES)
        if mode in EDGE_MODES:
            return CutAttention(tap, units, self.source, patch=mode == "edge_patch")
        if mode == "mean":
            return Replace(tap, units, Mean(self.reference, self.per_position))
        return Replace(tap, units, ZERO if mode == "zero" else COUNTERFACTUAL)


def site_named(component: str, unit: str | None) -> Site:
    """One of the sites with such units."""
    sites = {name: site for name, site in SITES.items() if site.unit == unit}
    check_choice("component", component, sites)
    return sites[component]


def by_layer(pairs: Iterable[tuple[int, int]]) -> dict[int, tuple[int, ...]]:
    units: dict[int, list[int]] = {}
    for layer, unit in pairs:
        units.setdefault(layer, []).append(unit)
    return {layer: tuple(chosen) for layer, chosen in units.items()}


def chosen_units(adapter: Adapter, site: Site, layers: Layers, units: Iterable[Any] | None) -> list[Head]:
    """`units` are (layer, number) pairs, or numbers to take in each of `layers`. By default, all of both."""
    name, count, in_layers = str(site.unit), site.unit_count(adapter), check_layers(adapter, layers)
    if not count or (name == "neuron" and not adapter.has_mlps):
        raise LensError(f"this model has no {name}s")
    if units is None:
        return list(product(in_layers, range(count)))
    if not isinstance(units, Iterable):
        raise LensError(f"{name}s is a list, as in {name}s=[(8, 6)], not {units!r}")
    wanted = list(units)
    if not any(isinstance(unit, Iterable) for unit in wanted):
        if isinstance(units, tuple) and len(units) == 2:
            raise LensError(f"write {name}s=[{units}] for that one {name}, or {name}s={wanted} for two in each layer")
        wanted = list(product(in_layers, wanted))
    chosen = [pair for pair in check_units(adapter, wanted, name, count) if pair[0] in in_layers]
    if not chosen:
        raise LensError(f"no {name} was chosen")
    return chosen


def listed(value: Any) -> list[Any]:
    values = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not values:
        raise LensError("an empty list leaves nothing to sweep")
    return list(dict.fromkeys(values))


def chosen_positions(prompts: Prompts, position: Positions) -> list[Position]:
    return [place for name in listed(position) for place in (_every_token(prompts) if name == "each" else [name])]


def _every_token(prompts: Prompts) -> list[Position]:
    """Prompts of different lengths line up at their ends."""
    sides = [prompts] if prompts.counterfactual is None else [prompts, prompts.counterfactual]
    lengths = torch.cat([side.lengths for side in sides])
    shortest, longest = int(lengths.min()), int(lengths.max())
    if shortest == longest:
        return list(range(longest))
    return [FromEnd(tokens) for tokens in range(longest, 0, -1)]


def recipe_writes(recipe: Sequence[Hook] | None, prompts: Prompts) -> Variant:
    """The writes of an argument that must be made of our recipes."""
    if recipe is None:
        return []
    writes = writes_in(recipe, prompts)
    if writes is None:
        raise LensError("this takes recipes from ll.hooks only; wrap a function of your own in hooks.transform")
    return writes
