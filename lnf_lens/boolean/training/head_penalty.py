"""A penalty on whole heads, which takes them from a solved run one at a time.

A run with spare heads spreads its function over them all, so none can just be dropped. Once a run is solved, the
penalty shrinks the spread of its weakest head's values, while the others take over its work. The head then counts as
its mean alone. If the run is solved again, the head stays out. If not, it comes back, and another takes its turn.
"""

from dataclasses import dataclass, fields

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lnf_lens.boolean.normal_form.terms import Terms, Weights

# A turn's steps: under a growing penalty, and in all.
_SHRINKING_STEPS = 150
_TURN_STEPS = 2000


@dataclass
class HeadTurns:
    """For each run: the heads that are out, the one whose turn it is, and those that have had theirs in vain."""

    out: Bool[Tensor, "run head"]
    on_trial: Bool[Tensor, "run head"]
    tried: Bool[Tensor, "run head"]
    age: Int[Tensor, " run"]

    @classmethod
    def before_any(cls, weights: Weights) -> "HeadTurns":
        none = torch.zeros_like(weights.W_Q[:, :, 0, 0], dtype=torch.bool)
        return cls(none, none.clone(), none.clone(), none.sum(1))

    def take(self, rows: Int[Tensor, " row"]) -> "HeadTurns":
        return HeadTurns(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def is_shrinking(self) -> Bool[Tensor, " run"]:
        return self.on_trial.any(1) & (self.age < _SHRINKING_STEPS)

    @property
    def flat(self) -> Bool[Tensor, "run head"]:
        """The heads that count as their means."""
        return self.out | (self.on_trial & ~self.is_shrinking[:, None])

    @property
    def has_one_head(self) -> Bool[Tensor, " run"]:
        return (~self.flat).sum(1) == 1

    def values(self, v: Float[Tensor, "run head token"]) -> Float[Tensor, "run head token"]:
        return torch.where(self.flat[..., None], v.mean(2, keepdim=True), v)

    def penalty(self, v: Float[Tensor, "run head token"]) -> Float[Tensor, ""]:
        strength = self.on_trial * (self.is_shrinking * (self.age / _SHRINKING_STEPS).square())[:, None]
        return (strength * (v - v.mean(2, keepdim=True)).abs().mean(2)).sum()

    def advance(self, solved: Bool[Tensor, " run"], variances: Float[Tensor, "run head"]) -> None:
        """After a step. A run that is solved, or whose turn is over, puts its weakest untried head on trial."""
        self.age += 1
        in_vain = ~solved & self.on_trial.any(1) & (self.age >= _TURN_STEPS)
        self.out |= self.on_trial & solved[:, None]
        self.tried |= self.on_trial & in_vain[:, None]
        starts_over = solved | (self.tried | self.out).all(1)
        self.tried[starts_over] = False

        moves_on = solved | in_vain
        weakest = variances.masked_fill(self.out | self.tried, torch.inf).argmin(1)
        self.on_trial[moves_on] = torch.nn.functional.one_hot(weakest, variances.shape[1]).bool()[moves_on]
        self.age[moves_on] = 0

    def written_into(self, weights: Weights, terms: Terms) -> Weights:
        """The same scores, from weights in which each flat head writes nothing, and the bias carries its mean."""
        b_U = weights.b_U.clone()
        b_U[:, 1] += (terms.v.mean(2) * self.flat).sum(1)
        return weights._replace(W_O=weights.W_O * ~self.flat[..., None, None], b_U=b_U)
