"""Which rows count as independent."""

import numpy as np
import pandas as pd

import lnf_lens as ll
from support import tiny


def test_a_mirrored_pair_is_one_unit_without_a_group_column(lm):
    half = tiny.frame()[["prompt", "counterfactual", "answer", "foil"]]
    mirrored = half.assign(prompt=half["counterfactual"], counterfactual=half["prompt"])
    both = pd.concat([half, mirrored], ignore_index=True)
    tables = [both, both.assign(group=[*range(len(half))] * 2), both.drop(columns="counterfactual")]
    found, grouped, apart = (
        ll.sweep_heads(lm, ll.Prompts.from_frame(lm, table), layers=[0]).summary()["high"] for table in tables
    )
    np.testing.assert_allclose(found, grouped, atol=1e-5)
    assert np.abs(found - apart).max() > 1e-3
