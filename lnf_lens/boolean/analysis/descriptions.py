"""What each head computes: as a formula, as a Walsh spectrum, and as a recipe that puts the formula in its place."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens import limits
from lnf_lens.boolean.functions.cube import cube, input_label
from lnf_lens.boolean.normal_form.formulas import rounded
from lnf_lens.boolean.normal_form.lnf import LNF
from lnf_lens.boolean.normal_form.simplest import EXPLAINED, Description, simplest
from lnf_lens.errors import LensError, check_range
from lnf_lens.report import figures
from lnf_lens.report.display import Shown

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer


@dataclass(frozen=True, eq=False, repr=False)
class Descriptions(Shown):
    """Each head as a formula that explains the share `least` of its variance, as `describe_heads` gives them.

    >>> descriptions = describe_heads(LNF.from_coefficients(A=[[2, 4]], b=[-1], C=[[0, 0]], d=[1]))
    >>> descriptions.to_frame()[["kind", "formula"]]
         kind           formula
    0  linear  −1 + 2 x1 + 4 x2
    """

    lnf: LNF
    least: float
    heads: list[Description]
    # Beyond the digits that suit `least`.
    extra_digits: int = 0

    def to_frame(self) -> pd.DataFrame:
        """A row a head: its `kind`, its `formula`, the share of its variance `explained`, and its `spread`."""
        rows = [
            (head, each.formula.kind, each.text(self.least, self.extra_digits), each.explained, each.spread)
            for head, each in enumerate(self.heads)
        ]
        return pd.DataFrame(rows, columns=["head", "kind", "formula", "explained", "spread"])

    def contributions(self) -> Float[Tensor, "input head"]:
        """Each formula's value on the whole cube, to set beside `lnf.contributions()`."""
        inputs = cube(self.lnf.bits)
        return torch.from_numpy(np.array([each.formula(inputs) for each in self.heads]).reshape(-1, len(inputs)).T)

    @property
    def constant(self) -> float:
        """The score is this plus the formulas."""
        return rounded(float(self.lnf.c), 4 + self.extra_digits)

    def printed_score(self) -> Float[np.ndarray, " input"]:
        """The score on the whole cube that a reader gets from `constant` and the formulas as they are printed."""
        inputs = cube(self.lnf.bits)
        formulas = [each.formula.rounded(each.digits(self.least) + self.extra_digits) for each in self.heads]
        return sum((formula(inputs) for formula in formulas), np.full(len(inputs), self.constant))

    def walsh(self, top: int = 16) -> pd.DataFrame:
        """Each real head's `top` largest Walsh coefficients: those of the products of some `bits`, as z = 2x − 1.

        `share` is of the head's variance. The constant term is left out, since it is arbitrary.

        >>> describe_heads(LNF.from_coefficients([[2, 4]], [-1], [[0, 0]], [1])).walsh(2).round(6)
           head bits  degree  coefficient  share
        0     0   x2       1          2.0    0.8
        1     0   x1       1          1.0    0.2
        """
        check_range("top", top, 1, 2**20)
        subsets, rows = cube(self.lnf.bits), []
        for head in range(self.lnf.heads):
            coefficients = walsh_coefficients(self.lnf.keep([head]).contributions()[:, 0].numpy())
            variance = np.square(coefficients[1:]).sum() if self.heads[head].spread else np.nan
            for index in 1 + np.argsort(-np.abs(coefficients[1:]), kind="stable")[:top]:
                names = [f"x{bit + 1}" for bit in np.flatnonzero(subsets[index])]
                rows.append(
                    (head, " ".join(names), len(names), coefficients[index], coefficients[index] ** 2 / variance)
                )
        return pd.DataFrame(rows, columns=["head", "bits", "degree", "coefficient", "share"])

    def plot(self) -> figures.Figure:
        """What each formula adds on each input, less its mean. It takes up to 8 bits.

        >>> figure = describe_heads(LNF.from_coefficients([[2, 4]], [-1], [[0, 0]], [1])).plot()
        """
        check_range("the count of bits, for a cell on every input,", self.lnf.bits, 1, limits.PLOTTED_BITS)
        values = self.contributions().numpy()
        inputs = [input_label(index, self.lnf.bits) for index in range(len(values))]
        cells = pd.DataFrame(values - values.mean(0)).assign(input=inputs).melt("input", var_name="head")
        return figures.heatmaps(cells, "input", "head", "value", "adds (logits)")

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return f"The score is {self.constant:.15g} plus what each head adds", self.to_frame()


def walsh_coefficients(values: Float[np.ndarray, " input"]) -> Float[np.ndarray, " input"]:
    """The coefficient of each product of bits, with a product numbered as the input that has just those bits set."""
    by_bit = values.reshape([2] * (len(values).bit_length() - 1))
    for bit in range(by_bit.ndim):
        at_zero, at_one = np.split(by_bit, 2, axis=bit)
        by_bit = np.concatenate([at_one + at_zero, at_one - at_zero], axis=bit) / 2
    return by_bit.ravel()


def describe_heads(model: "LNF | HookedTransformer", explained: float = EXPLAINED) -> Descriptions:
    """Each head as a constant, a linear function, a gate, a decision list or an average, over the bits that matter.

    A head gets the first of those kinds that explains this share of its variance over the cube, with the fewest bits.
    The formulas come from the coefficients. `explain` tests whether they compute the function.

    >>> sharp = LNF.from_coefficients(A=[[-6500, 0]], b=[0.1], C=[[1000, 1e-9]], d=[1])
    >>> describe_heads(sharp).to_frame()["formula"].item()
    '−6.5 if x1 is 1, else 0.1'
    """
    if not isinstance(explained, int | float) or not 0 < explained <= 1:
        raise LensError(f"explained must be a share above 0 and up to 1, such as 0.95, not {explained!r}")
    if hasattr(model, "solved_seeds"):
        raise LensError("these are several runs; give one, as in describe_heads(runs.lnf())")
    lnf = model if isinstance(model, LNF) else LNF.from_model(model)
    terms = zip(lnf.log_s.numpy(), lnf.v.numpy(), strict=True)
    return Descriptions(lnf, explained, [simplest(log_s, v, explained) for log_s, v in terms])
