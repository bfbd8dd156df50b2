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
    """The axis `entry` is A_1 … A_n, b, C_1 … C_n, d."""

    sign: Float[Tensor, "*heads entry"]
    log: Float[Tensor, "*heads entry"]

    @property
    def value(self) -> Float[Tensor, "*heads entry"]:
        return self.sign * self.log.exp()

    def over_d(self) -> "SignedLog":
        return SignedLog(self.sign, self.log - self.log[..., -1:])


def _weighted_sum(log_s: Tensor, v: Tensor) -> SignedLog:
    """Σ s·v over the last axis."""
    logs = log_s + v.abs().log()
    peak = logs.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    total = (v.sign() * (logs - peak).exp()).sum(-1)
    return SignedLog(total.sign(), peak[..., 0] + total.abs().log())


def signed_logs(log_s: Float[Tensor, "*heads token"], v: Float[Tensor, "*heads token"]) -> SignedLog:
    bits = log_s.shape[-1] // 2
    by_bit = torch.arange(2 * bits).view(2, bits).T
    at_origin = torch.tensor([[*range(bits), 2 * bits]])
    parts = []
    for values in (v, torch.ones_like(v)):
        parts.append(_weighted_sum(log_s[..., by_bit], values[..., by_bit] * torch.tensor([-1, 1])))
        parts.append(_weighted_sum(log_s[..., at_origin], values[..., at_origin]))
    return SignedLog(*(torch.cat(pieces, dim=-1) for pieces in zip(*parts, strict=True)))


def coefficient_frame(coefficients: SignedLog) -> pd.DataFrame:
    """A row for each coefficient of each head. It equals `value` × 10^`log10_scale`, and `bit` is 0 for b and d.

    The scale is 0 unless the coefficient is beyond float64's range; then `value` is its sign.
    """
    *stack, heads, entries = coefficients.sign.shape
    bits, copies = entries // 2 - 1, math.prod(stack) * heads
    plain = (coefficients.log.abs() < _PLAIN_LOG) | (coefficients.sign == 0)
    return pd.DataFrame(
        {
            "head": np.tile(np.arange(heads).repeat(entries), math.prod(stack)),
            "term": np.tile([*"A" * bits, "b", *"C" * bits, "d"], copies),
            "bit": np.tile([*range(1, bits + 1), 0], 2 * copies),
            "value": torch.where(plain, coefficients.value, coefficients.sign).flatten().numpy(),
            "log10_scale": torch.where(plain, 0.0, coefficients.log / math.log(10)).flatten().numpy(),
        }
    )


def coefficient_names(frame: pd.DataFrame) -> pd.Series:
    return frame["term"] + frame["bit"].astype(str).where(frame["bit"] > 0, "")


def as_text(value: float, log10_scale: float) -> str:
    if not log10_scale:
        return f"{value:.3g}"
    return f"{value * 10 ** (log10_scale % 1):.3g}e{math.floor(log10_scale):+}"


def wide_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """A `coefficient_frame` for reading: a row a head, with its numbers as text."""
    texts = frame.assign(name=coefficient_names(frame), text=list(map(as_text, frame["value"], frame["log10_scale"])))
    keys = [name for name in ("seed", "head") if name in frame]
    return (
        texts.pivot(index=keys, columns="name", values="text")[texts["name"].unique()]
        .rename_axis(columns=None)
        .reset_index()
    )


def formula_html(c: float, wide: pd.DataFrame, bits: int, most_heads: int = 8) -> str:
    """The score as MathML, which shows without any script."""

    def affine(head: pd.Series, slope: str, constant: str) -> str:
        numbers = [head[f"{slope}{bit + 1}"] for bit in range(bits)] + [head[constant]]
        variables = [f"<msub><mi>x</mi><mn>{bit + 1}</mn></msub>" for bit in range(bits)] + [""]
        terms = "".join(
            f"<mo>{'−' if number.startswith('-') else '+'}</mo><mn>{number.removeprefix('-')}</mn>{variable}"
            for number, variable in zip(numbers, variables, strict=True)
        )
        return f"<mrow>{terms.removeprefix('<mo>+</mo>')}</mrow>"

    parts = [f"<mtext>Φ(x)</mtext><mo>=</mo><mn>{c:.3g}</mn>"]
    for _, head in wide.head(most_heads).iterrows():
        parts.append(f"<mo>+</mo><mfrac>{affine(head, 'A', 'b')}{affine(head, 'C', 'd')}</mfrac>")
    parts += ["<mo>+</mo><mo>…</mo>"] * (len(wide) > most_heads)
    return "<p>" + " ".join(f'<math displaystyle="true" style="margin:.4em 0">{part}</math>' for part in parts) + "</p>"
