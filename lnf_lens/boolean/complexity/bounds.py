"""The search for the tightest bounds on one function's head complexity within a time budget."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from lnf_lens import limits
from lnf_lens.boolean.complexity import constructions
from lnf_lens.boolean.complexity.certificate import Certificate
from lnf_lens.boolean.complexity.cones import ConeSearch, Proof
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
# The end of the budget is kept for making the integers small.
_SHRINKING_SHARE = 0.03
_MOST_SHRINKING_SECONDS = 2
# A fit has stalled once so many steps cut its loss by less than a share: a small one if we are patient with it.
_STALL_STEPS = 20
_PATIENT_GAIN = 0.02
_HASTY_GAIN = 0.1


@dataclass(frozen=True, repr=False)
class HeadComplexity(Shown):
    """Proved bounds lower ≤ H* ≤ upper, as `head_complexity` finds them.

    H* is the fewest heads with which the one-layer model computes the function. `certificate` holds both proofs.

    >>> import lnf_lens as ll
    >>> ll.head_complexity("parity:3").certificate
    H* = 3
    """

    function: BooleanFunction
    certificate: Certificate
    seconds: float

    @property
    def lower(self) -> int:
        """No model with fewer heads computes the function."""
        return self.certificate.lower

    @property
    def upper(self) -> int:
        """The certificate's model computes the function with so many heads."""
        return self.certificate.upper

    def to_frame(self) -> pd.DataFrame:
        """One row: function, lower, upper, seconds.

        >>> import lnf_lens as ll
        >>> ll.head_complexity("x1 & x2").to_frame()["upper"].tolist()
        [1]
        """
        row = {"function": self.function.name, "lower": self.lower, "upper": self.upper, "seconds": self.seconds}
        return pd.DataFrame([row])

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return f"{self.certificate!r}, proved", self.to_frame()


def head_complexity(function: FunctionLike, budget: float = 60, seed: int = 0) -> HeadComplexity:
    """Proved bounds on H*, the fewest heads with which a one-layer model computes `function`.

    The search ends when the bounds meet, after `budget` seconds, or on Ctrl-C. The lower bound is the threshold
    degree, or 3 where a proof is found that two heads are too few. H* can exceed both, and a gap that is real takes the
    whole budget.

    >>> bounds = head_complexity("x1 ^ (x2 & ~x3)")
    >>> bounds.lower, bounds.upper
    (2, 2)
    """
    function = BooleanFunction.parse(function)
    started = time.monotonic()
    check_range("the count of bits for head complexity", function.bits, 1, limits.CERTIFY_BITS)
    if not 0 <= budget < math.inf:
        raise LensError(f"budget must be a number of seconds, not {budget}")
    if profile := constructions.weight_profile(function):
        # The output depends only on the count of 1s, and then both proofs are known in closed form.
        c, heads = constructions.symmetric_heads(profile)
        witness = constructions.symmetric_witness(profile)
        certificate = Certificate.of(function.truth_table, len(heads), witness, c, heads)
    else:
        search = _Search(function, started, budget, seed)
        # Threads only slow the small matrices of few bits.
        threads = 1 if function.bits < 9 else None
        with suppress(KeyboardInterrupt), search.bar, threadpool_limits(threads):
            search.run()
        certificate = search.certificate()
    certificate.verify()
    return HeadComplexity(function, certificate, seconds=time.monotonic() - started)


class _LowerProof(NamedTuple):
    bound: int
    witness: Witness
    cones: Proof | None = None


class _UpperProof(NamedTuple):
    c: int
    heads: list[list[int]]


class _Search:
    """Starts from two easy proofs, and tightens them until they meet or the time is up.

    The lower bound rises when linear programs find a witness, or cones. The upper bound falls when a fit of fewer heads
    gets the whole truth table right, and survives rounding to integers. Each proof is replaced in one assignment, so
    both are valid wherever Ctrl-C lands.
    """

    def __init__(self, function: BooleanFunction, started: float, budget: float, seed: int) -> None:
        self.function = function
        self.signs = function.signs
        self.started = started
        self.budget = budget
        self.random = np.random.default_rng(seed)
        self.bar = progress_bar("certifying", budget)
        self.parameters_per_head = 2 * function.bits + 1
        self.most_fitted_heads = _MOST_PARAMETERS // self.parameters_per_head

        # One true input and one false input show that the function needs a head.
        true_input, false_input = int(self.signs.argmax()), int(self.signs.argmin())
        self.lower_proof = _LowerProof(1, {true_input: 1, false_input: -1})
        self.upper_proof = _UpperProof(*constructions.covering_heads(function))
        # The fit that `upper_proof` was rounded from, once there is one.
        self.best_fit: Fits | None = None
        self.cones = ConeSearch(function, program_seconds=budget / 10)
        self.cone_credit = 0.0

    @property
    def lower(self) -> int:
        return self.lower_proof.bound

    @property
    def upper(self) -> int:
        return len(self.upper_proof.heads)

    @property
    def deadline(self) -> float:
        """The end of the budget, less the time that verifying the result will take."""
        verifying = _VERIFY_SECONDS * self.upper * len(self.signs)
        return self.started + self.budget - verifying

    def certificate(self) -> Certificate:
        c, heads = self.upper_proof
        lower, witness, cones = self.lower_proof
        return replace(Certificate.of(self.function.truth_table, lower, witness, c, heads), cones=cones)

    def run(self) -> None:
        self._raise_lower_bound(until=self.started + self.budget / 10)
        self._add_heads_until_a_fit_succeeds()
        self._raise_lower_bound(until=min(time.monotonic() + self.budget / 4, self.deadline))
        self._remove_heads()
        self._shrink_integers()

    def _should_go_on(self) -> bool:
        """Whether a gap is left, and time to work on it. Asking moves the progress bar."""
        now = time.monotonic()
        elapsed = min(now - self.started, self.budget)
        self.bar.update(elapsed - self.bar.n)
        has_time = now < self.deadline - _SHRINKING_SHARE * self.budget
        return has_time and self.lower < self.upper

    def _raise_lower_bound(self, until: float) -> None:
        while self._should_go_on():
            witness = find_witness_by_restriction(self.signs, self.lower, until)
            if not witness:
                return
            self.lower_proof = _LowerProof(self.lower + 1, witness)

    def _add_heads_until_a_fit_succeeds(self) -> None:
        heads = self.lower
        while self._should_go_on() and heads < self.upper and heads <= self.most_fitted_heads:
            loss = self._attempt(self._random_fit(heads), _HASTY_GAIN)
            # The loss tells how many inputs are still wrong, and a parameter can put right about two.
            missing_heads = 0.7 * loss / self.parameters_per_head
            heads += int(np.clip(missing_heads, 1, 3 * heads))

    def _remove_heads(self) -> None:
        """Take turns: drop heads from the best fit, start afresh with one head fewer, start afresh with any fewer.

        While two heads may be enough, each turn is followed by as long a search for a proof that they aren't.
        """
        turns = cycle([self._drop_heads_from_best_fit, self._try_one_fewer, self._try_any_fewer])
        while self._should_go_on():
            take_turn = next(turns)
            started = time.monotonic()
            take_turn()
            self._search_cones(earned=time.monotonic() - started)

    def _search_cones(self, earned: float) -> None:
        # A linear program can overrun its turn. That time is made up to the fits.
        self.cone_credit += earned
        if self.lower != 2 or self.cones.finished or self.cone_credit <= 0 or not self._should_go_on():
            return
        started = time.monotonic()
        self.cones.run(until=min(started + self.cone_credit, self.deadline))
        self.cone_credit -= time.monotonic() - started
        if self.cones.proof:
            self.lower_proof = _LowerProof(3, self.lower_proof.witness, self.cones.proof)

    def _drop_heads_from_best_fit(self) -> None:
        if self.best_fit is None:
            self._try_any_fewer()
            return
        while self._should_go_on():
            dropped = int(self.random.integers(self.upper))
            loss = self._attempt(self.best_fit.without_head(dropped), _PATIENT_GAIN)
            if loss != 0:
                return

    @property
    def _most_heads_to_try(self) -> int:
        return min(self.upper - 1, self.most_fitted_heads)

    def _try_one_fewer(self) -> None:
        self._attempt(self._random_fit(self._most_heads_to_try), _PATIENT_GAIN)

    def _try_any_fewer(self) -> None:
        most = self._most_heads_to_try
        heads = int(self.random.integers(self.lower, most + 1))
        gain = _PATIENT_GAIN if heads == most else _HASTY_GAIN
        self._attempt(self._random_fit(heads), gain)

    def _shrink_integers(self) -> None:
        if self.best_fit is None:
            return
        until = min(self.deadline, time.monotonic() + _MOST_SHRINKING_SECONDS)
        heads = smaller_heads(self.best_fit, until)
        if heads is not None and np.abs(heads).max() < np.abs(self.upper_proof.heads).max():
            self.upper_proof = _UpperProof(0, heads.tolist())

    def _random_fit(self, heads: int) -> Fits:
        return Fits.random(self.signs[None], heads, self.random)

    def _attempt(self, fit: Fits, gain: float) -> float:
        """Run one fit until it stalls, or succeeds and becomes the upper proof. Returns its loss: 0 just on success."""
        margins = fit.margins()
        while margins.min() < ENOUGH_MARGIN:
            margins = fit.step()
            stalled = fit.stalled(margins, _STALL_STEPS, gain)[0]
            if stalled or not self._should_go_on():
                return float(hinge(margins)[0])
        heads, survived_rounding = round_fits(fit)
        if not survived_rounding[0]:
            return 1.0
        self.upper_proof = _UpperProof(0, heads[0].tolist())
        self.best_fit = fit
        return 0.0
