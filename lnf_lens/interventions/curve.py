"""The top k heads edited together, beside random sets of k heads."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from lnf_lens.engine.metrics import MetricLike, choose_metric
from lnf_lens.engine.parts import Head, check_heads
from lnf_lens.errors import LensError, check_range
from lnf_lens.interventions.effects import Effects
from lnf_lens.interventions.joint import ablate_sets
from lnf_lens.models.adapt import adapt
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import Shown


@dataclass(frozen=True, repr=False)
class Curve(Shown):
    """The top k heads edited together, and random sets of k heads.

    >>> ll.ablation_curve(lm, prompts, effects, "patch").to_frame()
    """

    effects: Effects

    def to_frame(self) -> pd.DataFrame:
        """A row for each k. `random_low` and `random_high` span the middle 95% of the random sets' drops.

        `p_random` is the share of the random sets, with the top k among them, whose drop is as large.
        """
        summary = self.effects.summary()
        ranked = summary["set"].str.startswith("top")
        top = summary[ranked].set_index("size").filter(["clean", "intervened", "drop", "low", "high"])
        random = summary[~ranked].groupby("size")["drop"]
        reaches_top = summary["drop"] >= summary["size"].map(top["drop"])
        as_large = reaches_top[~ranked].groupby(summary["size"]).sum()
        controls = {
            "random_drop": random.mean(),
            "random_low": random.quantile(0.025),
            "random_high": random.quantile(0.975),
            "p_random": (1 + as_large) / (1 + random.size()),
        }
        return top.assign(**controls).rename_axis("k").reset_index()

    def plot(self) -> figures.Figure:
        """Both drops against k, with their intervals."""
        frame = self.to_frame()
        random = frame.filter(regex="^k$|^random_").rename(columns=lambda name: name.removeprefix("random_"))
        both = pd.concat([frame.assign(heads="top k"), random.assign(heads="random k")])
        return figures.lines(both, "k", "drop", f"drop in {self.effects.variants['metric'][0]}", "heads")


def ablation_curve(
    model: Model,
    prompts: Prompts,
    ranking: Effects | Iterable[Head],
    mode: str = "zero",
    metric: MetricLike | None = None,
    *,
    sizes: Iterable[int] | None = None,
    random_sets: int = 20,
    seed: int = 0,
    **options: Any,
) -> Curve:
    """The drop as the first k of `ranking` go together, for k in `sizes` (1 to 10 by default).

    `ranking` is a list of heads, or a sweep, whose largest drops come first. Rank on other prompts than these for an
    unbiased curve. `options` are those of `ablate_sets`.

    >>> ll.ablation_curve(lm, prompts, ll.sweep_heads(lm, others, "patch"), "patch", sizes=[1, 2, 4]).plot()
    """
    adapter = adapt(model)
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
    effects = ablate_sets(model, prompts, sets, mode, choose_metric(prompts, metric), **options)
    # A random set that is the top k itself must tie with it, though its place in a batch changes its rounding.
    first_column: dict[frozenset[Head], int] = {}
    columns = [first_column.setdefault(frozenset(heads), column) for column, heads in enumerate(sets.values())]
    return Curve(replace(effects, intervened=effects.intervened[:, columns]))
