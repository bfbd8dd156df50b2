"""A head's coefficients by sign and logarithm, in which form they never overflow."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

# Within 10^±300, a coefficient is written as a plain number.
_PLAIN_LOG = 300 * math.log(10)


class SignedLog(NamedTuple):
    """Coefficients as sign × exp(log). The axis `entry` is A_1 … A_n, b, C_1 … C_n, d."""

    sign: Float[Tensor, "*heads entry"]
    log: Float[Tensor, "*heads entry"]

    @property
    def value(self) -> Float[Tensor, "*heads entry"]:
        """The numbers themselves, which may overflow where their logarithms don't."""
        return self.sign * self.log.exp()

    def over_d(self) -> "SignedLog":
        """Each head's coefficients divided by its d, which is positive."""
        return SignedLog(self.sign, self.log - self.log[..., -1:])


def _weighted_sum(log_s: Tensor, v: Tensor) -> SignedLog:
    """Σ s·v over the last axis."""
    logs = log_s + v.abs().log()
    peak = logs.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    total = (v.sign() * (logs - peak).exp()).sum(-1)
    return SignedLog(total.sign(), peak[..., 0] + total.abs().log())


def signed_logs(log_s: Float[Tensor, "*heads token"], v: Float[Tensor, "*heads token"]) -> SignedLog:
    """The coefficients of Σ s·v / Σ s, where the sums are over an input's tokens."""
    A, b = _slopes_and_constant(log_s, v)
    C, d = _slopes_and_constant(log_s, torch.ones_like(v))
    sign = torch.cat([A.sign, b.sign, C.sign, d.sign], dim=-1)
    log = torch.cat([A.log, b.log, C.log, d.log], dim=-1)
    return SignedLog(sign, log)


def _slopes_and_constant(log_s: Tensor, v: Tensor) -> tuple[SignedLog, SignedLog]:
    """Σ s·v over an input's tokens, as an affine function of the input."""
    bits = log_s.shape[-1] // 2
    # Turning a bit on takes its 0 token out of the sum, and puts its 1 token in.
    zero_and_one = torch.tensor([[bit, bits + bit] for bit in range(bits)])
    out_and_in = torch.tensor([-1, 1])
    slopes = _weighted_sum(log_s[..., zero_and_one], v[..., zero_and_one] * out_and_in)
    # The input 0…0 consists of every 0 token and the query.
    at_origin = torch.tensor([[*range(bits), 2 * bits]])
    constant = _weighted_sum(log_s[..., at_origin], v[..., at_origin])
    return slopes, constant


def coefficient_frame(coefficients: SignedLog) -> pd.DataFrame:
    """A row for each coefficient of each head. It equals `value` × 10^`log10_scale`, and `bit` is 0 for b and d.

    The scale is 0 unless the coefficient is beyond float64's range; then `value` is its sign.
    """
    *stack, heads, entries = coefficients.sign.shape
    bits = entries // 2 - 1
    runs = math.prod(stack)
    terms = ["A"] * bits + ["b"] + ["C"] * bits + ["d"]
    bit_numbers = [*range(1, bits + 1), 0] * 2

    is_plain = (coefficients.log.abs() < _PLAIN_LOG) | (coefficients.sign == 0)
    values = torch.where(is_plain, coefficients.value, coefficients.sign)
    scales = torch.where(is_plain, 0.0, coefficients.log / math.log(10))
    return pd.DataFrame(
        {
            "head": np.tile(np.arange(heads).repeat(entries), runs),
            "term": np.tile(terms, runs * heads),
            "bit": np.tile(bit_numbers, runs * heads),
            "value": values.flatten().numpy(),
            "log10_scale": scales.flatten().numpy(),
        }
    )


def coefficient_names(frame: pd.DataFrame) -> pd.Series:
    """A1, A2, …, b, C1, C2, …, d for the rows of a `coefficient_frame`."""
    subscripts = frame["bit"].astype(str).where(frame["bit"] > 0, "")
    return frame["term"] + subscripts


def as_text(value: float, log10_scale: float) -> str:
    if not log10_scale:
        return f"{value:.3g}"
    mantissa = value * 10 ** (log10_scale % 1)
    exponent = math.floor(log10_scale)
    return f"{mantissa:.3g}e{exponent:+}"


def wide_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """A `coefficient_frame` for reading: a row a head, with its numbers as text."""
    names = coefficient_names(frame)
    texts = list(map(as_text, frame["value"], frame["log10_scale"], strict=True))
    keys = [name for name in ("seed", "head") if name in frame]
    wide = frame.assign(name=names, text=texts).pivot(index=keys, columns="name", values="text")
    # Pivoting sorts the columns by name.
    in_order = wide[names.unique()]
    return in_order.rename_axis(columns=None).reset_index()


def formula_html(c: float, wide: pd.DataFrame, bits: int, most_heads: int) -> str:
    """The score as MathML, which shows without any script."""
    parts = [f"<mtext>Φ(x)</mtext><mo>=</mo><mn>{c:.3g}</mn>"]
    for _, head in wide.head(most_heads).iterrows():
        numerator = _affine_html([head[f"A{bit}"] for bit in range(1, bits + 1)], head["b"])
        denominator = _affine_html([head[f"C{bit}"] for bit in range(1, bits + 1)], head["d"])
        parts.append(f"<mo>+</mo><mfrac>{numerator}{denominator}</mfrac>")
    if len(wide) > most_heads:
        parts.append("<mo>+</mo><mo>…</mo>")
    # With an element for each head, the line can break between heads.
    elements = [f'<math displaystyle="true" style="margin:.4em 0">{part}</math>' for part in parts]
    return f"<p>{' '.join(elements)}</p>"


def _affine_html(slopes: list[str], constant: str) -> str:
    terms = ""
    for bit, slope in enumerate(slopes, start=1):
        terms += f"{_signed_html(slope)}<msub><mi>x</mi><mn>{bit}</mn></msub>"
    terms += _signed_html(constant)
    return f"<mrow>{terms.removeprefix('<mo>+</mo>')}</mrow>"


def _signed_html(number: str) -> str:
    sign = "−" if number.startswith("-") else "+"
    return f"<mo>{sign}</mo><mn>{number.removeprefix('-')}</mn>"
