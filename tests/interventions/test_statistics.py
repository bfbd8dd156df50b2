import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lnf_lens.interventions.effects import Effects
from lnf_lens.interventions.statistics import Sample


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


def test_only_real_effects_get_stars(tmp_path):
    drops = np.random.default_rng(0).normal([1, -0.5, 0, 0], [0.3, 0.3, 30, 0.3], size=(40, 4))
    variants = pd.DataFrame({"metric": "logprob", "mode": "zero", "component": "head", "layer": 0, "head": range(4)})
    effects = Effects(variants, pd.DataFrame(index=range(40)), drops, 0 * drops)
    assert effects.summary()["drop"].abs().idxmax() == 2
    heatmap, stars = effects.plot(top=4).data
    assert list(stars.x) == ["0", "1"]
    assert heatmap.zmin == -heatmap.zmax
    assert (heatmap.colorscale[0][1], heatmap.colorscale[-1][1]) == ("rgb(5,48,97)", "rgb(103,0,31)")
    effects.save(tmp_path / "e")
    pd.testing.assert_frame_equal(Effects.load(tmp_path / "e").summary(), effects.summary())
