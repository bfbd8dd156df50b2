"""The result of a sweep: every variant's effect on every example."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse import csgraph

from lnf_lens.engine.engine import Measured
from lnf_lens.errors import LensError, check_choice
from lnf_lens.jobs.store import encode_arrays, load_arrays, write_atomically
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import Shown
from lnf_lens.statistics import CONFIDENCE, Sample

# The head of a row that is about a whole layer's attention, MLP or residual stream.
WHOLE_LAYER = -1
_PANELS = ("seed", "metric", "mode", "component", "position")
_OURS = {
    *_PANELS,
    "example",
    "layer",
    "head",
    "clean",
    "intervened",
    "drop",
    "low",
    "high",
    "significant",
    "p_adjusted",
    "n_examples",
}
_ROWS_AT_ONCE = 200_000


def carried_columns(prompts: Prompts, labels: Iterable[str]) -> pd.DataFrame:
    """The prompt table's other columns. One whose name we use, here or in any result, gets the prefix `data_`."""
    columns = pd.DataFrame(index=range(len(prompts))) if prompts.columns is None else prompts.columns
    for name in sorted({*_OURS, *labels} & set(columns)):
        free = f"data_{name}"
        while free in columns:
            free = f"data_{free}"
        columns = columns.rename(columns={name: free})
    return columns


def independent_units(prompts: Prompts) -> Int[np.ndarray, " example"]:
    """A label for each example, shared by the rows of one `group`, and by rows with the same prompt and answer."""
    rows = np.arange(len(prompts))
    content = np.column_stack([prompts.right_padded_ids, prompts.lengths, prompts.answers])
    links = [np.unique(content, axis=0, return_inverse=True)[1]]
    if prompts.columns is not None and "group" in prompts.columns:
        links.append(pd.factorize(prompts.columns["group"], use_na_sentinel=False)[0])
    first_alike = np.concatenate([np.unique(labels, return_index=True)[1][labels] for labels in links])
    graph = sparse.coo_array((np.ones(len(first_alike)), (np.tile(rows, len(links)), first_alike)), (len(rows),) * 2)
    return csgraph.connected_components(graph, directed=False)[1]


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Shown):
    """`drop = clean − intervened`, so a positive drop means that the edited part supported the answer.

    `variants` and `examples` label the two axes. `plain_because` is None where the fast path ran. `noise` is the most
    that rounding alone moved the first metric, and `floor` how far it moved each variant's metric on average. Examples
    with the same label in `units` are not independent. A drop is NaN where the prompt lacks the edited token.
    """

    variants: pd.DataFrame
    examples: pd.DataFrame
    clean: Float[np.ndarray, "example variant"]
    intervened: Float[np.ndarray, "example variant"]
    population: bool = False
    plain_because: str | None = None
    noise: float = 0.0
    floor: Float[np.ndarray, " variant"] = None  # type: ignore[assignment]
    units: Int[np.ndarray, " example"] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        # Format 1 has neither of these, and its noise is in nats or logits.
        if self.floor is None:
            in_nats = ~self.variants["metric"].isin(["prob", "accuracy"])
            object.__setattr__(self, "floor", np.where(in_nats, self.noise, 0.0))
        if self.units is None:
            groups = self.examples.get("group", self.examples.index)
            object.__setattr__(self, "units", pd.factorize(groups, use_na_sentinel=False)[0])

    @classmethod
    def of(cls, measured: Measured, labels: Sequence[dict[str, Any]], prompts: Prompts) -> "Effects":
        """The measurements, with one dictionary of labels for each variant."""
        return cls(
            variants=pd.DataFrame([{"metric": metric, **label} for metric in measured.values for label in labels]),
            examples=carried_columns(prompts, labels[0]),
            clean=np.stack(list(measured.clean.values()), axis=1).repeat(len(labels), axis=1),
            intervened=np.concatenate(list(measured.values.values()), axis=1),
            population=prompts.population,
            plain_because=measured.plain_because,
            noise=float(next(iter(measured.rounding.values())).max()),
            floor=np.repeat([moves.mean(dtype=float) for moves in measured.rounding.values()], len(labels)),
            units=np.arange(len(prompts)) if prompts.population else independent_units(prompts),
        )

    @classmethod
    def join(cls, parts: Sequence["Effects"]) -> "Effects":
        """Sweeps of the same examples, side by side."""
        return replace(
            parts[0],
            variants=pd.concat([part.variants for part in parts], ignore_index=True),
            clean=np.concatenate([part.clean for part in parts], axis=1),
            intervened=np.concatenate([part.intervened for part in parts], axis=1),
            plain_because=next((part.plain_because for part in parts if part.plain_because), None),
            noise=max(part.noise for part in parts),
            floor=np.concatenate([part.floor for part in parts]),
        )

    @property
    def drop(self) -> Float[np.ndarray, "example variant"]:
        return self.clean - self.intervened

    @property
    def path(self) -> str:
        return "plain" if self.plain_because else "fast"

    @property
    def sample(self) -> Sample:
        return Sample(self.units, self.population)

    @property
    def _panels(self) -> list[str]:
        return [name for name in _PANELS if name in self.variants and self.variants[name].nunique() > 1]

    @property
    def _labels(self) -> pd.DataFrame:
        return self.variants[[*self._panels, *(name for name in self.variants if name not in _PANELS)]]

    def select(self, **wanted: Any) -> "Effects":
        """The part with these labels, as in `select(mode="patch", tense="past")`. A list means any of them."""
        kept = [np.ones(len(self.examples), bool), np.ones(len(self.variants), bool)]
        for name, value in wanted.items():
            check_choice("column", name, [*self.variants, *self.examples])
            axis = int(name in self.variants)
            column = (self.examples, self.variants)[axis][name]
            kept[axis] &= column.isin(value if isinstance(value, list) else [value]).to_numpy()
            if not kept[axis].any():
                raise LensError(f"nothing has {name} {value!r}; there is {column.unique()[:10].tolist()}")
        return self._part(np.flatnonzero(kept[0]), np.flatnonzero(kept[1]))

    def _part(self, examples: Int[np.ndarray, " example"], variants: Int[np.ndarray, " variant"]) -> "Effects":
        return replace(
            self,
            examples=self.examples.iloc[examples],
            variants=self.variants.iloc[variants].reset_index(drop=True),
            clean=self.clean[np.ix_(examples, variants)],
            intervened=self.intervened[np.ix_(examples, variants)],
            floor=self.floor[variants],
            units=self.units[examples],
        )

    def frames(self) -> Iterator[pd.DataFrame]:
        """`to_frame` in pieces, for writing a large one."""
        labels, step = self._labels, max(1, _ROWS_AT_ONCE // len(self.variants))
        for start in range(0, len(self.examples), step):
            rows = slice(start, start + step)
            examples = self.examples[rows].iloc[np.arange(len(self.clean[rows])).repeat(len(labels))]
            clean, intervened = self.clean[rows].ravel(), self.intervened[rows].ravel()
            columns = [
                pd.DataFrame({"example": examples.index}),
                labels.iloc[np.tile(np.arange(len(labels)), len(self.clean[rows]))].reset_index(drop=True),
                pd.DataFrame({"clean": clean, "intervened": intervened, "drop": clean - intervened}),
                examples.reset_index(drop=True),
            ]
            yield pd.concat(columns, axis=1)[~np.isnan(clean - intervened)]

    def to_frame(self) -> pd.DataFrame:
        """A row for each example and variant."""
        return pd.concat(self.frames(), ignore_index=True)

    def summary(self, by: str | None = None) -> pd.DataFrame:
        """A row per variant, or per variant and value of the prompt table's column `by`.

        On sampled prompts, `low` and `high` are a 95% bootstrap interval, and `p_adjusted` allows for testing every
        head (or every layer and position) of the same mode and metric.
        """
        if by is not None:
            check_choice("column", by, self.examples)
            parts = {value: self.select(**{by: value}).summary() for value in self.examples[by].unique()}
            return pd.concat(parts, names=[by, None]).reset_index(by).reset_index(drop=True)
        return self._summary.copy()

    @cached_property
    def _summary(self) -> pd.DataFrame:
        measured = ~np.isnan(self.drop)
        if measured.all():
            return self._summary_of_complete(families=1)
        # A token far from the end is in the long prompts only, so each set of examples is summarised alone.
        example_sets, set_of_variant = np.unique(measured, axis=1, return_inverse=True)
        parts = []
        for number, examples in enumerate(example_sets.T):
            variants = np.flatnonzero(set_of_variant == number)
            part = self._part(np.flatnonzero(examples), variants)
            summary = part._summary_of_complete(families=example_sets.shape[1]) if examples.any() else part._labels
            parts.append(summary.drop(columns=part._labels.columns).set_axis(variants))
        summary = self._labels.join(pd.concat(parts)).assign(n_examples=measured.sum(0))
        return summary.assign(significant=summary["significant"].eq(True)) if "significant" in summary else summary

    def _summary_of_complete(self, families: int) -> pd.DataFrame:
        """These variants are one of so many `families` that are tested apart, and that share the 5% equally."""
        sample, drop = self.sample, self.drop
        mean, low, high = sample.interval(drop)
        means = {name: getattr(self, name).mean(0, dtype=float) for name in ("clean", "intervened")}
        frame = self._labels.assign(**means, drop=mean)
        if self.population:
            return frame
        tested_together = self.variants.groupby([name for name in ("seed", "metric", "mode") if name in self.variants])
        p = np.ones(len(frame))
        for columns in tested_together.indices.values():
            p[columns] = np.minimum(families * sample.adjusted_p(drop[:, columns]), 1)
        significant = (p <= 1 - CONFIDENCE) & (np.abs(mean) > self.floor)
        return frame.assign(low=low, high=high, p_adjusted=p, significant=significant)

    def top(self, count: int = 5) -> pd.DataFrame:
        """The largest drops of each panel, by size, among those that can be told from zero."""
        summary = self.summary()
        real = summary[summary["drop"].abs() > 1e-9 if self.population else summary["significant"]]
        ranked = real.sort_values("drop", key=np.abs, ascending=False, kind="stable")
        apart = self._apart(keep="seed")
        return ranked.groupby(apart).head(count).sort_values(apart, kind="stable") if apart else ranked.head(count)

    def _apart(self, keep: str = "") -> list[str]:
        """The labels that tell one heatmap from another. A layer's MLP is drawn beside its heads."""
        drawn = {*self._axes, "component" if "head" in self.variants else ""} - {keep}
        return [name for name in self._panels if name not in drawn]

    @property
    def _axes(self) -> tuple[str, str]:
        if "head" not in self.variants:
            return "position", "layer"
        return "head", "seed" if "seed" in self._panels else "layer"

    def plot(self, top: int = 5) -> figures.Figure:
        """Red supports the answer and blue suppresses it. Gold stars mark `top(top)`."""
        summary = self.summary()
        metrics = self.variants["metric"].unique()
        label = f"drop in {metrics[0]}" if len(metrics) == 1 else "drop"
        if "layer" not in summary:
            return figures.bars(
                summary.assign(edit=self._labels.astype(str).agg(", ".join, axis=1)), "edit", "drop", label
            )
        x, y = self._axes
        summary = summary.assign(star=summary.index.isin(self.top(top).index), **{x: self.variants[x]})
        if x == "head":
            names = self.variants["component"].str.upper()
            summary["head"] = summary["head"].astype(object).where(summary["head"] != WHOLE_LAYER, names)
        panels = self._apart() or ["mode"]
        return figures.heatmaps(summary.assign(mode=self.variants["mode"]), x, y, "drop", label, panels)

    def _preview(self) -> tuple[str, pd.DataFrame]:
        path = "fast path" if self.path == "fast" else f"plain path, because {self.plain_because}"
        caption = f"Largest drops of {len(self.variants):,} on {len(self.examples):,} examples ({path})"
        return caption, self.summary().sort_values("drop", key=np.abs, ascending=False, kind="stable").head(10)

    def encode(self) -> bytes:
        details = {
            "variants": self.variants.to_dict("list"),
            "examples": self.examples.to_dict("list"),
            **{name: getattr(self, name) for name in ("population", "plain_because", "noise")},
        }
        arrays = {"clean": self.clean, "intervened": self.intervened, "example": self.examples.index.to_numpy()}
        arrays |= {"floor": self.floor, "units": self.units}
        return encode_arrays("effects", arrays, details)

    def save(self, path: str | Path) -> None:
        write_atomically(path, self.encode())

    @classmethod
    def load(cls, path: str | Path) -> "Effects":
        arrays, details = load_arrays(path, "effects")
        examples = pd.DataFrame(details.pop("examples"), index=arrays.pop("example"))
        return cls(pd.DataFrame(details.pop("variants")), examples, **arrays, **details)
