"""Intervals and tests for means over examples, with related examples resampled together.

Real effects are skewed: a sample that misses the long tail has both a wrong mean and a small spread. The studentised
bootstrap allows for that, but has too little to draw from in a handful of units. So each result is the more cautious of
the bootstrap's and of methods that don't learn the shape from the sample, such as Student's t and sign flips.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pandas as pd
from jaxtyping import Float, Real
from scipy import sparse, special

CONFIDENCE = 0.95
RESAMPLES = 2000
# More units than this are pooled at random. Pools are independent too, and the work stays bounded.
_MOST_POOLS = 2000
_COLUMNS_AT_ONCE = 1024
# The next two were chosen by simulation, on a real model's drops and on the nulls in the tests, for the most power
# with under 6% false stars.
# A test guards against up to this many lognormal columns. Among more, the bootstrap sees long tails for itself.
_MOST_LOGNORMAL_COLUMNS = 6
# In a test, a resample's spread counts as at least this share of the sample's. Otherwise the resamples that miss one
# column's outlier have an enormous t, which hides the effects in every other column.
_LEAST_SHARE_IN_TESTS = 1 / 4
# An interval concerns one column, so it can afford to follow a long tail further.
_LEAST_SHARE_IN_INTERVALS = 1 / 8
# A sum of squares this small beside the terms that it came from is only their rounding.
_ROUNDING = 1e-12

Values = Real[np.ndarray, "example column"]
Columns = Float[np.ndarray, " column"]
Sums = Float[np.ndarray, "unit column"]
# One column for a mean (the units' sizes), or one for each column above.
Divisors = Float[np.ndarray, "unit #column"]


class Sample:
    """The examples behind some values. Those with the same label in `groups` are one unit.

    A population's means are exact, so its intervals have no width. One unit gives no interval (NaN).
    """

    def __init__(self, groups: np.ndarray | pd.Series, population: bool = False) -> None:
        codes, labels = pd.factorize(np.asarray(groups), use_na_sentinel=False)
        self.units, self.population = len(labels), population
        self._pools = codes
        if self.units > _MOST_POOLS:
            self._pools = np.random.default_rng(0).permutation(self.units)[codes] % _MOST_POOLS

    @classmethod
    def of(cls, columns: pd.DataFrame, population: bool = False) -> "Sample":
        """The rows of a table as units, or its groups if it has a column `group`."""
        return cls(columns["group"] if "group" in columns else np.arange(len(columns)), population)

    def interval(self, values: Values) -> tuple[Columns, Columns, Columns]:
        """The mean, and the ends of its 95% interval."""
        mean = np.mean(values, axis=0, dtype=float)
        return mean, *self._ends(mean, values, np.ones((len(values), 1)))

    def ratio(self, above: Values, below: Values, noise: float = 0.0) -> tuple[Columns, Columns, Columns]:
        """The ratio of two means with its paired interval; NaN where the mean below can't be told from zero."""
        mean, low, high = self.interval(below)
        defined = ((low > 0) | (high < 0) | (self.units < 2)) & (np.abs(mean) > noise)
        ratio = np.mean(above, axis=0, dtype=float) / np.where(defined, mean, np.nan)
        return ratio, *self._ends(ratio, above, below)

    def adjusted_p(self, values: Values) -> Columns:
        """p-values for "this column's mean is zero", corrected for testing every column.

        Westfall and Young's max-T, which allows for any dependence between columns. A column gets the largest of three
        p-values: from the studentised bootstrap, from flipping the signs of whole units, and from lognormal columns.
        """
        sums, sizes = self._sums(values), self._sizes
        # A column that holds a NaN gets p = 1, and leaves the others alone.
        sums[:, ~np.isfinite(sums).all(0)] = 0
        least_spread = _median_spread(sums, sizes)
        t = _observed_t(sums, sizes, least_spread)
        bootstrap_p = _share_reaching(_largest_resampled_t(sums, sizes, least_spread), t)
        lognormal_p = _lognormal_p(t, sizes)
        return np.max([bootstrap_p, lognormal_p, _sign_flip_p(sums)], axis=0)

    @property
    def _sizes(self) -> Float[np.ndarray, "unit 1"]:
        return np.bincount(self._pools)[:, None].astype(float)

    def _sums(self, values: Values) -> Sums:
        examples = np.arange(len(self._pools))
        return sparse.csr_array((np.ones(len(examples)), (self._pools, examples))) @ np.asarray(values, float)

    def _ends(
        self, centre: Columns, above: Values, below: Real[np.ndarray, "example #column"]
    ) -> tuple[Columns, Columns]:
        """The interval around `centre`, which is Σ above / Σ below."""
        if self.population:
            return centre, centre
        if self.units < 2:
            return centre * np.nan, centre * np.nan
        sums, divisors = self._sums(above), self._sums(below)
        tail = (1 - CONFIDENCE) / 2
        with np.errstate(divide="ignore", invalid="ignore"):
            residuals = _residuals(sums, divisors)
            student = special.stdtrit(_freedom(self._sizes), 1 - tail) * _jackknife_error(residuals, divisors)
            error = np.linalg.norm(residuals, axis=0) / np.abs(divisors.sum(0))
            resampled = _resampled_t(residuals, divisors, _LEAST_SHARE_IN_INTERVALS)
            quantiles = [np.quantile(t, [tail, 1 - tail], axis=0) for t in resampled]
            t_low, t_high = np.concatenate(quantiles, axis=1)
            return centre - np.maximum(student, t_high * error), centre + np.maximum(student, -t_low * error)


def _residuals(sums: Sums, divisors: Divisors) -> Sums:
    """What the overall ratio leaves of each unit's sum. A constant column leaves exactly zero."""
    residuals = sums - divisors * (sums.sum(0) / divisors.sum(0))
    constant = np.linalg.norm(residuals, axis=0) <= _ROUNDING * np.linalg.norm(sums, axis=0)
    residuals[:, constant] = 0
    return residuals


def _jackknife_error(residuals: Sums, divisors: Divisors) -> Columns:
    """The usual standard error where units are equal. It stays honest where one outweighs the rest."""
    moved_if_left_out = residuals / (divisors.sum(0) - divisors)
    return np.linalg.norm(moved_if_left_out, axis=0) * np.sqrt(1 - 1 / len(residuals))


def _freedom(sizes: Divisors) -> float:
    """Student's degrees of freedom, held to Kish's effective count of units where a few large ones dominate."""
    return min(len(sizes) - 1, sizes.sum() ** 2 / np.sum(sizes**2))


def _column_blocks(sums: Sums) -> list[slice]:
    return [slice(start, start + _COLUMNS_AT_ONCE) for start in range(0, max(1, sums.shape[1]), _COLUMNS_AT_ONCE)]


def _resample_counts(units: int) -> Float[np.ndarray, "resample unit"]:
    """How often each resample draws each unit. Every call gives the same resamples."""
    drawn = np.random.default_rng(0).integers(units, size=(RESAMPLES, units))
    cells = drawn + units * np.arange(RESAMPLES)[:, None]
    return np.bincount(cells.ravel(), minlength=cells.size).reshape(cells.shape).astype(float)


def _resampled_t(
    residuals: Sums, divisors: Divisors, least_share: float, least_spread: float = 0.0
) -> Iterator[Float[np.ndarray, "resample column"]]:
    """How far each resample moves the estimate, in that resample's own standard errors. Columns come in blocks."""
    counts = _resample_counts(len(residuals))
    for columns in _column_blocks(residuals):
        above = residuals[:, columns]
        below = divisors if divisors.shape[1] == 1 else divisors[:, columns]
        terms = [above, below, above**2, above * below, below**2]
        least = np.maximum(least_spread, least_share * np.linalg.norm(above, axis=0))
        yield _t(*(counts @ term for term in terms), least=least)


def _t(
    above: np.ndarray,
    below: np.ndarray,
    above_squared: np.ndarray,
    product: np.ndarray,
    below_squared: np.ndarray,
    *,
    least: Columns,
) -> Float[np.ndarray, "resample column"]:
    """The t statistic of Σ above / Σ below, from each resample's totals."""
    with np.errstate(divide="ignore", invalid="ignore"):
        shift = above / below
        squares = above_squared - 2 * shift * product + shift**2 * below_squared
        t = shift * np.abs(below) / np.maximum(np.sqrt(squares), least)
    # A resample of equal values has no t.
    return np.where(squares > _ROUNDING * above_squared, t, 0.0)


def _median_spread(sums: Sums, sizes: Divisors) -> float:
    """The least spread that a test credits any column with.

    A column that is quiet in this sample may be large on rare prompts that the sample missed. Without this floor,
    patching gives false stars in a fifth of small samples.
    """
    spreads = np.linalg.norm(_residuals(sums, sizes), axis=0)
    return float(np.median(spreads[spreads > 0])) if spreads.any() else 0.0


def _observed_t(sums: Sums, sizes: Divisors, least_spread: float = 0.0) -> Columns:
    """|t| against a mean of zero. With no spread at all it is infinite, and the sign flips decide."""
    spreads = np.maximum(np.linalg.norm(_residuals(sums, sizes), axis=0), least_spread)
    with np.errstate(divide="ignore", invalid="ignore"):
        t = np.abs(sums.sum(0)) / spreads
    return np.where(np.isnan(t), 0.0, t)


def _largest_resampled_t(sums: Sums, sizes: Divisors, least_spread: float) -> Float[np.ndarray, " resample"]:
    resampled = _resampled_t(_residuals(sums, sizes), sizes, _LEAST_SHARE_IN_TESTS, least_spread)
    by_block = [np.abs(t).max(1) for t in resampled]
    return np.max(by_block, axis=0)


def _lognormal_p(observed: Columns, sizes: Divisors) -> Columns:
    """The chance of so large a |t| among skewed columns with no effect, one for each column tested.

    The bootstrap learns of a long tail from the columns that happened to show it. Among few columns, none may have.
    """
    null = _lognormal_t(tuple(np.sort(sizes[:, 0])))
    one_stays_below = np.searchsorted(null, observed) / len(null)
    return 1 - one_stays_below ** min(len(observed), _MOST_LOGNORMAL_COLUMNS)


@lru_cache(maxsize=16)
def _lognormal_t(unit_sizes: tuple[float, ...]) -> Float[np.ndarray, " draw"]:
    """|t| in many centred lognormal samples, sorted. Small samples have the longest tails, so they get most draws."""
    sizes = np.array(unit_sizes)[:, None]
    draws = min(20 * RESAMPLES, RESAMPLES * _MOST_POOLS // len(sizes))
    centred = np.random.default_rng(0).lognormal(size=(len(sizes), draws)) - np.exp(0.5)
    return np.sort(_observed_t(sizes * centred, sizes))


def _sign_flip_p(sums: Sums) -> Columns:
    """Exact where a column with no effect is symmetric, as sparse changes of ±1 are."""
    scaled = sums / np.maximum(np.linalg.norm(sums, axis=0), np.finfo(float).tiny)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (RESAMPLES, len(sums)))
    by_block = [np.abs(signs @ scaled[:, columns]).max(1) for columns in _column_blocks(sums)]
    return _share_reaching(np.max(by_block, axis=0), np.abs(scaled.sum(0)))


def _share_reaching(largest: Float[np.ndarray, " resample"], observed: Columns) -> Columns:
    """The share of draws at least as large as each observed value. A tie counts, and so does the sample itself."""
    smaller = np.searchsorted(np.sort(largest), observed - 1e-9)
    return (1 + RESAMPLES - smaller) / (1 + RESAMPLES)


def proportion(share: float, units: int) -> tuple[float, float, float]:
    """A share with Wilson's interval, which keeps its width at 0 and at 1. `units` counts what is independent."""
    spread = special.ndtri((1 + CONFIDENCE) / 2) ** 2 / units
    centre = (share + spread / 2) / (1 + spread)
    half = np.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return float(share), float(min(share, centre - half)), float(max(share, centre + half))


def estimate(values: np.ndarray | pd.Series, groups: np.ndarray | pd.Series) -> tuple[float, float, float]:
    """The mean of one column with its interval: Wilson's over the groups for yes-or-no values, else `interval`'s."""
    values, sample = np.asarray(values), Sample(groups)
    if values.dtype == bool:
        return proportion(values.mean(), sample.units)
    mean, low, high = (float(part[0]) for part in sample.interval(values[:, None]))
    return mean, low, high
