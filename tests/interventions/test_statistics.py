import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lnf_lens.interventions.effects import Effects
from lnf_lens.statistics import Sample, estimate


def test_intervals_match_students_t_on_normal_data():
    values = np.random.default_rng(0).normal(size=(40, 50))
    _, low, high = Sample(np.arange(40)).interval(values)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert np.mean(high - low) == pytest.approx(np.mean(expected.high - expected.low), rel=0.04)


def test_pairs_are_resampled_together():
    values = np.random.default_rng(0).normal(size=(25, 2000)).repeat(2, axis=0)

    def coverage(groups):
        _, low, high = Sample(groups).interval(values)
        return np.mean((low < 0) & (high > 0))

    assert coverage(np.arange(50) // 2) == pytest.approx(0.95, abs=0.02)
    assert coverage(np.arange(50)) < 0.88


def test_testing_every_head_keeps_false_stars_to_five_percent():
    random, sample = np.random.default_rng(0), Sample(np.arange(30))
    nulls = random.standard_t(3, size=(200, 30, 144))
    assert np.mean([(sample.adjusted_p(values) <= 0.05).any() for values in nulls]) < 0.09
    assert np.mean([(stats.ttest_1samp(values, 0).pvalue <= 0.05).any() for values in nulls]) > 0.9


def test_a_ratio_is_undefined_where_its_denominator_may_be_zero():
    below = np.random.default_rng(0).normal([3, 0], size=(60, 2))
    ratio, low, high = Sample(np.arange(60)).ratio(below / 2, below)
    assert [ratio[0], low[0], high[0]] == pytest.approx([0.5] * 3)
    assert np.isnan([ratio[1], low[1], high[1]]).all()


def test_only_real_effects_get_gold_stars(tmp_path):
    drops = np.random.default_rng(0).normal([1, -0.5, 0, 0], [0.3, 0.3, 30, 0.3], size=(40, 4))
    variants = pd.DataFrame({"metric": "logprob", "mode": "zero", "component": "head", "layer": 0, "head": range(4)})
    effects = Effects(variants, pd.DataFrame(index=range(40)), drops, 0 * drops)
    assert effects.summary()["drop"].abs().idxmax() == 2
    heatmap, stars = effects.plot(top=4).data
    assert list(stars.x) == ["0", "1", "2", "3"]
    assert list(stars.marker.color) == ["gold", "gold", "white", "white"]
    assert heatmap.zmin == -heatmap.zmax
    assert (heatmap.colorscale[0][1], heatmap.colorscale[-1][1]) == ("rgb(5,48,97)", "rgb(103,0,31)")
    effects.save(tmp_path / "e")
    pd.testing.assert_frame_equal(Effects.load(tmp_path / "e").summary(), effects.summary())


def with_rare_large_effects(random, shape):
    """Like a real head's drops: near zero on most prompts, and large on a few."""
    return random.normal(size=shape) + (random.random(shape) < 0.15) * random.exponential(5, shape) - 0.75


NULLS = {
    "lognormal": lambda random, shape: random.lognormal(size=shape) - np.exp(0.5),
    "exponential": lambda random, shape: random.exponential(size=shape) - 1,
    "mixture": with_rare_large_effects,
    "flips": lambda random, shape: random.choice([-1.0, 0.0, 1.0], shape, p=[0.05, 0.9, 0.05]),
}


@pytest.mark.parametrize("null", NULLS)
@pytest.mark.parametrize(("sizes", "columns"), [([1] * 10, 1), ([1] * 10, 12), ([1, 2, 3, 5, 9] * 4, 4)])
def test_false_stars_stay_under_six_percent_on_skewed_nulls(null, sizes, columns):
    random, groups = np.random.default_rng(0), np.arange(len(sizes)).repeat(sizes)
    sample, nulls = Sample(groups), NULLS[null](random, (200, len(sizes), columns))
    assert np.mean([(sample.adjusted_p(values[groups]) <= 0.05).any() for values in nulls]) <= 0.06


@pytest.mark.parametrize(("units", "columns", "effect", "least"), [(10, 1, 1.5, 0.5), (40, 144, 1, 0.85)])
def test_a_planted_effect_is_found(units, columns, effect, least):
    samples = np.random.default_rng(0).normal(size=(60, units, columns))
    samples[..., 0] += effect
    assert np.mean([Sample(np.arange(units)).adjusted_p(values)[0] <= 0.05 for values in samples]) >= least


def test_quiet_columns_with_rare_outliers_give_no_false_stars_and_hide_no_effect():
    """Like patching early heads, which does next to nothing on all but a few prompts."""
    random, sample = np.random.default_rng(0), Sample(np.arange(20))
    quiet = random.normal(0, 1e-3, (100, 20, 8)) + (random.random((100, 20, 8)) < 0.05) - 0.05
    nulls, real = random.normal(size=(100, 20, 16)), random.normal(4, 2, (100, 20, 1))
    stars = np.array([sample.adjusted_p(values) <= 0.05 for values in np.concatenate([quiet, nulls, real], axis=2)])
    assert stars[:, :-1].any(1).mean() <= 0.06
    assert stars[:, -1].mean() >= 0.9


def test_degenerate_columns_neither_get_stars_nor_hide_a_real_effect():
    rows = np.arange(40)
    columns = {
        "real": np.random.default_rng(0).normal(1.5, 1, 40),
        "nearly always flips": rows > 0,
        "constant": np.full(40, 0.7),
        "constant, within the others' noise": np.full(40, 0.1),
        "zero": np.zeros(40),
        "flips once": rows == 0,
        "flips thrice": rows < 3,
        "missing": np.where(rows == 0, np.nan, 1),
    }
    p = Sample(rows).adjusted_p(np.column_stack(list(columns.values())))
    assert np.array(list(columns))[p <= 0.05].tolist() == ["real", "nearly always flips", "constant"]


@pytest.mark.parametrize("units", range(1, 6))
def test_five_units_never_give_a_star(units):
    values = np.column_stack([np.ones(units), np.random.default_rng(0).normal(100, 1, units)])
    assert (Sample(np.arange(units)).adjusted_p(values) > 0.05).all()


@pytest.mark.parametrize("sizes", [[1] * 2, [1] * 3, [1] * 4, [1] * 6, [1] * 20, [20, 1, 1], [20] + [1] * 9])
def test_intervals_cover_normal_samples_at_every_size(sizes):
    random, groups = np.random.default_rng(0), np.arange(len(sizes)).repeat(sizes)
    above, below = random.normal(size=(2, len(sizes), 1100))[:, groups]
    _, low, high = Sample(groups).interval(above)
    assert np.mean((low < 0) & (high > 0)) >= 0.93
    ratio, low, high = Sample(groups).ratio(above + 4, below + 8)
    assert np.mean(((low < 0.5) & (high > 0.5))[~np.isnan(ratio)]) >= 0.9


@pytest.mark.parametrize(("null", "least"), [("lognormal", 0.9), ("exponential", 0.93), ("mixture", 0.85)])
def test_intervals_cover_skewed_samples(null, least):
    _, low, high = Sample(np.arange(20)).interval(NULLS[null](np.random.default_rng(0), (20, 2000)))
    assert np.mean((low < 0) & (high > 0)) >= least


def test_two_groups_get_students_interval():
    expected = stats.ttest_1samp([1.0, 3.0], 0).confidence_interval()
    assert estimate(np.array([0.0, 2.0, 2.0, 4.0]), np.array(list("aabb"))) == pytest.approx((2, *expected))


def test_very_many_units_give_students_interval_and_find_a_small_effect():
    values = np.random.default_rng(0).normal([0, 0.05], size=(15_001, 2))
    sample = Sample(np.arange(30_002) // 2)
    _, low, high = sample.interval(values.repeat(2, axis=0))
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert high - low == pytest.approx(expected.high - expected.low, rel=0.08)
    assert (sample.adjusted_p(values.repeat(2, axis=0)) <= 0.05).tolist() == [False, True]
