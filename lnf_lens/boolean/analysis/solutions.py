"""Compares models of one function, up to head order, the function's symmetries and each head's constant."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice

import numpy as np
from jaxtyping import Float, Int
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import squareform

from lnf_lens.boolean.analysis.symmetry import symmetries
from lnf_lens.boolean.functions.function import BooleanFunction
from lnf_lens.boolean.normal_form.lnf import LNF

# Runs of one type are this close on average, which is a correlation of 0.955.
TYPE_DISTANCE = 0.3
# All the symmetries of any function of 6 bits.
_MOST_SYMMETRIES = 2880


def profile(lnf: LNF) -> Float[np.ndarray, "head input"]:
    """Each head's contribution less its mean, with the whole scaled to length 1."""
    centred = lnf.score_drops("mean").numpy().T
    return centred / max(np.linalg.norm(centred), 1e-300)


class Comparison:
    """The distance between two models is that between their profiles, once best aligned: from 0 to 2."""

    def __init__(self, function: BooleanFunction, models: Sequence[LNF]) -> None:
        found = list(islice(symmetries(function), _MOST_SYMMETRIES + 1))
        self.symmetries = found[:_MOST_SYMMETRIES]
        self.all_symmetries = len(found) <= _MOST_SYMMETRIES
        self.models = models
        self._profiles = np.stack([profile(model) for model in models])
        self._old_inputs = np.stack([symmetry.old_inputs() for symmetry in self.symmetries])
        self._signs = np.array([symmetry.sign for symmetry in self.symmetries])

    def _images(self, model: int) -> Float[np.ndarray, "head symmetry input"]:
        return self._profiles[model][:, self._old_inputs] * self._signs[:, None]

    def _best(self, images: np.ndarray, target: int) -> tuple[float, int, list[int]]:
        """The greatest overlap, its symmetry, and the head that takes each of the target's places."""
        heads = len(images)
        overlaps = (self._profiles[target] @ images.reshape(-1, images.shape[2]).T).reshape(heads, heads, -1)
        # No matching of heads beats each head's best partner, so most symmetries need no matching.
        ceilings = np.minimum(overlaps.max(0).sum(0), overlaps.max(1).sum(0))
        best: tuple[float, int, list[int]] = (-np.inf, 0, [])
        for symmetry in np.argsort(-ceilings).tolist():
            if ceilings[symmetry] <= best[0]:
                break
            places, order = linear_sum_assignment(overlaps[..., symmetry], maximize=True)
            best = max(best, (overlaps[places, order, symmetry].sum(), symmetry, order.tolist()))
        return best

    @cached_property
    def distances(self) -> Float[np.ndarray, "model model"]:
        distances = np.zeros((len(self.models),) * 2)
        for model in range(len(self.models)):
            images = self._images(model)
            for other in range(model):
                overlap, _, _ = self._best(images, other)
                # For vectors of length 1, ‖a − b‖² = 2 − 2 a·b.
                distances[model, other] = max(0, 2 - 2 * overlap) ** 0.5
        return distances + distances.T

    def nearest(self, blocks: Int[np.ndarray, " model"]) -> Float[np.ndarray, " model"]:
        """Each model's distance to the closest other one in its block."""
        others = (blocks[:, None] == blocks) & ~np.eye(len(blocks), dtype=bool)
        return self.distances.min(1, where=others, initial=2.0)

    @cached_property
    def types(self) -> Int[np.ndarray, " model"]:
        """By average linkage, numbered from 0 with the commonest first."""
        if len(self.models) == 1:
            return np.zeros(1, int)
        tree = linkage(squareform(self.distances), "average")
        clusters = fcluster(tree, TYPE_DISTANCE, "distance") - 1
        commonest_first = np.argsort(-np.bincount(clusters), kind="stable")
        rank_of_cluster = commonest_first.argsort()
        return rank_of_cluster[clusters]

    def representative(self, solution_type: int) -> int:
        """The member closest to the others."""
        members = np.flatnonzero(self.types == solution_type)
        return int(members[self.distances[np.ix_(members, members)].sum(1).argmin()])

    def aligned(self, model: int, target: int) -> LNF:
        _, symmetry, order = self._best(self._images(model), target)
        return self.symmetries[symmetry].apply(self.models[model]).keep(order)
