"""How well the estimates held."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lnf_lens.report import figures
from lnf_lens.report.display import Shown


@dataclass(frozen=True, eq=False, repr=False)
class Verification(Shown):
    """The largest estimates beside their exact drops. `rest` has the same for random sets that cover all the others.

    >>> checked = scores.verify(top=100)
    >>> checked.summary(), checked["exact"], checked.rest
    """

    of: str
    metric: str
    _frame: pd.DataFrame
    rest: pd.DataFrame
    _names: list[str]

    def to_frame(self) -> pd.DataFrame:
        """The attribution's frame for the parts that were measured, with `exact` and its 95% interval."""
        return self._frame.copy()

    def __getitem__(self, columns: Any) -> Any:
        """Columns of `to_frame()`."""
        return self.to_frame()[columns]

    def __len__(self) -> int:
        return len(self._frame)

    def summary(self) -> pd.Series:
        """The correlation, the share of right signs, the median exact drop over its estimate, and the largest errors.

        `largest_error_in_the_rest` is that of a whole set, whose parts also interact. If it is as large as the drops
        that you care about, verify more.
        """
        estimate, exact = self._frame["estimate"], self._frame["exact"]
        varies = estimate.nunique() > 1 and exact.nunique() > 1
        measures = {
            "correlation": estimate.corr(exact) if varies else np.nan,
            "same_sign": (np.sign(estimate) == np.sign(exact)).mean(),
            "exact_over_estimate": (exact / estimate)[estimate != 0].median(),
            "largest_error": (exact - estimate).abs().max(),
            "largest_error_in_the_rest": (self.rest["exact"] - self.rest["estimate"]).abs().max(),
        }
        return pd.Series(measures)

    def findings(self) -> list[str]:
        """`summary` in words."""
        found = self.summary()
        sentences = [
            f"Of the {len(self):,} largest estimates, {found['same_sign']:.0%} have the sign of the exact drop in "
            f"{self.metric}. The correlation is {found['correlation']:.2f}, the exact drop is typically "
            f"{found['exact_over_estimate']:.2f} times its estimate, and the largest error is "
            f"{found['largest_error']:.3g}."
        ]
        if len(self.rest):
            sentences.append(
                f"The other {self.rest['parts'].sum():,} {self.of}, patched in {len(self.rest)} random sets, differ "
                f"from their summed estimates by at most {found['largest_error_in_the_rest']:.3g} a set. The largest "
                f"single drop measured is {self._frame['exact'].abs().max():.3g}."
            )
        return sentences

    def plot(self) -> figures.Figure:
        """Exact drops against their estimates."""
        labels = (f"estimated drop in {self.metric}", f"exact drop in {self.metric}")
        return figures.scatter(self._frame.assign(name=self._names), "estimate", "exact", *labels, names="name")

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return " ".join(self.findings()), self._frame.head(10).filter(regex="(?<!low)(?<!high)$")
