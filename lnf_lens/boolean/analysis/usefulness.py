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
    # The axes are [node, position, choice]. A position holds its 0 or its 1; both of the query's choices are itself.
    tokens = torch.tensor([[bit, bits + bit] for bit in range(bits)] + [[2 * bits, 2 * bits]])
    logits = log_s[tokens] - log_s.max()
    values = v[tokens]

    # The nodes run from where t·D is negligible on every input to where exp(−tD) is.
    log_least_denominator = float(logits.amin(1).max())
    log_t = torch.arange(-36 - math.log(bits + 1), 4 - log_least_denominator, _STEP, dtype=torch.float64)
    t_times_s = (log_t[:, None, None] + logits).clamp(max=20).exp()

    # Weighing the cube by exp(−tD) leaves the positions independent, each with its own chance of a 0 and a 1.
    node_weights = _STEP * (-t_times_s).exp().mean(2).prod(1)
    chances = (-t_times_s).softmax(2)
    mean = node_weights @ (chances * t_times_s * values).sum((1, 2))

    # A sum of independent terms has the mean square (Σ means)² + Σ variances.
    terms = t_times_s * (values - mean)
    term_means = (chances * terms).sum(2, keepdim=True)
    summed_means = term_means.sum((1, 2))
    summed_variances = (chances * (terms - term_means).square()).sum((1, 2))
    variance = node_weights @ (summed_means.square() + summed_variances)
    return float(mean), math.sqrt(variance)


def _centre_slope(lnf: LNF) -> Float[Tensor, " head"]:
    """‖∇φ‖ at the cube's centre, where each bit's two tokens are half present and the query wholly."""

    def at_centre(by_token: Float[Tensor, "head token"]) -> Float[Tensor, "head 1"]:
        return by_token[:, :-1].sum(1, keepdim=True) / 2 + by_token[:, -1:]

    s = (lnf.log_s - lnf.log_s.amax(1, keepdim=True)).exp()
    denominator = at_centre(s)
    output = at_centre(s * lnf.v) / denominator
    # More of a token pulls the output towards that token's value.
    pull = s * (lnf.v - output)
    pull_of_zeros, pull_of_ones = pull[:, : lnf.bits], pull[:, lnf.bits : -1]
    gradient = (pull_of_ones - pull_of_zeros) / denominator
    return gradient.norm(dim=1)


def predict_usefulness(lnf: LNF) -> pd.DataFrame:
    """How much each head is needed, predicted from its coefficients alone, as a row a head.

    `usefulness` predicts mean ablation, and `usefulness_zero` zero ablation; larger is more needed.

    A head is needed where its swing exceeds the margin. Training fixes the least margin, while the others grow with
    all the heads' swings. So `usefulness` is the geometric mean of the head's `spread` and its share of all the heads'.
    It does not depend on the constant that can move between a head and c. `a_norm` (‖A‖/d, which does) and
    `centre_slope` (‖∇φ‖ at the cube's centre) are simpler predictors to compare with.

    >>> lnf = LNF.from_coefficients(A=[[8], [0]], b=[-4, 0], C=[[0], [0]], d=[1, 1])
    >>> predict_usefulness(lnf)["usefulness"].round(3).tolist()
    [2.0, 0.0]
    """
    moments = [head_moments(log_s, v) for log_s, v in zip(lnf.log_s, lnf.v, strict=True)]
    mean, spread = torch.tensor(moments, dtype=torch.float64).reshape(-1, 2).T
    root_of_total_spread = spread.norm().clamp(min=1e-12).sqrt()
    columns = {
        "mean": mean,
        "spread": spread,
        "usefulness": spread / root_of_total_spread,
        "usefulness_zero": mean.hypot(spread) / root_of_total_spread,
        "a_norm": lnf.normalized().A.clamp(-1e150, 1e150).norm(dim=1),
        "centre_slope": _centre_slope(lnf),
    }
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()}).rename_axis("head").reset_index()
