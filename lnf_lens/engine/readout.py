"""What a metric can ask of the logits. Each answer is computed on first use, so a metric pays only for what it asks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lnf_lens.engine.logits import Logits
from lnf_lens.engine.targets import Targets
from lnf_lens.prompts.endings import NO_TOKEN

Scores = Float[Tensor, "example variant"]
# Whole rows of logits are made this many numbers at a time, which the allocator can reuse without page faults.
_LOGITS_AT_ONCE = 2**23 - 2**16


@dataclass(frozen=True)
class CleanLogits:
    """The unedited prompts' logits at their last token, from the first variant of `logits`."""

    logits: Logits

    @cached_property
    def whole(self) -> Float[Tensor, "example vocab"]:
        return self.logits.whole(self.logits.vectors[:, 0, 0].detach())

    @cached_property
    def logprobs(self) -> Float[Tensor, "example vocab"]:
        return self.whole.log_softmax(-1)


@dataclass(frozen=True)
class Readout:
    """Some variants' outputs on one batch. `examples` are the rows' numbers among all the prompts."""

    logits: Logits
    targets: Targets
    clean: CleanLogits
    examples: Int[Tensor, " example"]

    def logprob(self, ending: str) -> Scores:
        """The log-probability of the "answers" or the "foils", with teacher forcing, summed over a set's members."""
        # The two come from separate products, whose rounding could put a probability above 1.
        return (self.unnormalised_logprob(ending) - self._first_normaliser).clamp(max=0)

    def unnormalised_logprob(self, ending: str) -> Scores:
        """`logprob` without the first token's normaliser, which costs a whole unembedding and cancels in a difference.

        For an answer of one token, that is its logit.
        """
        ids, slots = self._ending(ending)
        columns = self.logits.columns(self.targets.endings[ending].ids.flatten(1).clamp(min=0))
        at_own_slot = slots.flatten(1)[:, None, None]
        logits = columns.take_along_dim(at_own_slot, dim=2)[:, :, 0]
        normalisers = self._later_normalisers.take_along_dim(at_own_slot[:, :, 0], dim=2)
        by_token = (logits - normalisers).unflatten(2, ids.shape[1:])
        by_member = by_token.where(ids[:, None] != NO_TOKEN, 0).sum(3)
        return by_member.where(ids[:, None, :, 0] != NO_TOKEN, -torch.inf).logsumexp(2)

    def is_greedy(self, ending: str) -> Bool[Tensor, "example variant"]:
        """Whether greedy decoding gives one of the members."""
        ids, slots = self._ending(ending)
        chosen = self.top_tokens.take_along_dim(slots.flatten(1)[:, None], dim=2).unflatten(2, ids.shape[1:])
        is_real = ids[:, None] != NO_TOKEN
        matches = ((chosen == ids[:, None]) | ~is_real).all(3)
        return (matches & is_real[..., 0]).any(2)

    @cached_property
    def top_tokens(self) -> Int[Tensor, "example variant slot"]:
        peaks, tokens, first = [], [], 0
        for block in self.logits.blocks(self.logits.vectors):
            peak = block.max(-1)
            peaks.append(peak.values)
            tokens.append(first + peak.indices)
            first += block.shape[-1]
        best_block = torch.stack(peaks).argmax(0, keepdim=True)
        return torch.stack(tokens).gather(0, best_block)[0]

    def of_whole_vocabulary(self, score: Callable[[Float[Tensor, "example variant vocab"], slice], Tensor]) -> Scores:
        """`score(logits, examples)` at the prompt's last token, a few examples and variants at a time."""
        vectors = self.logits.vectors[:, :, 0]
        rows = max(1, _LOGITS_AT_ONCE // self.logits.vocabulary_size)
        step = max(1, rows // vectors.shape[1])
        scores = []
        for start in range(0, len(vectors), step):
            examples = slice(start, start + step)
            parts = [score(self.logits.whole(part), examples) for part in vectors[examples].split(rows, dim=1)]
            scores.append(torch.cat(parts, dim=1))
        return torch.cat(scores)

    def _ending(self, ending: str) -> tuple[Int[Tensor, "example member token"], Int[Tensor, "example member token"]]:
        ids, slots = torch.stack(self.targets.endings[ending]).to(self.logits.vectors.device)
        return ids, slots

    @cached_property
    def _first_normaliser(self) -> Scores:
        return self._normalisers(self.logits.vectors[:, :, 0])

    @cached_property
    def _later_normalisers(self) -> Float[Tensor, "example variant slot"]:
        """Zero at slot 0 and in the padding."""
        by_slot = self.logits.vectors.transpose(1, 2)
        normalisers = by_slot.new_zeros(by_slot.shape[:3])
        if self.targets.is_fed.any():
            fed = tuple(self.targets.is_fed.nonzero().T.to(by_slot.device))
            normalisers = normalisers.index_put(fed, self._normalisers(by_slot[fed]))
        return normalisers.transpose(1, 2)

    def _normalisers(self, vectors: Float[Tensor, "*row width"]) -> Float[Tensor, "*row"]:
        return torch.stack([_logsumexp(block) for block in self.logits.blocks(vectors.contiguous())]).logsumexp(0)


def _logsumexp(logits: Float[Tensor, "*row block"]) -> Float[Tensor, "*row"]:
    if logits.requires_grad:
        return logits.logsumexp(-1)
    # In place, the block stays in the cache.
    peak = logits.amax(-1)
    return logits.sub_(peak[..., None]).exp_().sum(-1).log_() + peak
