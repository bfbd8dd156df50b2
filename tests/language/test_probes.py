import numpy as np
import pytest
import torch

import lnf_lens as ll
from lnf_lens.language import probes
from lnf_lens.language.activations import residuals
from lnf_lens.language.induction import pattern_scores
from lnf_lens.language.steering import Direction, Steer
from support import tiny
from support.oracle import Oracle

VERBS = np.arange(400) // 2
PAST = np.arange(400) % 2 == 0
FOLDS = probes.folds_by_group(VERBS)


def planted(direction, seed=0):
    """Each verb has a vector of its own, and the tense moves it along `direction`."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(200, 64))[VERBS] + 0.3 * random.normal(size=(400, 64))
    return x + np.where(PAST, 3.0, -3.0)[:, None] * direction


def test_a_planted_direction_is_recovered_and_shuffled_labels_are_at_chance():
    direction = probes.rotated(np.eye(64))[0]
    x = planted(direction)
    assert probes.cosine(probes.Probe.fit(x, PAST).weights, direction) > 0.9
    assert probes.held_out(x, PAST, FOLDS).mean() > 0.98
    assert probes.held_out(x, np.random.default_rng(1).permutation(PAST), FOLDS).mean() == pytest.approx(0.5, abs=0.08)


def test_a_probe_cannot_pass_by_knowing_the_verb():
    x, of_verb = np.eye(200)[VERBS], VERBS % 2 == 0
    assert probes.held_out(x, of_verb, np.arange(400) % 2).all()
    assert probes.held_out(x, of_verb, FOLDS).mean() < 0.6


def test_cosines_lie_between_the_floor_and_the_ceiling():
    one, other = np.eye(64)[:2]
    same, apart = (probes.weight_similarity(planted(one), planted(d, 1), PAST, VERBS).mean() for d in (one, other))
    assert same["cosine"] == pytest.approx(same["ceiling"], abs=0.03) and same["ceiling"] > 0.75
    assert abs(apart["cosine"]) < 0.1 and apart["floor"] < 0.2


def test_rotation_spreads_a_concentrated_feature():
    x = planted(np.eye(64)[5])
    own, turned = (probes.held_out_from_best(each[..., None], PAST, FOLDS, [1, 64]) for each in (x, probes.rotated(x)))
    assert own[1].mean() > 0.98 and turned[1].mean() < 0.9 and turned[64].mean() > 0.98


def test_residuals_and_pattern_scores_equal_hugging_faces(lm, tiny_folder):
    frame = tiny.frame()
    oracle, prompts = Oracle(tiny_folder("llama"), frame), ll.Prompts.from_frame(lm, frame)
    streams, scores = residuals(lm, prompts, ["source"])["source"], pattern_scores(lm, prompts).scores
    for example, row in enumerate(oracle.rows):
        seen, ids = oracle.clean(row["prompt"]), oracle.ids(row["prompt"])
        copies = [at for at in range(len(ids) - 1) if ids[at] == ids[-1]]
        keys = {"induction": [at + 1 for at in copies], "previous_token": [-2], "duplicate_token": copies}
        for layer in range(3):
            source = seen["resid", layer][oracle.tokens_at(row, "prompt", "source")].mean(0)
            np.testing.assert_allclose(streams[layer, example], source, atol=1e-4)
            for name, chosen in keys.items():
                expected = seen["pattern", layer][:, -1, chosen].sum(1)
                np.testing.assert_allclose(scores[name][example, layer], expected, atol=1e-5)
    assert scores["induction"].max() > 0.01


def test_steering_moves_along_the_direction_and_its_control_moves_as_far():
    x = planted(np.eye(64)[0])
    direction, old, examples = Direction.between(x, PAST, x), torch.tensor(x), torch.arange(400)
    sides = {
        operation: Steer(direction, operation, 1, PAST)(old, examples).numpy() @ direction.unit - direction.middle
        for operation in ("erase", "flip", "add")
    }
    np.testing.assert_allclose(sides["erase"], 0, atol=1e-9)
    assert ((sides["flip"] > 0) != PAST).mean() > 0.98 and ((sides["add"] > 0) != PAST).mean() > 0.98
    real, control = (Steer(direction, "flip", 2, PAST, seed)(old, examples) - old for seed in (None, 7))
    torch.testing.assert_close(real.norm(dim=1), control.norm(dim=1))
    assert torch.cosine_similarity(real, control).abs().max() < 0.5
