"""The simplest formula that explains a given share of a head's variance over the cube."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from lnf_lens.boolean.normal_form.formulas import Average, Constant, DecisionList, Formula, Gate, Linear

EXPLAINED = 0.95
# A spread below this share of the head's values is rounding.
_ROUNDING = 1e-12


class Description(NamedTuple):
    """`spread` is the head's standard deviation over the cube, and `explained` the formula's share of its square."""

    formula: Formula
    explained: float
    spread: float

    def digits(self, least: float) -> int:
        """To suit the share `least` that it had to explain, even where a large constant takes the first."""
        if isinstance(self.formula, Constant):
            return 6
        precision = self.spread * max(1 - least, 1e-10) ** 0.5 / 2
        size = abs(self.formula.rest) + 2 * self.spread
        return 1 + max(1, int(np.log10(size / precision) + 0.5))

    def text(self, least: float = EXPLAINED, extra_digits: int = 0) -> str:
        return self.formula.text(self.digits(least) + extra_digits)


def simplest(
    log_s: Float[np.ndarray, " token"], v: Float[np.ndarray, " token"], least: float = EXPLAINED
) -> Description:
    """The first kind of formula that explains the share `least`, with as few of the strongest bits as it can."""
    exact = Average.of_head(log_s, v)
    # An axis for each bit, with index 1 where it is active.
    outputs = exact.table().reshape([2] * len(exact.bits))
    mean, variance = float(outputs.mean()), float(outputs.var())
    # A token's value can be huge where it gets almost no attention, so sizes are weighed by the attention.
    size = Average.of_head(log_s, np.abs(v)).table().max()
    if variance**0.5 <= _ROUNDING * size:
        return Description(exact.over(Constant, np.arange(0)).shifted(mean - exact.rest), 1.0, 0.0)

    influences = [np.square(np.diff(outputs, axis=bit)).mean() for bit in exact.bits]
    strongest_first = np.argsort(np.negative(influences), kind="stable")
    # The head's mean for each pattern of its k strongest bits, which is the best that any formula of those could be.
    best = [outputs.transpose(strongest_first).ravel()]
    while len(best[0]) > 2:
        best.insert(0, best[0].reshape(-1, 2).mean(1))

    for kind in (Linear, Gate, DecisionList, Average):
        for count, ideal in enumerate(best, 1):
            formula = exact.over(kind, strongest_first[:count])
            if ideal.var() < least * variance or not formula.suits_its_weights:
                continue
            errors = ideal - formula.table()
            explained = float(ideal.var() - errors.var()) / variance
            if explained >= least:
                # The bits that are left out have an average effect, which the shift takes up.
                return Description(formula.shifted(float(errors.mean())), min(explained, 1.0), variance**0.5)
    return Description(exact, 1.0, variance**0.5)
