"""The columns of a sweep's summary. A NaN drop is a prompt that lacks the edited token, and is left out."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from lnf_lens.errors import LensError
from lnf_lens.statistics import CONFIDENCE, Sample

Table = Float[np.ndarray, "example variant"]
Floors = Float[np.ndarray, " variant"]
Units = Int[np.ndarray, " example"]


def summarise(
    arrays: dict[str, Table], families: Sequence[np.ndarray], floor: Floors, units: Units, population: bool
) -> dict[str, np.ndarray]:
    """The mean of each array and, for a sample, the interval and test of "drop". `families` are tested together."""
    drop = arrays["drop"]
    measured = ~np.isnan(drop)
    columns = {name: _mean(values, measured) for name, values in arrays.items()}
    if not population:
        columns["low"], columns["high"], columns["p_adjusted"] = np.full((3, drop.shape[1]), np.nan)
        for examples, variants in _complete_blocks(measured):
            _, low, high = Sample(units[examples]).interval(drop[np.ix_(examples, variants)])
            columns["low"][variants], columns["high"][variants] = low, high
        # A mean over some examples is zero just when their sum is, so the others can count as zeros in one test.
        for family in families:
            columns["p_adjusted"][family] = Sample(units).adjusted_p(np.nan_to_num(drop[:, family]))
        columns["significant"] = (columns["p_adjusted"] <= 1 - CONFIDENCE) & (np.abs(columns["drop"]) > floor)
    if not measured.all():
        columns["n_examples"] = measured.sum(0)
    return columns


def normalised(drop: Table, gaps: Table, floor: Floors, units: Units, population: bool) -> dict[str, np.ndarray]:
    """The mean drop over the mean gap, with an interval unless the gap can't be told from zero."""
    measured = ~np.isnan(drop)
    low, high = np.full((2, drop.shape[1]), np.nan)
    for examples, variants in _complete_blocks(measured):
        block, sample = np.ix_(examples, variants), Sample(units[examples], population)
        _, low[variants], high[variants] = sample.ratio(drop[block], gaps[block])
    gap = _mean(gaps, measured)
    defined = np.abs(gap) > floor
    if not defined.any():
        raise LensError("the prompts and their counterfactuals score alike, so there is no gap to take a share of")
    share = _mean(drop, measured) / np.where(defined, gap, np.nan)
    low[~defined] = high[~defined] = np.nan
    return {"drop": share, "gap": gap} | ({} if population else {"low": low, "high": high})


def _mean(values: Table, measured: Bool[np.ndarray, "example variant"]) -> Floors:
    counts = measured.sum(0)
    return values.sum(0, dtype=float, where=measured) / np.where(counts, counts, np.nan)


def _complete_blocks(measured: Bool[np.ndarray, "example variant"]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each set of examples, with the variants that were measured on just those."""
    if measured.all():
        yield np.arange(len(measured)), np.arange(measured.shape[1])
        return
    example_sets, set_of_variant = np.unique(measured, axis=1, return_inverse=True)
    for number, examples in enumerate(example_sets.T):
        if examples.any():
            yield np.flatnonzero(examples), np.flatnonzero(set_of_variant == number)
