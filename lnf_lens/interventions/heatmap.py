"""How a sweep's variants are laid out as heatmaps."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from lnf_lens.engine.edits import WHOLE_LAYER
from lnf_lens.report import figures

HEATMAP_CAPTION = (
    "Each cell is a mean drop: red parts support the answer, and blue ones work against it. Stars mark the largest: "
    "gold where the effect can be told from zero, and hollow where it can't."
)


@dataclass(frozen=True, eq=False)
class Heatmap:
    """`varying` names the labels of `variants`, other than the layer and the unit, that have several values."""

    variants: pd.DataFrame
    varying: list[str]

    @cached_property
    def _is_by_token(self) -> bool:
        positions = self.variants["position"].unique() if "position" in self.varying else ["a name"]
        return all(str(position).lstrip("-").isdigit() for position in positions)

    @property
    def _unit(self) -> str | None:
        return next((name for name in ("head", "neuron") if name in self.variants), None)

    @property
    def _down(self) -> str:
        return "seed" if self._unit == "head" and "seed" in self.varying else "layer"

    @property
    def _across(self) -> str:
        return "position" if self._is_by_token or self._unit is None else self._unit

    @property
    def families(self) -> list[str]:
        """The labels within which units are ranked. A layer's MLP is ranked with its heads."""
        together = {self._unit or "position"}
        if self._unit == "head" and (whole := self.variants["head"] == WHOLE_LAYER).any():
            # A head's output and its query would fall on the same cell.
            heads_overlap = self.variants.loc[~whole, "component"].nunique() > 1
            together |= set() if heads_overlap else {"component"}
        return [name for name in self.varying if name not in together]

    @property
    def panels(self) -> list[str]:
        """The labels that tell one heatmap from another."""
        return [name for name in self.families if name not in (self._across, self._down)]

    def drawn(self, ranked: pd.DataFrame) -> pd.DataFrame:
        """Of a summary that is ranked by size, the rows that get a cell."""
        if not self._is_by_token or "layer" not in self.variants:
            return ranked
        cells = self.variants.loc[ranked.index, [*self.panels, self._down, "position"]]
        return ranked[~cells.duplicated()]

    def draw(self, ranked: pd.DataFrame, label: str, tokens: list[str] | None) -> figures.Figure:
        cells = self.drawn(ranked).sort_index()
        labels = self.variants.loc[cells.index]
        across = self._across
        cells[across], cells["mode"] = labels[across], labels["mode"]
        if across == "head":
            cells["head"] = (
                labels["head"].astype(object).where(labels["head"] != WHOLE_LAYER, labels["component"].str.upper())
            )
            if "heads" in cells:
                cells["head"] = cells["head"].where(cells["heads"].isna(), cells["heads"])
        if self._is_by_token:
            indices = labels["position"].astype(int)
            # The index keeps two tokens that are spelt alike apart.
            cells["token"] = [
                f"{index} {tokens[index]}" if tokens and -len(tokens) <= index < len(tokens) else str(index)
                for index in indices
            ]
            across = f"token, by its largest {self._unit}" if self._unit else "token"
            cells[across] = cells.pop("token")
        return figures.heatmaps(cells, across, self._down, "drop", label, self.panels or ["mode"])
