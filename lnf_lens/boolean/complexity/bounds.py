"""The search for the tightest bounds on one function's head complexity within a time budget."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from lnf_lens import limits
from lnf_lens.boolean.complexity import constructions
from lnf_lens.boolean.complexity.certificate import Certificate
from lnf_lens.boolean.complexity.degree import Witness, find_witness_by_restriction
from lnf_lens.boolean.complexity.fit import ENOUGH_MARGIN, Fits, hinge
from lnf_lens.boolean.complexity.rounding import round_fits, smaller_heads
from lnf_lens.boolean.functions.function import BooleanFunction, FunctionLike
from lnf_lens.errors import LensError, check_range
from lnf_lens.progress import progress_bar
from lnf_lens.report.display import Shown

_MOST_PARAMETERS = 2400
# What checking one head on one input takes, with room to spare.
_VERIFY_SECONDS = 3e-7


@dataclass(frozen=True, repr=False)
class HeadComplexity(Shown):
    """lower ≤ H* ≤ upper, where H* is the fewest heads with which the one-layer model computes the function."""

    function: BooleanFunction
    certificate: Certificate
    seconds: float

    @property
    def lower(self) -> int:
        return self.certificate.lower

    @property
    def upper(self) -> int:
        return self.certificate.upper

    def to_frame(self) -> pd.DataFrame:
        row = {"function": self.function.name, "lower": self.lower, "upper": self.upper, "seconds": self.seconds}
        return pd.DataFrame([row])

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return f"{self.certificate!r}, proved", self.to_frame()


def head_complexity(function: FunctionLike, budget: float = 60, seed: int = 0) -> HeadComplexity:
    """Proved bounds on H*. The search ends when they meet, after `budget` seconds, or on Ctrl-C.

    The lower bound is the threshold degree, which H* can exceed. So a gap may be real, and then takes the whole budget.
    """
    function, started = BooleanFunction.parse(function), time.monotonic()
    check_range("the count of bits for head complexity", function.bits, 1, limits.CERTIFY_BITS)
    if not 0 <= budget < math.inf:
        raise LensError(f"budget must be a number of seconds, not {budget}")
    if profile := constructions.weight_profile(function):
        solution = constructions.symmetric_heads(profile)
        proofs = len(solution[1]), constructions.symmetric_witness(profile), *solution
    else:
        search = _Search(function, started, budget, seed)
        # Threads only slow the small matrices of few bits.
        with suppress(KeyboardInterrupt), search.bar, threadpool_limits(1 if function.bits < 9 else None):
            search.run()
        proofs = *search.lower, *search.solution
    return HeadComplexity(function, Certificate.of(function.truth_table, *proofs).verify(), time.monotonic() - started)


class _Search:
    """`lower` and `solution` are valid proofs at every moment."""

    def __init__(self, function: BooleanFunction, started: float, budget: float, seed: int) -> None:
        self.signs, self.bits, self.started, self.budget = function.signs, function.bits, started, budget
        self.random, self.bar = np.random.default_rng(seed), progress_bar("certifying", budget)
        self.lower: tuple[int, Witness] = 1, {int(self.signs.argmax()): 1, int(self.signs.argmin()): -1}
        self.solution = constructions.covering_heads(function)
        self.best: Fits | None = None

    @property
    def upper(self) -> int:
        return len(self.solution[1])

    @property
    def deadline(self) -> float:
        return self.started + self.budget - _VERIFY_SECONDS * self.upper * len(self.signs)

    def _searching(self) -> bool:
        """The last 3% of the budget is for making the integers small."""
        now = time.monotonic()
        self.bar.update(min(now - self.started, self.budget) - self.bar.n)
        return self.lower[0] < self.upper and now < self.deadline - 0.03 * self.budget

    def run(self) -> None:
        self._raise_lower(self.started + self.budget / 10)
        self._climb()
        self._raise_lower(min(time.monotonic() + self.budget / 4, self.deadline))
        self._descend()
        if self.best is not None:
            heads = smaller_heads(self.best, min(self.deadline, time.monotonic() + 2))
            if heads is not None and np.abs(heads).max() < np.abs(self.solution[1]).max():
                self.solution = 0, heads.tolist()

    def _raise_lower(self, deadline: float) -> None:
        while self._searching() and (witness := find_witness_by_restriction(self.signs, self.lower[0], deadline)):
            self.lower = self.lower[0] + 1, witness

    def _climb(self) -> None:
        """Add heads until a fit succeeds. A parameter can put right about two inputs."""
        heads, per_head = self.lower[0], 2 * self.bits + 1
        while self._searching() and heads < self.upper and heads * per_head <= _MOST_PARAMETERS:
            loss = self._attempt(Fits.random(self.signs[None], heads, self.random), gain=0.1)
            heads += int(np.clip(0.7 * loss / per_head, 1, 3 * heads))

    def _descend(self) -> None:
        """Take turns: drop a head from the best fit, start afresh with one head fewer, start afresh with any fewer."""
        for turn in count():
            most = min(self.upper - 1, _MOST_PARAMETERS // (2 * self.bits + 1))
            if not self._searching():
                return
            if self.best is not None and turn % 3 == 0:
                while self._searching() and not self._attempt(self._best_less_one()):
                    pass
            else:
                heads = most if turn % 3 == 1 else int(self.random.integers(self.lower[0], most + 1))
                self._attempt(Fits.random(self.signs[None], heads, self.random), gain=0.02 if heads == most else 0.1)

    def _best_less_one(self) -> Fits:
        assert self.best is not None
        return self.best.without_head(int(self.random.integers(self.upper)))

    def _attempt(self, fit: Fits, gain: float = 0.02) -> float:
        """Run one fit until it succeeds or stalls, and return its loss: 0 just where it succeeded."""
        margins = fit.margins()
        while margins.min() < ENOUGH_MARGIN:
            margins = fit.step()
            if fit.stalled(margins, 20, gain)[0] or not self._searching():
                return float(hinge(margins)[0])
        heads, rounded = round_fits(fit)
        if rounded[0]:
            self.solution, self.best = (0, heads[0].tolist()), fit
        return float(not rounded[0])
