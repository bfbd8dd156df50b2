"""The result of a sweep: every variant's effect on every example."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from lnf_lens.errors import LensError, check_choice
from lnf_lens.interventions.gap import Gap
from lnf_lens.interventions.heatmap import Heatmap
from lnf_lens.interventions.summary import normalised, summarise
from lnf_lens.jobs.store import encode_arrays, load_arrays, write_atomically
from lnf_lens.report import figures
from lnf_lens.report.display import Shown
from lnf_lens.statistics import Sample

EFFECTS_FILE = "effects.safetensors"
# These labels are shown only where they vary.
_PANELS = ("seed", "metric", "mode", "component", "position")
_MEASURES = ("clean", "intervened", "drop", "low", "high", "significant", "p_adjusted", "n_examples")
OUR_COLUMNS = {*_PANELS, "example", "layer", "head", *_MEASURES}
_ROWS_AT_ONCE = 200_000
# In a population, a smaller mean is float64's rounding.
_EXACT_ZERO = 1e-9


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Shown):
    """How much each edit changed a metric on each example. A positive drop means that the part supported the answer.

    >>> effects = ll.sweep_heads(lm, prompts, ["zero", "patch"])
    >>> effects.select(mode="patch").summary(normalize=True)

    `drop` is `clean − intervened`; under `kl` it is `intervened`. It is NaN where a prompt lacks the edited token.
    `variants` and `examples` label the arrays' axes. `plain_because` is None where the fast path ran, and `noise` is
    the most that rounding alone moved the first metric.
    """

    variants: pd.DataFrame
    examples: pd.DataFrame
    clean: Float[np.ndarray, "example variant"]
    intervened: Float[np.ndarray, "example variant"]
    population: bool = False
    plain_because: str | None = None
    noise: float = 0.0
    # How far rounding alone moves each variant's metric, on average.
    floor: Any = None
    # Examples with the same label are not independent.
    units: Any = None
    # For each variant, −1 where the metric grows with the damage, and otherwise 1.
    signs: Any = None
    # A `Gap` for each variant.
    gaps: Any = None
    # The longest prompt's tokens, which label a sweep over positions.
    tokens: list[str] | None = None

    def __post_init__(self) -> None:
        """Format 1 has none of the last five fields, and its noise is in nats or logits."""
        in_nats = ~self.variants["metric"].isin(["prob", "accuracy"])
        defaults = {
            "floor": lambda: np.where(in_nats, self.noise, 0.0),
            "units": lambda: pd.factorize(self.examples.get("group", self.examples.index), use_na_sentinel=False)[0],
            "signs": lambda: np.ones(len(self.variants), np.int8),
            "gaps": lambda: [Gap(None)] * len(self.variants),
        }
        for name, default in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default())

    @classmethod
    def join(cls, parts: Sequence["Effects"]) -> "Effects":
        """Sweeps of the same examples, side by side.

        >>> Effects.join([ll.sweep_heads(lm, prompts, layers=[0]), ll.sweep_heads(lm, prompts, layers=[5])])
        """
        return replace(
            parts[0],
            variants=pd.concat([part.variants for part in parts], ignore_index=True),
            clean=np.concatenate([part.clean for part in parts], axis=1),
            intervened=np.concatenate([part.intervened for part in parts], axis=1),
            plain_because=next((part.plain_because for part in parts if part.plain_because), None),
            noise=max(part.noise for part in parts),
            floor=np.concatenate([part.floor for part in parts]),
            signs=np.concatenate([part.signs for part in parts]),
            gaps=[gap for part in parts for gap in part.gaps],
        )

    @property
    def drop(self) -> Float[np.ndarray, "example variant"]:
        """The effect of each variant on each example."""
        return self.signs * (self.clean - self.intervened)

    @property
    def path(self) -> str:
        """Which path ran: fast or plain."""
        return "plain" if self.plain_because else "fast"

    @property
    def sample(self) -> Sample:
        """The examples as independent units, for intervals of your own."""
        return Sample(self.units, self.population)

    @property
    def _panels(self) -> list[str]:
        return [name for name in _PANELS if name in self.variants and self.variants[name].nunique() > 1]

    @property
    def _labels(self) -> pd.DataFrame:
        always_shown = [name for name in self.variants if name not in _PANELS]
        return self.variants[[*self._panels, *always_shown]]

    def select(self, **wanted: Any) -> "Effects":
        """The part with these labels. A list means any of them.

        >>> effects.select(mode="patch", tense="past", layer=[8, 9])
        """
        examples, variants = np.ones(len(self.examples), bool), np.ones(len(self.variants), bool)
        for name, value in wanted.items():
            check_choice("column", name, [*self.variants, *self.examples])
            column, kept = (self.variants[name], variants) if name in self.variants else (self.examples[name], examples)
            kept &= column.isin(value if isinstance(value, list) else [value]).to_numpy()
            if not kept.any():
                raise LensError(f"nothing has {name} {value!r}; there is {column.unique()[:10].tolist()}")
        return self._part(np.flatnonzero(examples), np.flatnonzero(variants))

    def _part(self, examples: Int[np.ndarray, " example"], variants: Int[np.ndarray, " variant"]) -> "Effects":
        return replace(
            self,
            examples=self.examples.iloc[examples],
            variants=self.variants.iloc[variants].reset_index(drop=True),
            clean=self.clean[np.ix_(examples, variants)],
            intervened=self.intervened[np.ix_(examples, variants)],
            floor=self.floor[variants],
            units=self.units[examples],
            signs=self.signs[variants],
            gaps=[self.gaps[variant] for variant in variants],
        )

    def frames(self) -> Iterator[pd.DataFrame]:
        """`to_frame` in pieces, for writing a large one.

        >>> for piece in effects.frames(): piece.to_csv("all.csv", mode="a", header=False)
        """
        labels, step = self._labels, max(1, _ROWS_AT_ONCE // len(self.variants))
        for start in range(0, len(self.examples), step):
            clean, intervened = self.clean[start : start + step], self.intervened[start : start + step]
            drop = self.signs * (clean - intervened)
            example, variant = np.nonzero(~np.isnan(drop))
            examples = self.examples.iloc[start + example]
            measures = {"clean": clean, "intervened": intervened, "drop": drop}
            columns = [
                pd.DataFrame({"example": examples.index}),
                labels.iloc[variant].reset_index(drop=True),
                pd.DataFrame({name: values[example, variant] for name, values in measures.items()}),
                examples.reset_index(drop=True),
            ]
            yield pd.concat(columns, axis=1)

    def to_frame(self) -> pd.DataFrame:
        """A row for each example and variant.

        >>> effects.to_frame().groupby(["layer", "head"])["drop"].median()
        """
        return pd.concat(self.frames(), ignore_index=True)

    def summary(self, by: str | None = None, normalize: bool = False) -> pd.DataFrame:
        """A row per variant, or per variant and value of the prompt table's column `by`.

        On sampled prompts, `low` and `high` are a 95% interval, and `p_adjusted` allows for testing every head (or
        every layer and position) of the same mode and metric. With `normalize`, the drop is a share of `gap`, the
        drop from the prompts to their counterfactuals.

        >>> effects.summary(by="tense", normalize=True)
        """
        if by is not None:
            check_choice("column", by, self.examples)
            values = self.examples[by].unique()
            parts = {value: self.select(**{by: value}).summary(normalize=normalize) for value in values}
            return pd.concat(parts, names=[by, None]).reset_index(by).reset_index(drop=True)
        if not normalize:
            return self._summary.copy()
        gaps = np.stack([gap.values()[self.examples.index] for gap in self.gaps], axis=1)
        shares = normalised(self.drop, gaps, self.floor, self.units, self.population)
        return self._summary.drop(columns=["clean", "intervened"]).assign(**shares)

    @cached_property
    def _summary(self) -> pd.DataFrame:
        tested_together = self.variants.groupby([name for name in ("seed", "metric", "mode") if name in self.variants])
        families = list(tested_together.indices.values())
        arrays = {"clean": self.clean, "intervened": self.intervened, "drop": self.drop}
        return self._labels.assign(**summarise(arrays, families, self.floor, self.units, self.population))

    def _ranked(self) -> pd.DataFrame:
        """The summary by size of drop, with whether each `is_real`: told from zero."""
        summary = self.summary()
        summary["is_real"] = summary["drop"].abs() > _EXACT_ZERO if self.population else summary["significant"]
        return summary.sort_values("drop", key=np.abs, ascending=False, kind="stable")

    def top(self, count: int = 5) -> pd.DataFrame:
        """The largest drops of each metric, mode, position and seed, by size, among those that can be told from zero.

        >>> effects.top(3)[["layer", "head", "drop"]]
        """
        ranked = self._ranked().query("is_real").drop(columns="is_real")
        return _first_of_each(ranked, Heatmap(self.variants, self._panels).families, count)

    def largest(self, count: int = 5) -> pd.DataFrame:
        """The largest drops of each heatmap, by size, whether or not they can be told from zero.

        >>> effects.largest(3)[["layer", "head", "drop", "significant"]]
        """
        heatmap, ranked = Heatmap(self.variants, self._panels), self._ranked().drop(columns="is_real")
        drawn = heatmap.drawn(ranked[ranked["drop"].abs() > _EXACT_ZERO])
        return _first_of_each(drawn, [name for name in self._panels if name in {*heatmap.panels, "seed"}], count)

    def plot(self, top: int = 5) -> figures.Figure:
        """A heatmap in which red supports the answer and blue suppresses it. Stars mark `largest(top)`.

        A star is gold where the effect can be told from zero, and hollow where it can't. A sweep over tokens is one
        heatmap of layer against token, in which a cell shows the largest of its heads or neurons.

        >>> effects.plot(top=3).show()
        """
        return self.plot_with_stars(self.largest(top).index)

    def plot_with_stars(self, rows: Iterable[int]) -> figures.Figure:
        """`plot`, with its stars on these rows of `summary()`."""
        ranked = self._ranked()
        metrics = self.variants["metric"].unique()
        label = f"drop in {metrics[0]}" if len(metrics) == 1 else "drop"
        if "layer" not in ranked or (self.variants["component"] == "set").any():
            names = self.variants.get("sender", self._labels.astype(str).agg(", ".join, axis=1))
            colour = "metric" if "sender" in ranked and len(metrics) > 1 else None
            return figures.bars(ranked.sort_index().assign(edit=names), "edit", "drop", label, colour)
        stars = ranked["is_real"].map({True: "filled", False: "hollow"}).where(ranked.index.isin(list(rows)))
        return Heatmap(self.variants, self._panels).draw(ranked.assign(star=stars), label, self.tokens)

    def _preview(self) -> tuple[str, pd.DataFrame]:
        path = "fast path" if self.path == "fast" else f"plain path, because {self.plain_because}"
        caption = f"Largest drops of {len(self.variants):,} on {len(self.examples):,} examples ({path})"
        return caption, self.summary().sort_values("drop", key=np.abs, ascending=False, kind="stable").head(10)

    def encode(self) -> bytes:
        """The bytes that `save` writes."""
        known_gaps = list(dict.fromkeys(gap for gap in self.gaps if gap.known is not None))
        number_of = {gap: number for number, gap in enumerate(known_gaps)}
        details = {
            "variants": self.variants.to_dict("list"),
            "examples": self.examples.to_dict("list"),
            "gaps": [number_of.get(gap) for gap in self.gaps],
            **{name: getattr(self, name) for name in ("population", "plain_because", "noise", "tokens")},
        }
        arrays = {name: getattr(self, name) for name in ("clean", "intervened", "floor", "units", "signs")}
        arrays["example"] = self.examples.index.to_numpy()
        arrays |= {f"gap {number}": gap.known for gap, number in number_of.items()}
        return encode_arrays("effects", arrays, details)

    def save(self, path: str | Path) -> None:
        """Write one file, which `ll.load` opens.

        >>> effects.save("effects.safetensors")
        """
        write_atomically(path, self.encode())

    @classmethod
    def load(cls, path: str | Path) -> "Effects":
        """Open a file that `save` wrote. `ll.load(path)` does the same."""
        arrays, details = load_arrays(path, "effects")
        examples = pd.DataFrame(details.pop("examples"), index=arrays.pop("example"))
        if "gaps" in details:
            gaps = {number: Gap(arrays.pop(f"gap {number}", None)) for number in set(details["gaps"])}
            details["gaps"] = [gaps[number] for number in details["gaps"]]
        return cls(pd.DataFrame(details.pop("variants")), examples, **(details | arrays))


def _first_of_each(ranked: pd.DataFrame, labels: list[str], count: int) -> pd.DataFrame:
    if not labels:
        return ranked.head(count)
    # Positions can be names and numbers together, which `groupby` can order and `sort_values` can't.
    first = ranked.groupby(labels).head(count)
    return first.iloc[first.groupby(labels).ngroup().argsort(kind="stable")]
