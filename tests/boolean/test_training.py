import math

import numpy as np
import pandas as pd
import pytest
import torch

import lnf_lens as ll
from lnf_lens.boolean.training import trainer
from lnf_lens.boolean.training.history import History
from support.boolean import model_scores
from support.marks import replicated


@pytest.mark.parametrize(
    ("recipe", "options"), [("default", {}), ("published", {}), ("default", {"d_head": 3, "logit_bound": 0.5})]
)
def test_it_follows_a_plain_hooked_transformer_and_adam(recipe, options, monkeypatch):
    monkeypatch.setattr(trainer, "INPUT_BLOCK", 8 if recipe == "published" else 1)
    function = ll.BooleanFunction.parse("x1 ^ (x2 & ~x3)")
    runs = ll.train(function, 3, [5], recipe=recipe, steps=50, margin=math.inf, **options)
    model, r, prompts = runs.untrained().model(5), runs.recipe, ll.Prompts.from_function(function)
    start = model.W_Q.clone()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    slow = {name for name in trained if name.endswith(("W_E", "W_pos", "W_Q", "W_K"))}
    groups = [
        {"params": [weight], "lr": r.attention_rate if name in slow else r.rate} for name, weight in trained.items()
    ]
    optimiser, seen = torch.optim.Adam(groups, betas=(r.beta1, r.beta2)), {}
    watch = [("blocks.0.attn.hook_attn_scores", lambda scores, hook: seen.update(scores=scores[:, :, -1]))]
    for _ in range(50):
        optimiser.zero_grad()
        logits = model.run_with_hooks(prompts.tokens, fwd_hooks=watch)[:, -1]
        # The inputs 000 and 111 between them have every distinct token.
        scores = torch.cat([seen["scores"][0], seen["scores"][-1, :, :-1]], dim=1)
        excess = ((scores - scores.mean(1, keepdim=True)).abs() - r.logit_bound).relu()
        (
            torch.nn.functional.cross_entropy(logits, prompts.answers[:, 0]) + r.penalty * excess.square().mean()
        ).backward()
        optimiser.step()
    torch.testing.assert_close(runs.model(5).state_dict(), model.state_dict(), atol=1e-8, rtol=0)
    assert (model.W_Q - start).abs().max() > 0.01


@pytest.mark.parametrize(
    ("spec", "heads", "options"),
    [
        ("parity:3", 3, {}),
        ("parity:4", 4, {"recipe": "published"}),
        ("random:9", 3, {"width": 5}),
        ("random:13", 2, {"steps": 3}),
        ("parity:2", 3, {"head_penalty": 0.1, "steps": 200}),
    ],
)
def test_a_seed_does_not_depend_on_its_neighbours_or_on_threads(spec, heads, options):
    threads, options = torch.get_num_threads(), {"steps": 200, **options}
    try:
        torch.set_num_threads(3)
        crowd = ll.train([spec, f"or:{spec.partition(':')[2]}"], heads, 40, **options)
        torch.set_num_threads(1)
        alone = ll.train(spec, heads, [37, 2], **options)
    finally:
        torch.set_num_threads(threads)
    for seed in (37, 2):
        torch.testing.assert_close(alone.model(seed).state_dict(), crowd.model(seed, spec).state_dict(), atol=0, rtol=0)


def test_margins_are_those_of_the_real_model():
    runs = ll.train("x1 ^ x2", 2, 6, margin=3.0)
    for row in runs.to_frame().itertuples():
        assert row.margin == pytest.approx(
            float((model_scores(runs.model(row.seed), 2) * torch.tensor([-1, 1, 1, -1])).min())
        )
        assert row.solved and row.margin >= 3
    earlier = ll.train("x1 ^ x2", 2, [0], margin=3.0, steps=int(runs.steps[0]) - 1)
    assert earlier.margins[0] < 3
    assert (runs.prolonged(3).steps == 3 * runs.steps).all()


@pytest.mark.parametrize(("bits", "least"), [(2, 0.9), (3, 0.9), replicated(4, 0.9), replicated(5, 0.75)])
def test_the_default_recipe_solves_parity(bits, least):
    assert ll.train(f"parity:{bits}", bits, 64).to_frame().solved.mean() >= least


@pytest.mark.parametrize(("heads", "gaps"), [(1, [0]), (2, [-1.5, 1.5]), (7, [-6, -4, -2, 0, 2, 4, 6])])
def test_the_ladder_spaces_how_much_heads_favour_a_one(heads, gaps):
    model = ll.train("and:3", heads, [3], steps=0).model(3)
    _, cache = model.run_with_cache(torch.tensor([[1, 0, 1, 2], [0, 0, 1, 2]]))
    with_one, with_zero = cache["attn_scores", 0][:, :, -1, 0]
    np.testing.assert_allclose(with_one - with_zero, gaps, atol=1e-9)


def test_a_history_is_the_run_stopped_early(tmp_path):
    ll.train("parity:3", 3, 20, history=True).save(tmp_path / "runs.safetensors")
    runs = ll.load(tmp_path / "runs.safetensors")
    history = runs.history(17)
    assert list(history.lnfs)[-1] == runs.steps[17] > 23
    for step in (0, 3, 23, int(runs.steps[17])):
        torch.testing.assert_close(
            history.lnfs[step].score(), ll.train("parity:3", 3, [17], steps=step).lnf(17).score()
        )
    with pytest.raises(ll.LensError, match="history=True"):
        runs.untrained().history(17)


def test_a_role_starts_once_the_head_stays_like_its_end():
    def head(A, C):
        return ll.LNF.from_coefficients([A], [0], [C], [10])

    like, unlike = head([5, 0], [1, 1]), head([0, 5], [-1, -1])
    roles = History({0: like, 1: unlike, 2: like, 4: like}).roles()
    assert roles.iloc[0].tolist() == [0, 2, 4, False]
    assert History({0: like, 9: like}).roles().iloc[0].tolist() == [0, 0, 9, True]


def test_a_head_that_starts_even_has_no_sign_to_keep():
    assert ll.train("and:2", 3, 1, history=True).history().roles()["kept_c_sign"].isna().tolist() == [
        False,
        True,
        False,
    ]


def test_a_head_penalty_leaves_the_fewest_heads():
    function = ll.BooleanFunction.parse("x1 & x2 | x3 ^ x4")
    runs = ll.train(function, 4, 8, steps=1000, head_penalty=0.1)
    table = runs.to_frame()
    assert table["heads_left"].min() == table["heads_left"].median() == ll.head_complexity(function).lower
    for row in table.itertuples():
        scores = model_scores(runs.model(row.seed), 4).numpy()
        assert row.margin == pytest.approx((scores * function.signs).min()) and row.margin >= 2
        assert (runs.lnf(row.seed).contributions().abs().amax(0) > 0).sum() == row.heads_left
    unpenalised = ll.train(function, 4, 8)
    assert np.median([ll.redundancy(unpenalised.lnf(seed), function).needed.sum() for seed in range(8)]) > 2


def test_one_head_never_solves_xor():
    with pytest.raises(ll.LensError, match=r"none of 8 seeds solved x1 \^ x2 with 1 head"):
        ll.train("x1 ^ x2", 1, 8, steps=300).model()


def test_runs_save_and_load(tmp_path):
    runs = ll.train(["0110", "0001"], 2, [4, 9])
    runs.save(tmp_path / "runs.safetensors")
    loaded = ll.load(tmp_path / "runs.safetensors")
    pd.testing.assert_frame_equal(loaded.coefficients(), runs.coefficients())
    pd.testing.assert_frame_equal(loaded.to_frame(), runs.to_frame())
    own = loaded.coefficients().query("function == '0001' and seed == 9 and term == 'A'")
    np.testing.assert_allclose(own["value"], ll.LNF.from_model(runs.model(9, "0001")).normalized().A.flatten())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 0}, "heads"),
        ({"seeds": 10**9}, "count of seeds"),
        ({"seeds": [-1]}, "a seed"),
        ({"width": 1024, "seeds": 5000}, "count of weights"),
        ({"lr": 1}, "training option"),
        ({"head_penalty": -1}, "head_penalty"),
    ],
)
def test_bad_training_is_refused(options, message):
    with pytest.raises(ll.LensError, match=message):
        ll.train("0110", **{"heads": 2, **options})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_follows_the_cpu():
    on_gpu, on_cpu = (ll.train("parity:3", 3, 20, steps=50, device=device) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu.margins, on_cpu.margins, atol=1e-5)


@pytest.mark.parametrize(("modes", "seeds"), [(["zero", "mean", "patch", "edge", "edge_patch"], 1), ("zero", 5)])
def test_too_many_effects_are_refused_before_training(modes, seeds, tmp_path):
    with pytest.raises(ll.LensError, match=r"× seeds.*134,217,728"):
        ll.ablate_function("and:17", 256, seeds, modes, job=ll.Job(tmp_path / "run"))
    assert not (tmp_path / "run").exists()
