"""Levenberg–Marquardt on the squared hinge loss, for a batch of independent fits with the same shape.

A head is (w₀ + w·(2x − 1)) / D, with D ∝ 1 + Σ exp(θ_i) y_i scaled to mean 1, and y = x or y = 1 − x for the whole
head. So every head is admissible by construction. The constant c is left to the numerators.
"""

from dataclasses import dataclass, fields
from functools import cache

import numpy as np
from jaxtyping import Bool, Float, Int

from lnf_lens.boolean.functions.cube import cube

_THETA_LIMIT = 14.0
_DAMPING = 1e-2
# Fits succeed far more often when the denominators start nearly flat and move more slowly than the numerators.
_THETA_DAMPING = 10.0
# A fit is done once every margin is past this, which leaves room for rounding.
ENOUGH_MARGIN = 0.3
_LEAST_HALF_GAP = 0.01
_LARGEST_START = 5.0
_RESTART_DAMPING = 1e-4


@dataclass
class Fits:
    """A batch of fits in progress. Index it to take some, and add two to join them."""

    signs: Float[np.ndarray, "fit input"]
    w: Float[np.ndarray, "fit head bit_and_one"]
    theta: Float[np.ndarray, "fit head bit"]
    negated: Bool[np.ndarray, "fit head"]
    damping: Float[np.ndarray, " fit"]
    age: Int[np.ndarray, " fit"]
    # The loss at the last check for progress.
    checkpoint: Float[np.ndarray, " fit"]

    @classmethod
    def start(cls, signs: np.ndarray, w: np.ndarray, theta: np.ndarray, negated: np.ndarray) -> "Fits":
        count = len(signs)
        return cls(signs, w, theta, negated, np.full(count, _DAMPING), np.zeros(count, int), np.full(count, np.inf))

    @classmethod
    def random(cls, signs: Float[np.ndarray, "fit input"], heads: int, random: np.random.Generator) -> "Fits":
        count, bits = len(signs), signs.shape[1].bit_length() - 1
        spread = random.choice([0.3, 0.3, 0.3, 1.0], (count, 1, 1))
        by_head = random.normal(-1, 0.2 + spread, (count, heads, 1))
        by_bit = random.normal(0, spread, (count, heads, bits))
        negated = random.random((count, heads)) < 0.5
        return cls.start(signs, np.zeros((count, heads, bits + 1)), by_head + by_bit, negated)

    def __len__(self) -> int:
        return len(self.signs)

    def __getitem__(self, rows: np.ndarray | slice) -> "Fits":
        return Fits(*(getattr(self, field.name)[rows].copy() for field in fields(self)))

    def __add__(self, other: "Fits") -> "Fits":
        return Fits(*(np.concatenate([getattr(self, f.name), getattr(other, f.name)]) for f in fields(self)))

    def denominators(self) -> Float[np.ndarray, "fit head bit_and_one"]:
        """D's coefficients on (1, 2x − 1), the same features that `w` weighs."""
        weights = np.exp(self.theta)
        slopes = weights / (2 + weights.sum(2, keepdims=True)) * (1 - 2 * self.negated[..., None])
        return np.concatenate([np.ones_like(slopes[..., :1]), slopes], axis=2)

    def margins(self) -> Float[np.ndarray, "fit input"]:
        features = features_of(self.theta.shape[2])
        outputs = (self.w @ features) / (self.denominators() @ features)
        return self.signs * outputs.sum(1)

    def settle(self) -> Bool[np.ndarray, " fit"]:
        """Which fits score every true input above every false one. Those get a margin of at least 1."""
        scores = self.signs * self.margins()
        least_true = scores.min(1, where=self.signs > 0, initial=np.inf)
        greatest_false = scores.max(1, where=self.signs < 0, initial=-np.inf)
        half_gap = (least_true - greatest_false) / 2
        solved = half_gap > _LEAST_HALF_GAP
        midpoint = (least_true - half_gap)[solved]
        # Taking k·D from a numerator takes k from the score.
        self.w[solved, 0] -= midpoint[:, None] * self.denominators()[solved, 0]
        self.w[solved] /= half_gap[solved, None, None].clip(max=1)
        return solved

    def restarted_on(self, signs: Float[np.ndarray, "fit input"]) -> "Fits":
        """These heads as the start of fits to other functions."""
        # Passed from fit to fit, the numerators would otherwise grow without end.
        shrinking = _LARGEST_START / np.abs(self.w).max((1, 2), keepdims=True).clip(min=_LARGEST_START)
        fits = Fits.start(signs, self.w * shrinking, self.theta, self.negated)
        fits.damping[:] = _RESTART_DAMPING
        return fits

    def without_head(self, head: int) -> "Fits":
        return Fits.start(self.signs, *(np.delete(part, head, axis=1) for part in (self.w, self.theta, self.negated)))

    def _jacobian(self, inputs: np.ndarray | slice) -> Float[np.ndarray, "fit head parameter input"]:
        """The score's derivatives by w and then θ."""
        features, coefficients = features_of(self.theta.shape[2])[:, inputs], self.denominators()
        inverse = 1 / (coefficients @ features)
        outputs = (self.w @ features) * inverse
        bits = self.theta.shape[2]
        jacobian = np.empty((*self.theta.shape[:2], 2 * bits + 1, features.shape[1]))
        by_w, by_theta = jacobian[:, :, : bits + 1], jacobian[:, :, bits + 1 :]
        np.multiply(features, inverse[:, :, None], out=by_w)
        slopes = coefficients[:, :, 1:, None]
        np.multiply(slopes, by_w[:, :, 1:], out=by_theta)
        by_theta += np.abs(slopes) * (inverse - 1)[:, :, None]
        by_theta *= -outputs[:, :, None]
        return jacobian

    def step(self) -> Float[np.ndarray, "fit input"]:
        """Try one step in each fit, keep it where it lowers the loss, and return the margins."""
        margins = self.margins()
        w_step, theta_step = self._proposed_step(margins)
        old_w, old_theta = self.w, self.theta
        self.w = old_w + w_step
        self.theta = np.clip(old_theta + theta_step.clip(-2, 2), -_THETA_LIMIT, _THETA_LIMIT)

        self._correct_numerators(margins < 1)
        new_margins = self.margins()
        # Written so that a loss of NaN counts as worse.
        worse = ~(hinge(new_margins) < hinge(margins))
        self.w[worse] = old_w[worse]
        self.theta[worse] = old_theta[worse]
        new_margins[worse] = margins[worse]
        self.damping = np.clip(self.damping * np.where(worse, 8.0, 0.3), 1e-13, 1e6)
        self.age += 1
        return new_margins

    def _correct_numerators(self, was_active: Bool[np.ndarray, "fit input"]) -> None:
        """A step in w alone, in which the score is linear. It takes up the error of treating θ as linear too."""
        count, heads, bits = self.theta.shape
        features = features_of(bits)
        by_w = (features / (self.denominators() @ features)[:, :, None]).reshape(count, heads * (bits + 1), -1)
        margins = self.signs * (self.w.reshape(count, 1, -1) @ by_w)[:, 0]
        active = was_active | (margins < 1)
        inputs = _inputs_to_keep(active)
        jacobian = by_w[..., inputs] * active[:, None, inputs]
        residuals = (self.signs * (1 - margins))[:, inputs, None]
        self.w += _damped_solution(jacobian, residuals, self.damping[:, None] * margins.shape[1]).reshape(self.w.shape)

    def _proposed_step(self, margins: Float[np.ndarray, "fit input"]) -> tuple[np.ndarray, np.ndarray]:
        """The changes to w and θ that solve the damped normal equations."""
        count, heads, bits = self.theta.shape
        # Only inputs with a margin below 1 have a loss.
        active = margins < 1
        inputs = _inputs_to_keep(active)
        jacobian = self._jacobian(inputs).reshape(count, heads * (2 * bits + 1), -1)
        if count > 1:
            jacobian *= active[:, None]
        residuals = (self.signs * (1 - margins))[:, inputs, None]

        # A step in θ moves the score in proportion to the head's size, so it is damped in that proportion.
        scale = np.ones((count, heads, 2 * bits + 1))
        scale[:, :, bits + 1 :] = _THETA_DAMPING * (1 + np.square(self.w).sum(2, keepdims=True))
        damping = self.damping[:, None] * scale.reshape(count, -1) * margins.shape[1]
        step = _damped_solution(jacobian, residuals, damping).reshape(count, heads, -1)
        return step[:, :, : bits + 1], step[:, :, bits + 1 :]

    def stalled(self, margins: Float[np.ndarray, "fit input"], patience: int, gain: float) -> Bool[np.ndarray, " fit"]:
        """Every `patience` steps, a fit must have cut its loss by the share `gain`."""
        due, loss = self.age % patience == 0, hinge(margins)
        stalled = due & (loss > (1 - gain) * self.checkpoint)
        self.checkpoint = np.where(due, loss, self.checkpoint)
        return stalled


def _inputs_to_keep(active: Bool[np.ndarray, "fit input"]) -> np.ndarray | slice:
    """A lone fit drops the inputs that are not active. A batch has to keep them all, and mask them."""
    return np.flatnonzero(active[0]) if len(active) == 1 else slice(None)


def _damped_solution(
    jacobian: Float[np.ndarray, "fit parameter input"],
    residuals: Float[np.ndarray, "fit input 1"],
    damping: Float[np.ndarray, "fit #parameter"],
) -> Float[np.ndarray, "fit parameter 1"]:
    normal = jacobian @ jacobian.mT
    diagonal = np.einsum("fpp->fp", normal)
    # A constant can move between heads, so the matrix is singular wherever its rounding swallows the damping.
    diagonal += damping + 1e-14 * diagonal
    return np.linalg.solve(normal, jacobian @ residuals)


def hinge(margins: Float[np.ndarray, "fit input"]) -> Float[np.ndarray, " fit"]:
    """The squared hinge loss, which is 0 once every margin is 1 or more."""
    return np.square(np.maximum(1 - margins, 0)).sum(1)


@cache
def features_of(bits: int) -> Float[np.ndarray, "bit_and_one input"]:
    """(1, 2x − 1) for every input."""
    return np.vstack([np.ones(2**bits), 2.0 * cube(bits).T - 1])
