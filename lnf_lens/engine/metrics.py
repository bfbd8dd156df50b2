"""The five metrics, from the logits at the places where an answer or a foil is scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lnf_lens.choices import METRICS
from lnf_lens.errors import LensError, check_choice
from lnf_lens.prompts.endings import NO_TOKEN
from lnf_lens.prompts.prompts import Prompts


def choose_metrics(prompts: Prompts, metric: str | Sequence[str] | None) -> tuple[str, ...]:
    if metric is None:
        return ("logprob" if prompts.foils is None else "logit_diff",)
    metrics = tuple(dict.fromkeys([metric] if isinstance(metric, str) else metric))
    for name in metrics or [None]:
        check_choice("metric", name, METRICS)
    if "logit_diff" in metrics and prompts.foils is None:
        raise LensError("logit_diff needs a contrasting answer; add a column 'foil', or use logprob")
    if "logit" in metrics and prompts.answers.shape[1] > 1:
        example = int((prompts.answers[:, 1] != NO_TOKEN).nonzero()[0])
        raise LensError(f"logit needs one-token answers, and example {example} has a longer one; use logprob")
    return metrics


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Readout(NamedTuple):
    """What the metrics need of the logits. An entry that `Targets` doesn't ask for may hold any finite number."""

    answer: Float[Tensor, "example variant slot"]
    foil: Float[Tensor, "example variant slot"]
    log_normaliser: Float[Tensor, "example variant slot"]
    top: Int[Tensor, "example variant slot"]


@dataclass(frozen=True)
class Targets:
    """The token scored at each slot.

    Slot 0 is the prompt's last token, where both first tokens are scored. The answer's other tokens follow, and then
    the foil's. Each later slot is fed the token before its own (teacher forcing).
    """

    metrics: tuple[str, ...]
    answer: Int[Tensor, "example slot"]
    foil: Int[Tensor, "example slot"]
    fed: Int[Tensor, "example slot"]

    @classmethod
    def of(cls, prompts: Prompts, metrics: tuple[str, ...]) -> "Targets":
        contrast = prompts.foils is not None and not {"logit_diff", "accuracy"}.isdisjoint(metrics)
        foils = prompts.foils if contrast and prompts.foils is not None else torch.full((len(prompts), 1), NO_TOKEN)
        answer_length, foil_length = ((ids != NO_TOKEN).sum(1, keepdim=True) for ids in (prompts.answers, foils))
        slot = torch.arange(int((answer_length + (foil_length - 1).clamp(min=0)).max())).expand(len(prompts), -1)
        in_answer = slot < answer_length
        foil_index = torch.where(in_answer, torch.where(slot == 0, 0, -1), slot - answer_length + 1)
        answer, foil = _pick(prompts.answers, slot), _pick(foils, foil_index)
        fed = torch.where(in_answer, _pick(prompts.answers, slot - 1), _pick(foils, foil_index - 1))
        return cls(metrics, answer, foil, fed.masked_fill((answer == NO_TOKEN) & (foil == NO_TOKEN), NO_TOKEN))

    @property
    def needs_top(self) -> bool:
        return "accuracy" in self.metrics and bool((self.foil == NO_TOKEN).all())

    @property
    def needs_vocabulary(self) -> Bool[Tensor, "example slot"]:
        """Where two columns of the logits are not enough. In a difference, slot 0's normaliser cancels."""
        scored = (self.answer != NO_TOKEN) | (self.foil != NO_TOKEN)
        if not self.needs_top and {"logprob", "prob"}.isdisjoint(self.metrics):
            scored[:, 0] = False
        return scored

    def score(self, readout: Readout) -> dict[str, Float[Tensor, "example variant"]]:
        answer, foil, log_normaliser, top = (part.cpu() for part in readout)
        in_answer, in_foil = (self.answer != NO_TOKEN)[:, None], (self.foil != NO_TOKEN)[:, None]
        # The two come from separate products, whose rounding could put a probability above 1.
        logprob = (answer - log_normaliser).clamp(max=0).where(in_answer, 0).sum(-1)
        normalisers = log_normaliser * (in_answer.to(answer.dtype) - in_foil.to(answer.dtype))
        logit_diff = (answer.where(in_answer, 0) - foil.where(in_foil, 0) - normalisers).sum(-1)
        right = ((top == self.answer[:, None]) | ~in_answer).all(-1) if self.needs_top else logit_diff > 0
        values = (logit_diff, logprob, logprob.exp(), answer[..., 0], right.to(answer.dtype))
        return {name: value for name, value in zip(METRICS, values, strict=True) if name in self.metrics}


def _pick(tokens: Int[Tensor, "example token"], index: Int[Tensor, "example slot"]) -> Int[Tensor, "example slot"]:
    inside = (index >= 0) & (index < tokens.shape[1])
    return tokens.gather(1, index * inside).masked_fill(~inside, NO_TOKEN)
