"""Linear probes, tested on verbs that they were not trained on."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.stats import ortho_group
from sklearn.linear_model import ridge_regression

Features = Float[np.ndarray, "example feature"]
Labels = Bool[np.ndarray, " example"]
FOLDS = 4
_SHRINKAGE = 0.5


@dataclass(frozen=True)
class Probe:
    """Says true where `x @ weights > threshold`. The weights are in the features' own coordinates."""

    weights: Float[np.ndarray, " feature"]
    threshold: float

    @classmethod
    def fit(cls, x: Features, y: Labels) -> "Probe":
        """Ridge regression, whose penalty follows the median variance, so that a few huge coordinates don't set it."""
        mean, targets = x.mean(0, dtype=float), np.where(y, 1.0, -1.0)
        centred = x - mean
        variances = np.square(centred).mean(0)
        alpha = _SHRINKAGE * len(x) * (np.median(variances) + 1e-6 * variances.mean()) + 1e-12
        weights = ridge_regression(centred, targets - targets.mean(), alpha, solver="cholesky", check_input=False)
        return cls(weights, float(mean @ weights - targets.mean()))

    def right(self, x: Features, y: Labels) -> Labels:
        return (x @ self.weights > self.threshold) == y


def folds_by_group(groups: pd.Series | np.ndarray, count: int = FOLDS, seed: int = 0) -> Int[np.ndarray, " example"]:
    """A fold for each example, the same for all of a group's."""
    codes, labels = pd.factorize(np.asarray(groups))
    return np.random.default_rng(seed).permutation(len(labels))[codes] % count


def held_out(x: Features, y: Labels, folds: np.ndarray, tested_on: Features | None = None) -> Labels:
    """Whether each example is got right by a probe trained on the other folds, perhaps at another position."""
    right = np.zeros(len(y), bool)
    for test in (folds == fold for fold in np.unique(folds)):
        right[test] = Probe.fit(x[~test], y[~test]).right((x if tested_on is None else tested_on)[test], y[test])
    return right


def held_out_from_best(
    x: Float[np.ndarray, "example unit feature"], y: Labels, folds: np.ndarray, counts: list[int]
) -> dict[int, Labels]:
    """`held_out` from only the k units (coordinates or heads) that best separate each training set alone."""
    right = {count: np.zeros(len(y), bool) for count in counts}
    for test in (folds == fold for fold in np.unique(folds)):
        train, labels = x[~test], y[~test]
        gaps = train[labels].mean(0) - train[~labels].mean(0)
        order = np.argsort(-np.square(gaps).sum(1) / (train.var(0).sum(1) + 1e-20))
        for count in counts:
            chosen = x[:, order[:count]].reshape(len(x), -1)
            right[count][test] = Probe.fit(chosen[~test], labels).right(chosen[test], y[test])
    return right


def rotated(x: Features, seed: int = 0) -> Features:
    return x @ ortho_group.rvs(x.shape[1], random_state=seed)


def cosine(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    return (one * other).sum(-1) / (np.linalg.norm(one, axis=-1) * np.linalg.norm(other, axis=-1)).clip(1e-30)


def weight_similarity(one: Features, other: Features, y: Labels, groups: pd.Series, splits: int = 8) -> pd.DataFrame:
    """For each split of the groups in half, the cosine between two positions' probes, trained on different halves.

    `ceiling` is the geometric mean of that cosine within each position, and `floor` its size on shuffled labels.
    """
    rows = []
    for split in range(splits):
        half = folds_by_group(groups, 2, split) == 0
        (a, b), (c, d) = ([Probe.fit(x[part], y[part]).weights for part in (half, ~half)] for x in (one, other))
        shuffled = Probe.fit(other[~half], np.random.default_rng(split).permutation(y[~half])).weights
        ceiling = np.sqrt(cosine(a, b).clip(0) * cosine(c, d).clip(0))
        rows.append(((cosine(a, d) + cosine(b, c)) / 2, ceiling, abs(cosine(a, shuffled))))
    return pd.DataFrame(rows, columns=["cosine", "ceiling", "floor"], dtype=float)
