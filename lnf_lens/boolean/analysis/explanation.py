"""Whether the heads' formulas compute the function in the heads' place, and the whole model in a sentence."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lnf_lens.boolean.analysis.descriptions import Descriptions, describe_heads
from lnf_lens.boolean.analysis.redundancy import Redundancy, redundancy
from lnf_lens.boolean.functions.cube import input_label
from lnf_lens.boolean.functions.function import BooleanFunction, FunctionLike
from lnf_lens.boolean.normal_form.lnf import LNF
from lnf_lens.boolean.normal_form.simplest import EXPLAINED
from lnf_lens.errors import LensError
from lnf_lens.interventions import hooks
from lnf_lens.interventions.joint import intervene
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report.display import Shown

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer

# The shares of each head's variance that are tried in turn. The last gives the heads themselves.
_DETAILS = (EXPLAINED, 0.99, 0.999, 0.9999, 1.0)
_MOST_LISTED = 4
_MOST_EXTRA_DIGITS = 15


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Shown):
    """Formulas that compute a function in the place of a model's heads, as `explain` gives them.

    `needed` says which heads flip an input when they alone are mean-ablated. `sentence` states the whole model, where
    it works by vetoes, and is None elsewhere.

    >>> explain(LNF.from_coefficients([[2, 2]], [-1], [[0, 0]], [1]), "x1 | x2").sentence
    'The model says 1, except that head 0 vetoes 00.'
    """

    descriptions: Descriptions
    needed: Bool[np.ndarray, " head"]
    sentence: str | None

    @property
    def detail(self) -> float:
        """The share of each head's variance that its formula had to explain, for them to compute the function."""
        return self.descriptions.least

    def to_frame(self) -> pd.DataFrame:
        """The table of `describe_heads`, with the column `needed`."""
        return self.descriptions.to_frame().assign(needed=self.needed)

    def findings(self) -> list[str]:
        """The result of the test, and the `sentence` if there is one."""
        if self.detail == 1:
            tested = (
                f"Only the exact heads compute the function; formulas for {_DETAILS[-2]:.2%} of the variance don't."
            )
        else:
            tested = (
                f"Formulas that explain {100 * self.detail:g}% of each head's variance get the whole truth table right "
                "when hooks put them in the heads' place."
            )
        tested += f" The score is their sum plus {self.descriptions.constant:.15g}, and is positive for a 1."
        return [tested, self.sentence] if self.sentence else [tested]

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return " ".join(self.findings()), self.to_frame()


def explain(model: "HookedTransformer | LNF", function: FunctionLike) -> Explanation:
    """Describe the heads of a model that computes `function`, in just enough detail that the formulas compute it too.

    The test is causal: hooks replace every head's output by its formula's value, and the model runs on every input.

    >>> import lnf_lens as ll
    >>> int(explain(ll.train("x1 ^ x2", heads=2, seeds=4).model(), "x1 ^ x2").needed.sum())
    2
    """
    analysis = redundancy(model, function)
    lnf, function = analysis.lnf, analysis.function
    has_two_logits = not isinstance(model, LNF) and model.cfg.d_vocab_out == 2
    runnable = model if has_two_logits else lnf.to_model()
    return explained(lnf, function, runnable if lnf.heads else None)


def explained(lnf: LNF, function: BooleanFunction, model: "HookedTransformer | None") -> Explanation:
    """With no model to hook, the closed form alone decides."""
    for descriptions in enough_details(lnf, function):
        if model is None or computes_with(model, descriptions.contributions(), function):
            needed = Redundancy(lnf, function).needed
            return Explanation(_with_enough_digits(descriptions, function), needed, veto_sentence(lnf, function))
    raise LensError(f"this model's margin on {function.name} is within its rounding, so no formula can stand for it")


def enough_details(lnf: LNF, function: BooleanFunction) -> Iterator[Descriptions]:
    """Ever finer formulas that compute the function in closed form. That spares a run of the model for the others."""
    for detail in _DETAILS:
        descriptions = describe_heads(lnf, detail)
        scores = (lnf.c + descriptions.contributions().sum(1)).numpy()
        if ((scores > 0) == function.table).all():
            yield descriptions


def _with_enough_digits(descriptions: Descriptions, function: BooleanFunction) -> Descriptions:
    """So that the formulas compute the function as they are printed, too."""
    for extra_digits in range(_MOST_EXTRA_DIGITS):
        printed = replace(descriptions, extra_digits=extra_digits)
        if (printed.printed_score() * function.signs > 0).all():
            break
    return printed


def computes_with(model: "HookedTransformer", outputs: Float[Tensor, "input head"], function: BooleanFunction) -> bool:
    """Whether the model gets the whole truth table right when its heads write just these values."""
    readout = (model.W_U[:, 1] - model.W_U[:, 0]).detach()
    to_score = model.blocks[0].attn.W_O.detach() @ readout
    # For each head, the shortest z that adds 1 to the score.
    unit_z = to_score / to_score.square().sum(1, keepdim=True).clamp(min=torch.finfo(to_score.dtype).tiny)
    prompts = Prompts.from_function(function)

    def described(old: Float[Tensor, "row head d_head"], example: Tensor) -> Float[Tensor, "row head d_head"]:
        return outputs.to(old)[example, :, None] * unit_z

    recipe = hooks.transform(model, prompts, described, layers=[0])
    return bool(intervene(model, prompts, recipe, "accuracy").intervened.all())


def veto_sentence(lnf: LNF, function: BooleanFunction) -> str | None:
    """A head vetoes the inputs on which it is further from an answer than on any input that has that answer.

    The sentence needs every other input to be vetoed, and the model to give that answer everywhere once the vetoing
    heads are kept from going so far.
    """
    contributions, scores = lnf.contributions().numpy(), lnf.score().numpy()
    for answer, sign in ((1, 1), (0, -1)):
        has_answer, votes = function.table == answer, sign * contributions
        if has_answer.all() or not has_answer.any():
            return None
        shortfalls = (votes[has_answer].min(0) - votes).clip(min=0)
        heads = _cover(shortfalls, ~has_answer)
        if heads and (sign * scores + shortfalls[:, heads].sum(1) > 0).all():
            vetoes = [f"head {head} vetoes {_listed(shortfalls[:, head] > 0, function.bits)}" for head in sorted(heads)]
            return f"The model says {answer}, except that {', and '.join(vetoes)}."
    return None


def _cover(shortfalls: Float[np.ndarray, "input head"], wanted: Bool[np.ndarray, " input"]) -> list[int]:
    """Heads that fall short on all the wanted inputs between them, the deepest first. Empty if there are none."""
    heads = []
    while wanted.any():
        depths = shortfalls[wanted].sum(0)
        if not depths.any():
            return []
        heads.append(int(depths.argmax()))
        wanted = wanted & (shortfalls[:, heads[-1]] == 0)
    return heads


def _listed(inputs: Bool[np.ndarray, " input"], bits: int) -> str:
    labels = [input_label(index, bits) for index in np.flatnonzero(inputs)[:_MOST_LISTED].tolist()]
    more = int(inputs.sum()) - len(labels)
    return ", ".join(labels) + (f" and {more:,} more" if more else "")
