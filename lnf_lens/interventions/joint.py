"""Several edits at once: any list of hooks, or named sets of heads."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens.choices import SET_MODES
from lnf_lens.engine.edits import Resolved
from lnf_lens.engine.engine import Engine, Measured, check_finite
from lnf_lens.engine.metrics import Metric, MetricLike, Metrics, choose_metric, choose_metrics
from lnf_lens.engine.noise import noise_writes
from lnf_lens.engine.own_hooks import OwnHooks
from lnf_lens.engine.parts import Head, check_heads
from lnf_lens.engine.plain import PlainRun
from lnf_lens.engine.readout import CleanLogits, Readout
from lnf_lens.engine.sites import HEAD, Tap
from lnf_lens.engine.targets import Targets
from lnf_lens.engine.write_hooks import writes_in
from lnf_lens.errors import LensError, check_choice
from lnf_lens.interventions.effects import Effects
from lnf_lens.interventions.measure import as_effects, effects_of
from lnf_lens.interventions.modes import Modes, by_layer, recipe_writes
from lnf_lens.jobs.job import Job
from lnf_lens.models.adapter import Hook, Model
from lnf_lens.models.devices import memory_for
from lnf_lens.prompts.positions import Position
from lnf_lens.prompts.prompts import Prompts

# Under a user's own hooks, rounding is measured on this many examples.
_ROUNDING_EXAMPLES = 4


def intervene(
    model: Model, prompts: Prompts, hooks: Sequence[Hook], metric: Metrics = None, *, fast: bool = True
) -> Effects:
    """The joint effect of `hooks`.

    >>> ll.intervene(lm, prompts, ll.hooks.zero(lm, prompts, [(9, 9), (9, 6)])).summary()

    Our recipes run in batches, on the fast path. If any hook is your own, all run in ordinary forward passes, and see
    all of `prompts.tokens` at once.
    """
    engine, metrics, labels = Engine(model, prompts, fast), choose_metrics(prompts, metric), [{"edit": "all hooks"}]
    writes = writes_in(hooks, prompts)
    if writes is None:
        return as_effects(engine, _under_own_hooks(engine, hooks, metrics), labels)
    return effects_of(engine, [[Resolved(writes)]], labels, metrics)


def _under_own_hooks(engine: Engine, hooks: Sequence[Hook], metrics: Sequence[Metric]) -> Measured:
    adapter, prompts = engine.adapter, engine.prompts
    targets = Targets.of(prompts, (ending for metric in metrics for ending in metric.endings))
    run = PlainRun(adapter, prompts, targets, noise_writes(adapter, prompts))
    own = OwnHooks(adapter, hooks, prompts.tokens.shape[1])
    way_out = "use fewer prompts, or a recipe of lnf_lens.hooks, which runs in batches"
    with adapter.inference(), memory_for("hooks of your own, which see all the prompts at once", way_out):
        clean, edited = run.logits([[]]), run.logits([[]], own.hooks)
        own.check()
        readouts = [Readout(each, targets, CleanLogits(clean), torch.arange(len(prompts))) for each in (clean, edited)]
        scores = {m.name: torch.cat([m.score(each) for each in readouts], dim=1).cpu().numpy() for m in metrics}
    check_finite(scores, adapter)
    few = prompts.take(range(min(len(prompts), _ROUNDING_EXAMPLES)))
    return Measured(
        metrics,
        clean={m.name: scores[m.name][:, 0] * (not m.divergence) for m in metrics},
        values={name: both[:, 1:] for name, both in scores.items()},
        rounding=Engine(adapter.model, few, fast=False).measure([], metrics).rounding,
        plain_because="hooks run as given",
    )


def score(
    model: Model, prompts: Prompts, hooks: Sequence[Hook] = (), metric: MetricLike | None = None, *, fast: bool = True
) -> Float[Tensor, " example"]:
    """Each example's metric under a recipe, as a tensor that carries the gradient of what the recipe uses.

    >>> vector = torch.zeros(lm.cfg.d_model, requires_grad=True)
    >>> ll.score(lm, prompts, ll.hooks.add(lm, prompts, vector, layers=[6])).mean().backward()

    The model's weights get no gradient. On the fast path, no backward pass goes below the first edited layer or before
    the first edited token. The graphs of all the prompts are kept until you call `backward`.
    """
    engine, chosen = Engine(model, prompts, fast), choose_metric(prompts, metric)
    variants = [[Resolved(recipe_writes(hooks, prompts))]]
    engine.check_paths(variants, [chosen])
    runner, scores = engine.runner([chosen]), []
    memory = memory_for("the scores of all these prompts, with any gradients", "score fewer prompts at a time")
    with engine.adapter.inference(gradients=torch.is_grad_enabled()), memory:
        for batch in map(runner.run, engine.plan):
            scores.append(batch.score(batch.resolve(variants, {}))[chosen.name][:, 1])
    order = torch.cat([torch.from_numpy(batch.rows) for batch in engine.plan]).argsort()
    return torch.cat(scores)[order]


def ablate_sets(
    model: Model,
    prompts: Prompts,
    sets: Mapping[str, Iterable[Head]],
    mode: str = "zero",
    metric: Metrics = None,
    *,
    position: Position = "last",
    reference: Prompts | None = None,
    per_position: bool = False,
    given: Sequence[Hook] | None = None,
    job: Job | None = None,
) -> Effects:
    """The effect of editing all the heads of each named set together. The other arguments are those of `sweep_heads`.

    >>> ll.ablate_sets(lm, prompts, {"name movers": [(9, 9), (9, 6), (10, 0)]}, "mean").summary()
    """
    check_choice("mode", mode, SET_MODES)
    if not sets:
        raise LensError("no set of heads was given")
    engine, metrics = Engine(model, prompts, True, job, recipe_writes(given, prompts)), choose_metrics(prompts, metric)
    modes = Modes(reference=reference, per_position=per_position)
    modes.check_used([mode])
    checked = {name: check_heads(engine.adapter, heads) for name, heads in sets.items()}
    variants = [
        [modes.edit(mode, Tap(HEAD, layer, position), units) for layer, units in by_layer(heads).items()]
        for heads in checked.values()
    ]
    labels = [{"mode": mode, "set": name, "size": len(heads)} for name, heads in checked.items()]
    settings = {"sets": checked, "mode": mode, "metric": [each.name for each in metrics], "position": position}
    with engine.running("sets", (variants, metrics), **settings):
        return effects_of(engine, variants, labels, metrics)
