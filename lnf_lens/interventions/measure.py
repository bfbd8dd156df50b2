"""From the engine's measurements to `Effects`."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int
from scipy import sparse
from scipy.sparse import csgraph

from lnf_lens.engine.edits import WHOLE_LAYER, Variants
from lnf_lens.engine.engine import Engine, Measured
from lnf_lens.engine.metrics import Metric
from lnf_lens.engine.writes import Variant
from lnf_lens.errors import LensError
from lnf_lens.interventions.effects import OUR_COLUMNS, Effects
from lnf_lens.interventions.gap import Gap
from lnf_lens.jobs.store import Arrays
from lnf_lens.prompts.prompts import Prompts

Labels = Sequence[dict[str, Any]]
# A model is as it was if its clean scores have moved by less than this share, or this many times its rounding.
_SAME_SHARE, _SAME_NOISE = 1e-3, 20


def effects_of(
    engine: Engine, variants: Variants, labels: Labels, metrics: Sequence[Metric], restoring: bool = False
) -> Effects:
    """Measure each variant, which has one dictionary of labels."""
    if not restoring:
        return as_effects(engine, engine.measure(variants, metrics), labels)
    measured = engine.on(engine.prompts.swapped()).measure(variants, metrics, restoring=True)
    effects = as_effects(engine, measured, labels)
    # The swapped run starts from the counterfactual and is repaired, so its two ends are the other way round.
    gaps = {name: Gap(-values) for name, values in _gaps(measured).items()}
    by_variant = [gaps[name] for name in effects.variants["metric"]]
    return replace(effects, clean=effects.intervened, intervened=effects.clean, gaps=by_variant)


def as_effects(engine: Engine, measured: Measured, labels: Labels) -> Effects:
    prompts, names = engine.prompts, [metric.name for metric in measured.metrics]
    variants = pd.DataFrame([{"metric": name, **label} for name in names for label in labels])
    if "head" in variants:
        variants["head"] = variants["head"].fillna(WHOLE_LAYER).astype(int)
    gaps = _gaps_by_metric(engine, measured)
    has_several_positions = "position" in variants and variants["position"].nunique() > 1
    return Effects(
        variants=variants,
        examples=_carried_columns(prompts, variants.columns),
        clean=np.stack([measured.clean[name] for name in names], axis=1).repeat(len(labels), axis=1),
        intervened=np.concatenate([measured.values[name] for name in names], axis=1),
        population=prompts.population,
        plain_because=measured.plain_because,
        noise=float(measured.rounding[names[0]].max()),
        floor=np.repeat([measured.rounding[name].mean(dtype=float) for name in names], len(labels)),
        units=independent_units(prompts),
        signs=np.repeat([metric.sign for metric in measured.metrics], len(labels)).astype(np.int8),
        gaps=[gaps[name] for name in variants["metric"]],
        tokens=prompts.own_words(int(prompts.lengths.argmax())) if has_several_positions else None,
    )


def _gaps(measured: Measured) -> Arrays:
    assert measured.counterfactual is not None
    return {m.name: m.sign * (measured.clean[m.name] - measured.counterfactual[m.name]) for m in measured.metrics}


def _gaps_by_metric(engine: Engine, measured: Measured) -> dict[str, Gap]:
    if measured.counterfactual is not None:
        return {name: Gap(values) for name, values in _gaps(measured).items()}
    # The counterfactuals cost a pass of their own, so they run only if asked for. A result must not keep a model alive.
    model = weakref.ref(engine.adapter.model)
    later = cache(
        partial(_measure_gaps, model, engine.prompts, engine.given, replace(measured, values={}, observed={}))
    )
    return {metric.name: Gap(None, partial(_one_gap, later, metric.name)) for metric in measured.metrics}


def _one_gap(measure: Any, name: str) -> np.ndarray:
    return measure()[name]


def _measure_gaps(model: weakref.ref, prompts: Prompts, given: Variant, earlier: Measured) -> Arrays:
    if prompts.counterfactual is None:
        raise LensError("normalize needs a second prompt for each example; add a column 'counterfactual'")
    if model() is None:
        raise LensError("normalize needs the counterfactuals' scores, and the model is gone; sweep again")
    engine = Engine(model(), prompts, fast=earlier.plain_because is None, given=given)
    measured = engine.measure([], earlier.metrics, with_counterfactual=True)
    for name, clean in measured.clean.items():
        tolerance = _SAME_SHARE * np.abs(clean).max() + _SAME_NOISE * earlier.rounding[name].max()
        if np.abs(clean - earlier.clean[name]).max() > tolerance:
            raise LensError("normalize needs the counterfactuals' scores, and the model has changed; sweep again")
    return _gaps(measured)


def _carried_columns(prompts: Prompts, labels: Iterable[str]) -> pd.DataFrame:
    """The prompt table's other columns. One whose name we use, here or in any result, gets the prefix `data_`."""
    columns = pd.DataFrame(index=range(len(prompts))) if prompts.columns is None else prompts.columns
    for name in sorted({*OUR_COLUMNS, *labels} & set(columns)):
        free = f"data_{name}"
        while free in columns:
            free = f"data_{free}"
        columns = columns.rename(columns={name: free})
    return columns


def independent_units(prompts: Prompts) -> Int[np.ndarray, " example"]:
    """A label for each example, shared by the rows of one `group`, one prompt, or one minimal pair."""
    rows = np.arange(len(prompts))
    if prompts.population:
        return rows
    links = [pd.factorize(np.array(prompts.keys, dtype=object))[0]]
    if prompts.counterfactual is not None:
        unordered_pairs = [frozenset(pair) for pair in zip(prompts.keys, prompts.counterfactual.keys, strict=True)]
        links.append(pd.factorize(np.array(unordered_pairs, dtype=object))[0])
    if prompts.columns is not None and "group" in prompts.columns:
        links.append(pd.factorize(prompts.columns["group"], use_na_sentinel=False)[0])
    return _joined_labels(links)


def _joined_labels(labellings: Sequence[Int[np.ndarray, " example"]]) -> Int[np.ndarray, " example"]:
    """One label for all the rows that any chain of these, each numbered from 0, connects."""
    rows = np.arange(len(labellings[0]))
    # Each row is joined to the first row that has its label.
    first_alike = np.concatenate([np.unique(labels, return_index=True)[1][labels] for labels in labellings])
    joins = (np.ones(len(first_alike)), (np.tile(rows, len(labellings)), first_alike))
    return csgraph.connected_components(sparse.coo_array(joins, (len(rows), len(rows))), directed=False)[1]
