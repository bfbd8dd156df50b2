"""One run's heads as they were along the way."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from lnf_lens.boolean.normal_form.lnf import LNF
from lnf_lens.report import figures
from lnf_lens.report.display import Shown

# A head has its role once its output stays this well correlated with its final one.
IN_ROLE = 0.9


def kept_steps(most: int) -> list[int]:
    """0, 1, 2, 3, 4, 6, 8, 11, 16, …: two for each doubling, since the early steps change most."""
    steps = {0, *(round(2 ** (half / 2)) for half in range(2 * most.bit_length()))}
    return sorted(step for step in steps if step <= most)


def shapes(lnf: LNF) -> Float[np.ndarray, "head input"]:
    """Each head's output less its mean, at length 1. The product of two is their correlation over the cube."""
    centred = lnf.score_drops("mean").numpy().T
    return centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-12)


@dataclass(frozen=True, eq=False, repr=False)
class History(Shown):
    """A run's normal form at some of its steps, as `Runs.history` gives it. `lnfs` maps each step to an `LNF`.

    >>> import lnf_lens as ll
    >>> history = ll.train("x1 ^ x2", heads=2, seeds=1, history=True).history()
    >>> list(history.lnfs)[:6]
    [0, 1, 2, 3, 4, 6]
    """

    lnfs: dict[int, LNF]

    @cached_property
    def _by_step(self) -> dict[str, Shaped[np.ndarray, "step head"]]:
        lnfs = list(self.lnfs.values())
        final, bits = shapes(lnfs[-1]), lnfs[0].bits
        gaps = np.stack([(lnf.log_s[:, bits] - lnf.log_s[:, 0]).numpy() for lnf in lnfs])
        return {
            # A ladder's middle head starts with a gap of 0, up to rounding.
            "c_sign": np.sign(gaps.round(9)).astype(int),
            "spread": np.stack([lnf.contributions().numpy().std(0) for lnf in lnfs]),
            "likeness": np.stack([(shapes(lnf) * final).sum(1) for lnf in lnfs]),
        }

    def to_frame(self) -> pd.DataFrame:
        """A row for each step and head: its `c_sign`, its `spread` in logits, and its `likeness` to its final self.

        The likeness is a correlation over all the inputs.
        """
        index = pd.MultiIndex.from_product([list(self.lnfs), range(self.lnfs[0].heads)], names=["step", "head"])
        return pd.DataFrame({name: values.ravel() for name, values in self._by_step.items()}, index).reset_index()

    def roles(self) -> pd.DataFrame:
        """A row a head: its `role_step`, from which its likeness stays at 0.9, and whether it `kept_c_sign` throughout.

        Both are judged at the kept steps alone. A head that ends as a constant has no role step, and one that
        starts with C = 0 has no sign to keep.

        >>> import lnf_lens as ll
        >>> list(ll.train("x1 ^ x2", heads=2, seeds=1, history=True).history().roles())
        ['head', 'role_step', 'last_step', 'kept_c_sign']
        """
        steps, signs = np.array(list(self.lnfs)), self._by_step["c_sign"]
        stays_in_role = np.logical_and.accumulate(self._by_step["likeness"][::-1] >= IN_ROLE)[::-1]
        columns = {
            "role_step": np.where(stays_in_role[-1], steps[stays_in_role.argmax(0)], np.nan),
            "last_step": steps[-1],
            "kept_c_sign": pd.Series((signs == signs[-1]).all(0), dtype="boolean").mask(signs[0] == 0),
        }
        return pd.DataFrame(columns).rename_axis("head").reset_index()

    def plot(self) -> figures.Figure:
        """Each head's likeness to its final self, over the steps.

        >>> import lnf_lens as ll
        >>> figure = ll.train("x1 ^ x2", heads=2, seeds=1, history=True).history().plot()
        """
        return figures.lines(self.to_frame(), "step", "likeness", "correlation with the final head", "head")

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return "When each head took its role", self.roles()
