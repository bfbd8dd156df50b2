"""Several edits at once: any list of hooks, sets of heads, and the top k heads beside random sets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from lnf_lens.engine.batches import plan_batches
from lnf_lens.engine.edits import Head, check_heads, head_edits
from lnf_lens.engine.engine import Engine, Measured, check_finite
from lnf_lens.engine.metrics import Targets, choose_metrics
from lnf_lens.engine.own_hooks import OwnHooks
from lnf_lens.engine.plain import PlainRun
from lnf_lens.engine.recipe import RecipeHook, hooks_for_rows, recipes_in
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.interventions.effects import Effects
from lnf_lens.interventions.sweep import Names
from lnf_lens.jobs.job import Job
from lnf_lens.models.adapter import Hook, Model
from lnf_lens.prompts.prompts import Position, Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import Shown

_SET_MODES = ("zero", "mean", "patch", "edge", "edge_patch")
_ROUNDING_EXAMPLES = 4


def intervene(model: Model, prompts: Prompts, hooks: Sequence[Hook], metric: Names | None = None) -> Effects:
    """The joint effect of `hooks`, by ordinary forward passes.

    Our recipes run in batches. Your own hooks see all of `prompts.tokens` at once, followed by the answer's or the
    foil's tokens where those have several.
    """
    adapter, metrics = Engine(model, prompts).adapter, choose_metrics(prompts, metric)
    recipes = recipes_in(hooks)
    if any(not torch.equal(recipe.prompts.tokens, prompts.tokens) for recipe in recipes):
        raise LensError("these hooks were made for other prompts")
    whole_recipes = len(hooks) == sum(len(recipe.hooks()) for recipe in recipes)
    ours = whole_recipes and all(isinstance(hook, RecipeHook) for _, hook in hooks)
    batches = [batch.rows for batch in plan_batches(adapter, prompts, False)] if ours else [np.arange(len(prompts))]
    scores = []
    with adapter.inference():
        for rows in batches:
            batch = prompts.take(rows)
            own = OwnHooks(adapter, hooks_for_rows(hooks, torch.tensor(rows)) if ours else hooks)
            scores.append(PlainRun(adapter, batch).score_hooks([[], own.hooks], Targets.of(batch, metrics)))
            own.check()
    order = np.concatenate(batches).argsort()
    values = {name: torch.cat([score[name] for score in scores]).numpy()[order] for name in metrics}
    check_finite(values, adapter)
    clean, edited = ({name: value[:, part] for name, value in values.items()} for part in (0, slice(1, 2)))
    sample = prompts.take(range(min(len(prompts), _ROUNDING_EXAMPLES)))
    rounding = Engine(model, sample, fast=False).measure([()], metrics).rounding
    return Effects.of(Measured(clean, edited, {}, "hooks run as given", rounding), [{"edit": "all hooks"}], prompts)


def ablate_sets(
    model: Model,
    prompts: Prompts,
    sets: Mapping[str, Iterable[Head]],
    mode: str = "zero",
    metric: Names | None = None,
    *,
    position: Position = "last",
    job: Job | None = None,
) -> Effects:
    """Edit all the heads of each named set together."""
    check_choice("mode", mode, _SET_MODES)
    engine, metrics = Engine(model, prompts, job=job), choose_metrics(prompts, metric)
    checked = {name: check_heads(engine.adapter, heads) for name, heads in sets.items()}
    with engine.running("sets", sets=checked, mode=mode, metric=metrics, position=position):
        measured = engine.measure([head_edits(mode, heads, position) for heads in checked.values()], metrics)
    labels = [{"mode": mode, "set": name, "size": len(heads)} for name, heads in checked.items()]
    return Effects.of(measured, labels, prompts)


@dataclass(frozen=True, repr=False)
class Curve(Shown):
    """The top k heads edited together, and random sets of k heads."""

    effects: Effects

    def to_frame(self) -> pd.DataFrame:
        """A row for each k. `random_low` and `random_high` span the middle 95% of the random sets' drops."""
        summary = self.effects.summary()
        ranked = summary["set"].str.startswith("top")
        top = summary[ranked].set_index("size").filter(["clean", "intervened", "drop", "low", "high"])
        random = summary[~ranked].groupby("size")["drop"]
        as_large = (summary["drop"] >= summary["size"].map(top["drop"]))[~ranked].groupby(summary["size"]).sum()
        controls = {
            "random_drop": random.mean(),
            "random_low": random.quantile(0.025),
            "random_high": random.quantile(0.975),
            "p_random": (1 + as_large) / (1 + random.size()),
        }
        return top.assign(**controls).rename_axis("k").reset_index()

    def plot(self) -> figures.Figure:
        frame = self.to_frame()
        random = frame.filter(regex="^k$|^random_").rename(columns=lambda name: name.removeprefix("random_"))
        both = pd.concat([frame.assign(heads="top k"), random.assign(heads="random k")])
        return figures.lines(both, "k", "drop", f"drop in {self.effects.variants['metric'][0]}", "heads")


def ablation_curve(
    model: Model,
    prompts: Prompts,
    ranking: Effects | Iterable[Head],
    mode: str = "zero",
    metric: str | None = None,
    *,
    sizes: Iterable[int] | None = None,
    random_sets: int = 20,
    seed: int = 0,
    **options: Any,
) -> Curve:
    """The drop as the first k of `ranking` go together, for k in `sizes` (1 to 10 by default).

    `ranking` is a list of heads, or a sweep, whose largest drops come first. Rank on other prompts than these for an
    unbiased curve.
    """
    adapter = Engine(model, prompts).adapter
    if isinstance(ranking, Effects):
        summary = ranking.summary().sort_values("drop", ascending=False, kind="stable")
        if "head" not in summary or summary.duplicated(["layer", "head"]).any():
            raise LensError('rank by a sweep with one row a head; choose one, as in effects.select(mode="zero")')
        ranking = zip(summary["layer"], summary["head"], strict=True)
    ranked = check_heads(adapter, ranking)
    check_range("random_sets", random_sets, 1, 10_000)
    random, sets = np.random.default_rng(seed), {}
    for k in range(1, min(len(ranked), 10) + 1) if sizes is None else sizes:
        check_range("a size", k, 1, len(ranked))
        sets[f"top {k}"] = ranked[:k]
        for number in range(random_sets):
            drawn = random.choice(adapter.n_layers * adapter.n_heads, k, replace=False).tolist()
            sets[f"random {k}.{number}"] = [divmod(head, adapter.n_heads) for head in drawn]
    return Curve(ablate_sets(model, prompts, sets, mode, choose_metrics(prompts, metric)[0], **options))
