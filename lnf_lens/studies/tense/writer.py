"""The writer: the head whose opposite-tense patch does most, if that is a fair share of the whole effect."""

from dataclasses import dataclass

import numpy as np

from lnf_lens.engine.parts import Head
from lnf_lens.interventions.edges import EdgeTable
from lnf_lens.report.display import head_name, with_interval
from lnf_lens.statistics import estimate

LEAST_SHARE = 0.1
Estimate = tuple[float, float, float]


@dataclass(frozen=True)
class Leader:
    """The head with the largest patch drop. `gap` is the whole effect, and `share` the head's part of it."""

    head: Head
    gap: Estimate
    share: Estimate

    @classmethod
    def of(cls, table: EdgeTable) -> "Leader":
        drops, gaps = table.drops("patch"), table.effects.gaps[0].values()
        best = int(np.argmax(drops.mean(0)))
        share, low, high = np.concatenate(table.effects.sample.ratio(drops[:, [best]], gaps[:, None])).tolist()
        return cls(table.heads[best], estimate(gaps, table.effects.examples["group"]), (share, low, high))

    @property
    def is_writer(self) -> bool:
        share, low, _ = self.share
        return self.gap[1] > 0 and share >= LEAST_SHARE and low > 0

    def answer(self, among_layers: str) -> str:
        """`sentence`, in short."""
        if not self.gap[1] > 0:
            return (
                "Changing the source's tense does not clearly move the model towards that tense, so no head writes it."
            )
        share, name = with_interval(*self.share, ".0%"), head_name(self.head)
        if self.is_writer:
            return (
                f"The head with the largest single share of the tense{among_layers}, its writer, is {name}, with "
                f"{share} of the whole effect."
            )
        return (
            f"No head{among_layers} clearly carries a tenth of the whole effect: the leading one, {name}, has {share}."
        )

    def sentence(self, among_layers: str) -> str:
        gap, share = with_interval(*self.gap), with_interval(*self.share, ".0%")
        if not self.gap[1] > 0:
            return no_effect_sentence("tense", self.gap, "so no head can be called its writer")
        whole = f"the whole effect, which is a drop of {gap} in the logit difference when the source's tense changes"
        if self.is_writer:
            return f"The writer{among_layers} is {head_name(self.head)}, which carries {share} of {whole}."
        return (
            f"There is no writer{among_layers}: that takes {LEAST_SHARE:.0%} of {whole}, and clearly more than none. "
            f"The leading head, {head_name(self.head)}, carries {share}."
        )


def no_effect_sentence(feature: str, gap: Estimate, consequence: str) -> str:
    """For a gap that is not clearly above zero."""
    verdict = "an effect the wrong way" if gap[2] < 0 else "no clear effect"
    return (
        f"Changing the source's {feature} lowers the logit difference by {with_interval(*gap)}. That is {verdict}, "
        f"{consequence}."
    )
