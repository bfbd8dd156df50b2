from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.stats import mannwhitneyu

import lnf_lens as ll
from lnf_lens.studies.probe.heads import controls
from lnf_lens.studies.probe.picks import picked_heads
from lnf_lens.studies.probe.solutions import same_type
from lnf_lens.studies.probe.spare import predictions_and_ablations, score_predictors
from support.boolean import model_scores
from support.commands import read_csv, run
from support.marks import replicated


@pytest.mark.parametrize(
    ("function", "heads"), [("x1 ^ x2", 2), replicated("x1 ^ x2 & ~x3", 2), replicated("x1 & x2 | x3 & ~x4 & x5", 2)]
)
def test_all_three_experiments(function, heads, tmp_path, capsys):
    assert run("probe", "--function", function, "--seeds", 16, "--steps", 300, "--out", tmp_path) == 0
    printed = capsys.readouterr().out
    assert f"proved: H* = {heads}" in printed
    assert all(question in printed for question in ("do solutions recur?", "What patterns", "which heads are needed?"))
    rates = read_csv(tmp_path / "solve_rates.csv").query("recipe == 'default'").set_index("heads")["solved"]
    assert rates.index.min() == heads and rates[heads + 2] > 0.5
    assert (
        read_csv(tmp_path / "solution_types.csv").query("recipe == 'default' and source == 'trained'")["runs"].sum()
        == 16 * rates[heads]
    )
    assert read_csv(tmp_path / "smallest_sets.csv")["fewest_numerators"].min() >= heads

    # The hooks' flips equal the exact ones.
    exact = read_csv(tmp_path / "shapley.csv").query("stage == 'finished'")
    both = read_csv(tmp_path / "predictions.csv").merge(exact)
    inputs = len(ll.BooleanFunction.parse(function).table)
    np.testing.assert_allclose(both[["mean_flipped", "zero_flipped"]] * inputs, both[["mean_flips", "zero_flips"]])

    study = ll.load(tmp_path)
    assert repr(study) in printed and len(study.figures) >= 5
    pd.testing.assert_frame_equal(study.tables["solve_rates"], read_csv(tmp_path / "solve_rates.csv"))


def test_the_probe_beats_its_controls_on_a_held_out_function():
    heads = predictions_and_ablations(ll.train("multiplexer:6", 6, 32))
    auroc = score_predictors(heads).query("ablation == 'mean'").set_index("predictor")["auroc"]
    needed = heads["mean_flipped"] > 0
    pairs = mannwhitneyu(heads["usefulness"][needed], heads["usefulness"][~needed]).statistic
    assert auroc["usefulness"] == pytest.approx(pairs / needed.sum() / (~needed).sum())
    assert auroc["usefulness"] > 0.9 and auroc["random"] == pytest.approx(0.5, abs=0.15)


def test_picked_heads_against_a_search_over_thresholds():
    runs = ll.train("x1 ^ x2 & x3", 4, 8)
    predictions = predictions_and_ablations(runs)
    picks, table = picked_heads(runs, predictions, 2), runs.functions[0].table
    for row in picks.itertuples():
        outputs = runs.lnf(row.seed).contributions().numpy()
        scores = {pair: outputs[:, pair].sum(1) for pair in combinations(range(4), 2)}
        works = {pair: any(((score >= cut) == table).all() for cut in score) for pair, score in scores.items()}
        top = tuple(sorted(outputs.std(0).argsort()[-2:]))
        assert (row.picked, row.best, row.random) == (works[top], any(works.values()), sum(works.values()) / 6)
    assert 0 < picks["random"].mean() < 0.5


def test_a_control_computes_the_function_with_untrained_attention():
    runs = ll.train("x1 ^ x2 & x3", 3, 4, steps=20)
    fitted = controls(runs)
    assert fitted
    for seed, lnf in fitted.items():
        assert lnf.log_s.equal(runs.untrained().lnf(seed).log_s) and not lnf.log_s.equal(runs.lnf(seed).log_s)
        assert (model_scores(lnf.to_model(), 3) > 0).tolist() == runs.functions[0].table.tolist()
    assert controls(ll.train("x1 ^ x2", 1, 4, steps=0)) == {}


def test_the_chance_of_one_type_counts_pairs():
    types = list("aaaabbbcd")
    alike = np.mean([one == other for one, other in combinations(types, 2)])
    assert same_type(pd.Series(types).value_counts())[0] == pytest.approx(alike)


@pytest.mark.replicate
def test_the_default_recipe_solves_the_three_bit_classes():
    classes = ll.atlas(3).to_frame().query("1 <= upper <= 2")
    solved = [ll.train(list(part["truth_table"]), heads, 64).margins > 0 for heads, part in classes.groupby("upper")]
    assert len(classes) == 24 and np.concatenate(solved).reshape(24, 64).mean(1).min() >= 0.8
