"""Predicts which heads are needed from their coefficients alone: no labels, and no pass over the cube."""

import math

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens.boolean.normal_form.lnf import LNF

# The trapezoid rule in log t has an error near exp(−π² / step).
_STEP = 0.3


def head_moments(log_s: Float[Tensor, " token"], v: Float[Tensor, " token"]) -> tuple[float, float]:
    """The mean and the standard deviation of one head's φ = N/D over the cube, in time linear in the bits.

    1/D = ∫ exp(−tD) dt and 1/D² = ∫ t exp(−tD) dt. Under the integral, the average over the cube factorises by bit.
    """
    bits = len(log_s) // 2
    # The query is a position whose two tokens are the same.
    tokens = torch.tensor([[bit, bits + bit] for bit in range(bits)] + [[2 * bits] * 2])
    logits = log_s[tokens] - log_s.max()
    log_t = torch.arange(-36 - math.log(bits + 1), 4 - float(logits.amin(1).max()), _STEP, dtype=torch.float64)
    weights = (log_t[:, None, None] + logits).clamp(max=20).exp()
    density, tilt = _STEP * (-weights).exp().mean(2).prod(1), (-weights).softmax(2)
    mean = density @ (tilt * weights * v[tokens]).sum((1, 2))
    terms = weights * (v[tokens] - mean)
    by_bit = (tilt * terms).sum(2, keepdim=True)
    variance = density @ (by_bit.sum((1, 2)).square() + (tilt * (terms - by_bit).square()).sum((1, 2)))
    return float(mean), math.sqrt(variance)


def predict_usefulness(lnf: LNF) -> pd.DataFrame:
    """A row a head. `usefulness` predicts mean ablation, and `usefulness_zero` zero ablation; larger is more needed.

    A head is needed where its swing exceeds the margin. Training fixes the least margin, while the others grow with
    all the heads' swings. So `usefulness` is the geometric mean of the head's `spread` and its share of all the heads'.
    It does not depend on the constant that can move between a head and c. `a_norm` (‖A‖/d, which does) and
    `centre_slope` (‖∇φ‖ at the cube's centre) are simpler predictors to compare with.
    """
    mean, spread = torch.tensor(list(map(head_moments, lnf.log_s, lnf.v)), dtype=torch.float64).reshape(-1, 2).T
    total = spread.norm().clamp(min=1e-12).sqrt()
    s = (lnf.log_s - lnf.log_s.amax(1, keepdim=True)).exp()
    denominator = s[:, :-1].sum(1, keepdim=True) / 2 + s[:, -1:]
    pull = s * (lnf.v - ((s * lnf.v)[:, :-1].sum(1, keepdim=True) / 2 + (s * lnf.v)[:, -1:]) / denominator)
    columns = {
        "mean": mean,
        "spread": spread,
        "usefulness": spread / total,
        "usefulness_zero": mean.hypot(spread) / total,
        "a_norm": lnf.normalized().A.clamp(-1e150, 1e150).norm(dim=1),
        "centre_slope": ((pull[:, lnf.bits : -1] - pull[:, : lnf.bits]) / denominator).norm(dim=1),
    }
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()}).rename_axis("head").reset_index()
