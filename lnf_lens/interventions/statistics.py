"""Intervals and tests for means over examples, with related examples resampled together."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import sparse, special

CONFIDENCE = 0.95
RESAMPLES = 2000
_BLOCK = 2**22

Values = Float[np.ndarray, "example column"]
Columns = Float[np.ndarray, " column"]


class Sample:
    """The examples behind some values. Those with the same label in `groups` are one unit.

    A population's means are exact, so its intervals have no width. One unit gives no interval (NaN).
    """

    def __init__(self, groups: np.ndarray | pd.Series, population: bool = False) -> None:
        self._codes, labels = pd.factorize(np.asarray(groups), use_na_sentinel=False)
        self.units, self.population = len(labels), population

    @classmethod
    def of(cls, columns: pd.DataFrame, population: bool = False) -> "Sample":
        return cls(columns["group"] if "group" in columns else np.arange(len(columns)), population)

    def _sums(self, values: Values) -> Float[np.ndarray, "unit column"]:
        examples = np.arange(len(self._codes))
        return sparse.csr_array((np.ones(len(examples)), (self._codes, examples))) @ np.asarray(values, float)

    def _blocks(self) -> Iterator[tuple[np.random.Generator, int]]:
        random, size = np.random.default_rng(0), max(1, _BLOCK // self.units)
        return ((random, min(size, RESAMPLES - done)) for done in range(0, RESAMPLES, size))

    def resampled_means(self, values: Values) -> Float[np.ndarray, "resample column"]:
        """Every call draws the same resamples, so that results from separate calls are paired."""
        sums = self._sums(np.column_stack([values, np.ones(len(values))]))
        chances = np.full(self.units, 1 / self.units)
        totals = np.concatenate(
            [random.multinomial(self.units, chances, size) @ sums for random, size in self._blocks()]
        )
        return totals[:, :-1] / totals[:, -1:]

    def percentiles(self, resampled: Float[np.ndarray, "resample column"]) -> tuple[Columns, Columns]:
        """Percentiles widened as Student's t would widen them, since plain ones are too narrow on small samples."""
        t = special.stdtrit(self.units - 1, (1 - CONFIDENCE) / 2)
        tail = special.ndtr(t * np.sqrt(self.units / (self.units - 1)))
        low, high = np.quantile(resampled, [tail, 1 - tail], axis=0)
        return low, high

    def interval(self, values: Values) -> tuple[Columns, Columns, Columns]:
        """The mean, and the ends of its bootstrap interval."""
        mean = np.mean(values, axis=0, dtype=float)
        if self.population or self.units < 2:
            return (mean, mean, mean) if self.population else (mean, mean * np.nan, mean * np.nan)
        return mean, *self.percentiles(self.resampled_means(values))

    def ratio(self, above: Values, below: Values, noise: float = 0.0) -> tuple[Columns, Columns, Columns]:
        """The ratio of two means with its paired interval; NaN where the mean below can't be told from zero."""
        mean, low, high = self.interval(below)
        defined = ((low > 0) | (high < 0) | (self.units < 2)) & (np.abs(mean) > noise)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = np.mean(above, axis=0, dtype=float) / mean
            if self.population or self.units < 2:
                low = high = ratio if self.population else ratio * np.nan
            else:
                low, high = self.percentiles(self.resampled_means(above) / self.resampled_means(below))
        ratio, low, high = np.where(defined, [ratio, low, high], np.nan)
        return ratio, low, high

    def adjusted_p(self, values: Values) -> Columns:
        """p-values for "this column's mean is zero", corrected for testing every column.

        Westfall and Young's max-T, by flipping the sign of whole units. It is exact where a column with no effect is
        symmetric about zero, and allows for any dependence between columns.
        """
        sums = self._sums(values)
        scaled = sums / np.maximum(np.linalg.norm(sums, axis=0), np.finfo(float).tiny)
        flips = (random.choice([-1.0, 1.0], (size, self.units)) for random, size in self._blocks())
        largest = np.concatenate([np.abs(signs @ scaled).max(1) for signs in flips])
        return (1 + (largest[:, None] >= np.abs(scaled.sum(0)) - 1e-9).sum(0)) / (1 + RESAMPLES)


def proportion(share: float, units: int) -> tuple[float, float, float]:
    """A share with Wilson's interval, which keeps its width at 0 and at 1. `units` counts what is independent."""
    spread = special.ndtri((1 + CONFIDENCE) / 2) ** 2 / units
    centre = (share + spread / 2) / (1 + spread)
    half = np.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return float(share), float(min(share, centre - half)), float(max(share, centre + half))


def estimate(values: np.ndarray | pd.Series, groups: np.ndarray | pd.Series) -> tuple[float, float, float]:
    """The mean of one column with its interval: Wilson's over the groups for yes-or-no values, else a bootstrap's."""
    values, sample = np.asarray(values), Sample(groups)
    if values.dtype == bool:
        return proportion(values.mean(), sample.units)
    mean, low, high = (float(part[0]) for part in sample.interval(values[:, None]))
    return mean, low, high
