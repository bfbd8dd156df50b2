"""One head as a formula that a person can read.

Measure a head from its quiet corner, the input with the least denominator, and call a bit active (y = 1) where it
differs from that. The head is then a weighted average of its value m₀ there and a value m for each active bit:

    φ = (m₀ + Σ w m y) / (1 + Σ w y)

Small weights make that a linear function, and large ones a switch. Adding a constant to the head moves no weight.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Float, Int, Shaped
from scipy.special import logsumexp, softmax

Table = Float[np.ndarray, " _pattern"]
# Where a 1 draws exactly as much attention as a 0, each w is 0 and each m infinite. So small a gap keeps their product.
_LEAST_GAP = 1e-12


@dataclass(frozen=True, eq=False)
class Formula(ABC):
    """Over some `bits`, counted from 0: the value at which each is `active_at`, its weight w and its value m."""

    kind: ClassVar[str]
    rest: float
    bits: Int[np.ndarray, " bit"]
    active_at: Int[np.ndarray, " bit"]
    log_weights: Float[np.ndarray, " bit"]
    values: Float[np.ndarray, " bit"]

    @abstractmethod
    def table(self) -> Table:
        """Its value for each pattern of active bits, with its first bit the most significant."""

    @abstractmethod
    def text(self, digits: int) -> str: ...

    def rounded(self, digits: int) -> Self:
        """The formula that `text` prints, with no further digits."""
        values = np.array([rounded(value, digits) for value in self.values])
        return replace(self, rest=rounded(self.rest, digits), values=values)

    @property
    def suits_its_weights(self) -> bool:
        return True

    def __call__(self, x: Shaped[np.ndarray, "input _every_bit"]) -> Float[np.ndarray, " input"]:
        pattern = np.zeros(len(x), int)
        for bit, active_at in zip(self.bits, self.active_at, strict=True):
            pattern = 2 * pattern + (x[:, bit] == active_at)
        return self.table()[pattern]

    def over(self, kind: type["Formula"], places: Int[np.ndarray, " _place"]) -> "Formula":
        """Another kind of formula, with the bits at these places alone."""
        return kind(self.rest, self.bits[places], self.active_at[places], self.log_weights[places], self.values[places])

    def shifted(self, by: float) -> Self:
        return replace(self, rest=self.rest + by, values=self.values + by)

    def _condition(self, place: int) -> str:
        return f"x{self.bits[place] + 1} is {self.active_at[place]}"


class Constant(Formula):
    kind = "constant"

    def table(self) -> Table:
        return np.array([self.rest])

    def text(self, digits: int) -> str:
        return _number(self.rest, digits)


class Linear(Formula):
    kind = "linear"

    @property
    def suits_its_weights(self) -> bool:
        return bool((self.log_weights < 0).all())

    @property
    def _slopes(self) -> Float[np.ndarray, " _bit"]:
        return np.exp(self.log_weights) * (self.values - self.rest)

    def table(self) -> Table:
        table = np.array([self.rest])
        # Each bit doubles the table: the patterns so far, and then the same with that bit active.
        for slope in self._slopes[::-1]:
            table = np.concatenate([table, table + slope])
        return table

    def _in_x(self) -> tuple[float, Float[np.ndarray, " _bit"]]:
        """The constant and the slopes. x is 1 − y for a bit that is active at 0."""
        constant = float(self.rest + self._slopes[self.active_at == 0].sum())
        return constant, np.where(self.active_at == 0, -self._slopes, self._slopes)

    def rounded(self, digits: int) -> Self:
        constant, slopes = self._in_x()
        rest, ones = rounded(constant, digits), np.ones_like(self.active_at)
        values = rest + np.array([rounded(slope, digits) for slope in slopes])
        return replace(self, rest=rest, active_at=ones, log_weights=np.zeros(len(ones)), values=values)

    def text(self, digits: int) -> str:
        constant, slopes = self._in_x()
        terms = [f"{_signed(slopes[place], digits)} x{self.bits[place] + 1}" for place in np.argsort(self.bits)]
        return " ".join([_number(constant, digits), *terms])


class Gate(Formula):
    kind = "gate"

    @property
    def suits_its_weights(self) -> bool:
        return bool((self.log_weights > 0).all())

    def table(self) -> Table:
        table = np.full(2 ** len(self.bits), self.values.mean())
        table[0] = self.rest
        return table

    def rounded(self, digits: int) -> Self:
        return Formula.rounded(replace(self, values=np.full(len(self.bits), self.values.mean())), digits)

    def text(self, digits: int) -> str:
        conditions = " or ".join(map(self._condition, np.argsort(self.bits)))
        return f"{_number(self.values.mean(), digits)} if {conditions}, else {_number(self.rest, digits)}"


class DecisionList(Gate):
    kind = "decision_list"
    rounded = Formula.rounded

    def table(self) -> Table:
        table = np.full([2] * len(self.bits), self.rest)
        # A heavier bit writes over the lighter ones.
        for place in np.argsort(self.log_weights):
            np.moveaxis(table, place, 0)[1] = self.values[place]
        return table.ravel()

    def text(self, digits: int) -> str:
        heaviest_first = np.argsort(self.log_weights)[::-1]
        cases = [f"{_number(self.values[place], digits)} if {self._condition(place)}" for place in heaviest_first]
        return ", else ".join([*cases, _number(self.rest, digits)])


class Average(Formula):
    kind = "average"

    @classmethod
    def of_head(cls, log_s: Float[np.ndarray, " token"], v: Float[np.ndarray, " token"]) -> "Average":
        """Exactly the head with these attention logits and values, however sharp its attention."""
        count = len(log_s) // 2
        bits = np.arange(count)
        active_at = (log_s[count:-1] >= log_s[:count]).astype(int)
        active, quiet = bits + count * active_at, bits + count * (1 - active_at)
        at_rest = np.append(quiet, 2 * count)
        # An active bit swaps its quiet token for a louder one. This share of the louder one's weight is new.
        new_share = -np.expm1(-np.maximum(log_s[active] - log_s[quiet], _LEAST_GAP))
        log_weights = log_s[active] + np.log(new_share) - logsumexp(log_s[at_rest])
        values = v[quiet] + (v[active] - v[quiet]) / new_share
        return cls(float(softmax(log_s[at_rest]) @ v[at_rest]), bits, active_at, log_weights, values)

    def table(self) -> Table:
        means, log_totals = np.array([self.rest]), np.zeros(1)
        for log_weight, value in zip(self.log_weights[::-1], self.values[::-1], strict=True):
            with_bit = np.logaddexp(log_totals, log_weight)
            moved = means + np.exp(log_weight - with_bit) * (value - means)
            means, log_totals = np.concatenate([means, moved]), np.concatenate([log_totals, with_bit])
        return means

    def rounded(self, digits: int) -> Self:
        exponents, fractions = np.divmod(self.log_weights / np.log(10), 1)
        leading = np.array([rounded(10**fraction, digits) for fraction in fractions])
        return replace(super().rounded(digits), log_weights=np.log(leading) + exponents * np.log(10))

    def text(self, digits: int) -> str:
        terms = [
            f"{_number(self.values[place], digits)} (weight {_weight(self.log_weights[place], digits)} if "
            f"{self._condition(place)})"
            for place in np.argsort(self.bits)
        ]
        return f"the average of {_number(self.rest, digits)} (weight 1), {', '.join(terms)}"


def rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}") + 0.0


def _number(value: float, digits: int) -> str:
    """So many significant digits, with no exponent for a large number."""
    return f"{rounded(value, digits):.15g}".replace("-", "−")


def _signed(value: float, digits: int) -> str:
    return f"{'−' if value < 0 else '+'} {_number(abs(value), digits)}"


def _weight(log_weight: float, digits: int) -> str:
    """From its logarithm, since it may be beyond any float."""
    exponent, fraction = divmod(log_weight / np.log(10), 1)
    if abs(exponent) < 4:
        return _number(np.exp(log_weight), digits)
    return f"{_number(10**fraction, digits)}e{_number(exponent, 12)}"
