import numpy as np
import pytest
import torch

import lnf_lens as ll
from support import tiny
from support.oracle import Oracle


@pytest.fixture(scope="module")
def prompts(lm):
    return ll.Prompts.from_frame(lm, tiny.frame())


@pytest.fixture(scope="module")
def oracle(tiny_folder):
    return Oracle(tiny_folder("llama"), tiny.frame())


@pytest.mark.parametrize("position", ["last", "source"])
@pytest.mark.parametrize("mode", ["zero", "mean", "patch", "edge", "edge_patch"])
def test_each_recipe_matches_the_oracle(mode, position, lm, prompts, oracle):
    options = {"patch": True} if mode == "edge_patch" else {}
    hooks = getattr(ll.hooks, mode.removesuffix("_patch"))(lm, prompts, [(1, 2)], position=position, **options)
    expected = [oracle.drop(row, "logit_diff", mode, "head", 1, 2, position) for row in oracle.rows]
    np.testing.assert_allclose(ll.intervene(lm, prompts, hooks).drop[:, 0], expected, atol=1e-4)


def test_several_at_once(lm, prompts, oracle):
    heads = [(0, 1), (1, 0), (1, 3)]
    mlp = ll.hooks.patch(lm, prompts, component="mlp", layers=[2])

    def expected(edits):
        return [
            oracle.metrics(
                row,
                [(*e[1:], oracle.tokens_at(row, "prompt", "last"), oracle.new_value(row, *e, "last")) for e in edits],
            )["logit_diff"]
            for row in oracle.rows
        ]

    zeroed = [("zero", "head", *head) for head in heads]
    joint = ll.intervene(lm, prompts, ll.hooks.zero(lm, prompts, heads) + mlp)
    np.testing.assert_allclose(joint.intervened[:, 0], expected([*zeroed, ("patch", "mlp", 2, None)]), atol=1e-4)
    np.testing.assert_allclose(
        ll.ablate_sets(lm, prompts, {"three": heads}).intervened[:, 0], expected(zeroed), atol=1e-4
    )


def test_a_users_own_hook_and_transform(lm, prompts):
    def own(z, hook):
        z[:, prompts.tokens.shape[1] - 1, 2] *= torch.arange(4.0)[:, None]

    ours = ll.hooks.transform(lm, prompts, lambda old, example: old * example[:, None, None], [(1, 2)])
    by_hand = ll.intervene(lm, prompts, [(lambda name: name == "blocks.1.attn.hook_z", own)]).drop
    np.testing.assert_allclose(ll.intervene(lm, prompts, ours).drop, by_hand, atol=1e-5)
    assert by_hand[1] == 0 and by_hand[0] != 0


@pytest.mark.parametrize("foil", [True, False])
def test_all_metrics_come_from_one_sweep(foil, lm, tiny_folder):
    frame = tiny.frame().assign(answer="was", foil="is").drop(columns=[] if foil else ["foil"])
    metrics = ["logprob", "prob", "logit", "accuracy", *["logit_diff"] * foil]
    effects = ll.sweep_heads(lm, ll.Prompts.from_frame(lm, frame), metric=metrics, layers=[2])
    np.testing.assert_allclose(effects.drop, Oracle(tiny_folder("llama"), frame).drops(effects), atol=1e-4)
    assert list(effects.to_frame()) == ["example", "metric", "layer", "head", "clean", "intervened", "drop"]


@pytest.mark.parametrize("kind", ["gpt2", "mistral"])
@pytest.mark.parametrize("mode", ["zero", "edge"])
@pytest.mark.parametrize("every_step", [False, True])
def test_generate_equals_a_loop_of_single_prompts(kind, mode, every_step, tiny_model):
    model = tiny_model(kind)
    prompts = ll.Prompts.from_frame(model, tiny.frame())
    hooks = getattr(ll.hooks, mode)(model, prompts, [(0, 1), (0, 2)], every_step=every_step)
    options = {"max_new_tokens": 4, "do_sample": False, "stop_at_eos": False, "verbose": False, "output_logits": True}
    for cached in (True, False):
        with model.hooks(fwd_hooks=hooks):
            output = model.generate(prompts.tokens, attention_mask=prompts.mask, use_past_kv_cache=cached, **options)
        for row, length in enumerate(prompts.lengths.tolist()):
            edited, source = (
                slice(length - 1, None if every_step else length),
                prompts.marks("source")[row].nonzero()[:, 0],
            )

            def by_hand(x, hook, edited=edited, source=source):
                x[(0, edited, slice(1, 3)) if mode == "zero" else (0, slice(1, 3), edited, source)] = 0

            name = "blocks.0.attn.hook_z" if mode == "zero" else "blocks.0.attn.hook_pattern"
            logits = model.run_with_hooks(
                output.sequences[row : row + 1, -length - 4 : -1], fwd_hooks=[(name, by_hand)]
            )
            torch.testing.assert_close(torch.stack(output.logits)[:, row], logits[0, -4:], atol=1e-4, rtol=0)


def test_hooks_refuse_other_tokens(tiny_model):
    model = tiny_model("gpt2")
    prompts = ll.Prompts.from_frame(model, tiny.frame()[:1])
    hooks = ll.hooks.zero(model, prompts, [(0, 0)])
    # Given a string, the bridge adds a BOS, which would shift every position.
    for other in (tiny.frame().prompt[0], prompts.tokens[:, 2:], prompts.tokens.repeat(2, 1)):
        with pytest.raises(ll.LensError, match=r"give the model prompts\.tokens"):
            model.run_with_hooks(other, fwd_hooks=hooks)


def test_edge_table(lm, prompts, oracle):
    table = ll.edge_table(lm, prompts, heads=[(1, 2)])
    rows = table.per_example()
    W_O = oracle.out_projection(1).weight.detach().T[16:24]
    for row, ours in zip(oracle.rows, rows.itertuples(), strict=True):
        clean = oracle.clean(row["prompt"])
        attention = clean["pattern", 1][2, -1, oracle.tokens_at(row, "prompt", "source")].sum()
        norm = (oracle.source_term(row, "prompt", 1, 2, "last") @ W_O).norm() / (clean["head", 1][-1, 2] @ W_O).norm()
        drops = [oracle.drop(row, "logit_diff", mode, "head", 1, 2, "last") for mode in ("zero", "edge", "edge_patch")]
        found = [ours.attention, ours.frac_norm, ours.full_drop, ours.edge_drop, ours.edge_patch_drop]
        np.testing.assert_allclose(found, [attention, norm, *drops], atol=1e-4)
    assert table.to_frame().attention[0] == pytest.approx(rows.attention.mean())


def test_attention_row(lm, prompts, oracle):
    frame = ll.attention_row(lm, prompts, head=(1, 2)).to_frame()
    for example, row in enumerate(oracle.rows):
        expected = oracle.clean(row["prompt"])["pattern", 1][2, -1]
        np.testing.assert_allclose(frame[frame.example == example].attention, expected, atol=1e-5)
    verb = frame[(frame.example == 0) & (frame.position == "source")]
    assert verb.token.tolist() == [" carried"]
    assert verb["drop"].item() == pytest.approx(
        oracle.drop(oracle.rows[0], "logit_diff", "edge", "head", 1, 2, "last"), abs=1e-4
    )


def test_the_curve_starts_at_the_top_head(lm, prompts):
    effects = ll.sweep_heads(lm, prompts)
    curve = ll.ablation_curve(lm, prompts, effects, sizes=[1, 12], random_sets=5).to_frame()
    assert curve["drop"][0] == pytest.approx(effects.summary()["drop"].max(), abs=1e-4)
    assert curve["drop"][1] == pytest.approx(curve.random_drop[1], abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [3]}, "layer of this model must be a whole number from 0 to 2"),
        ({"heads": [(0, 4)]}, "head of this model"),
        ({"heads": (1, 2)}, r"write heads=\[\(1, 2\)\]"),
        ({"mode": "zeros"}, "unknown mode"),
        ({"metric": "logit"}, "one-token answers"),
        ({"position": "verb"}, "unknown position 'verb'"),
        ({"mode": "patch", "position": "all"}, "as long as their counterfactuals"),
    ],
)
def test_bad_arguments(options, message, lm, prompts):
    with pytest.raises(ll.LensError, match=message):
        ll.sweep_heads(lm, prompts, **options)
