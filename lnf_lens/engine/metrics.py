"""The metrics. To add one, write its class here and list it in `NAMED`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar

from jaxtyping import Float
from torch import Tensor

from lnf_lens.engine.readout import Readout, Scores
from lnf_lens.errors import LensError, check_choice
from lnf_lens.prompts.prompts import Prompts


@dataclass(frozen=True)
class Metric(ABC):
    name: str
    # The endings whose tokens must be fed after the prompt.
    endings: ClassVar[tuple[str, ...]] = ()
    # A divergence is zero on the clean run, and grows with the damage. Other metrics fall with it.
    divergence: ClassVar[bool] = False
    differentiable: ClassVar[bool] = True

    @abstractmethod
    def score(self, readout: Readout) -> Scores: ...

    def check(self, prompts: Prompts) -> None:
        """Raise if these prompts lack what the metric needs."""
        if self.endings and not prompts.has_answers:
            raise LensError(f"{self.name} needs an answer for each prompt; add a column 'answer', or use kl")

    def check_gradient(self, scores: Scores) -> None:
        if not scores.requires_grad:
            raise LensError(f"the metric {self.name} has no gradient; compute it from `logits` with torch's functions")

    @property
    def sign(self) -> int:
        """drop = sign × (clean − intervened)."""
        return -1 if self.divergence else 1


class LogProb(Metric):
    endings = ("answers",)

    def score(self, readout: Readout) -> Scores:
        return readout.logprob("answers")


class Prob(LogProb):
    def score(self, readout: Readout) -> Scores:
        return readout.logprob("answers").exp()


class Logit(Metric):
    endings = ("answers",)

    def score(self, readout: Readout) -> Scores:
        return readout.unnormalised_logprob("answers")

    def check(self, prompts: Prompts) -> None:
        super().check(prompts)
        if prompts.answers.shape[1] > 1:
            example = int((prompts.answers[:, -1] >= 0).nonzero()[0])
            raise LensError(f"logit needs one-token answers, and example {example} has more; use logprob")


class LogitDiff(Metric):
    endings = ("answers", "foils")

    def score(self, readout: Readout) -> Scores:
        return readout.unnormalised_logprob("answers") - readout.unnormalised_logprob("foils")

    def check(self, prompts: Prompts) -> None:
        super().check(prompts)
        if prompts.foils is None:
            raise LensError(f"{self.name} needs a contrasting answer; add a column 'foil', or use logprob")


class ProbDiff(LogitDiff):
    def score(self, readout: Readout) -> Scores:
        return readout.logprob("answers").exp() - readout.logprob("foils").exp()


class Accuracy(Metric):
    endings = ("answers", "foils")
    differentiable = False

    def score(self, readout: Readout) -> Scores:
        if "foils" in readout.targets.endings:
            right = readout.unnormalised_logprob("answers") > readout.unnormalised_logprob("foils")
        else:
            right = readout.is_greedy("answers")
        return right.to(readout.logits.vectors.dtype)


class KL(Metric):
    """KL(clean ‖ intervened) of the next token."""

    divergence = True

    def score(self, readout: Readout) -> Scores:
        def divergence(logits: Float[Tensor, "example variant vocab"], examples: slice) -> Scores:
            clean = readout.clean.logprobs[examples]
            log_ratios = clean[:, None] - logits.log_softmax(-1)
            return (log_ratios @ clean.exp()[..., None])[..., 0]

        return readout.of_whole_vocabulary(divergence).clamp(min=0)


@dataclass(frozen=True)
class UsersMetric(Metric):
    """`function(logits, clean_logits, example)`, of rows [row, vocab] at the prompt's last token, gives [row]."""

    function: Callable[..., Tensor]

    def check(self, prompts: Prompts) -> None:
        try:
            # A compiled function has no signature to check.
            with suppress(ValueError):
                inspect.signature(self.function).bind("logits", "clean_logits", "example")
        except TypeError as error:
            raise LensError(f"the metric {self.name} must take (logits, clean_logits, example)") from error

    def score(self, readout: Readout) -> Scores:
        def by_row(logits: Float[Tensor, "example variant vocab"], examples: slice) -> Scores:
            clean = readout.clean.whole[examples, None].expand_as(logits)
            example = readout.examples[examples].repeat_interleave(logits.shape[1]).to(logits.device)
            version = clean._version
            scores = self.function(logits.flatten(0, 1), clean.flatten(0, 1), example)
            if clean._version != version:
                raise LensError(f"the metric {self.name} changed clean_logits in place; work on a copy")
            return self._checked(scores, example).to(logits).view(logits.shape[:2])

        return readout.of_whole_vocabulary(by_row)

    def _checked(self, scores: object, example: Tensor) -> Tensor:
        if not isinstance(scores, Tensor) or scores.shape != example.shape:
            found = f"shape {list(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            raise LensError(
                f"the metric {self.name} must return a tensor of shape [row], {[len(example)]}, not {found}"
            )
        if not scores.isfinite().all():
            bad = int(example[~scores.isfinite().to(example.device)][0])
            raise LensError(f"the metric {self.name} returned NaN or an infinity for example {bad}")
        # A view would keep all of the logits in memory.
        return scores.clone()


_BUILT_IN = [
    LogitDiff("logit_diff"),
    LogProb("logprob"),
    Prob("prob"),
    ProbDiff("prob_diff"),
    Logit("logit"),
    Accuracy("accuracy"),
    KL("kl"),
]
NAMED = {metric.name: metric for metric in _BUILT_IN}

type MetricLike = str | Metric | Callable[..., Tensor]
type Metrics = MetricLike | Iterable[MetricLike] | None


def choose_metrics(prompts: Prompts, metric: Metrics) -> tuple[Metric, ...]:
    """The metrics that a user asked for, each checked against the prompts and under a name of its own."""
    if metric is None:
        metric = "logprob" if prompts.foils is None else "logit_diff"
    wanted = list(metric) if isinstance(metric, Iterable) and not isinstance(metric, str) else [metric]
    if not wanted:
        raise LensError("no metric was chosen")
    chosen: dict[str, Metric] = {}
    for each in dict.fromkeys(map(_as_metric, wanted)):
        each.check(prompts)
        while each.name in chosen or NAMED.get(each.name, each) != each:
            each = replace(each, name=f"my_{each.name}")
        chosen[each.name] = each
    return tuple(chosen.values())


def choose_metric(prompts: Prompts, metric: MetricLike | None, differentiable: bool = False) -> Metric:
    chosen, *others = choose_metrics(prompts, metric)
    if others:
        raise LensError(f"give one metric here, not {1 + len(others)}")
    if differentiable and not chosen.differentiable:
        raise LensError(f"{chosen.name} has no gradient; use logit_diff, logprob, prob_diff or kl")
    return chosen


def _as_metric(metric: object) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if callable(metric):
        name = getattr(metric, "__name__", "")
        return UsersMetric(name if name.isidentifier() else "custom", metric)
    check_choice("metric", metric, NAMED)
    return NAMED[str(metric)]
