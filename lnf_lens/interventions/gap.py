"""The whole effect that there is to explain: how far a metric drops from each prompt to its counterfactual."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from lnf_lens.errors import LensError


class Gap:
    """Either `known`, or found by `measure` when it is first asked for."""

    def __init__(self, known: np.ndarray | None, measure: Callable[[], np.ndarray] | None = None) -> None:
        self.known, self._measure = known, measure

    def values(self) -> Float[np.ndarray, " example"]:
        if self.known is None and self._measure is not None:
            self.known = self._measure()
        if self.known is None:
            raise LensError(
                "normalize needs the counterfactuals' scores, which this result lacks; sweep with the mode patch "
                "too, or call summary(normalize=True) before saving"
            )
        return self.known

    def __reduce__(self) -> tuple[Any, ...]:
        return Gap, (self.known,)
