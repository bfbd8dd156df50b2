"""The exact condition for heads to compute two-bit XOR.

Write a head's denominator as a multiple of 1 + β·z, with z = 2x − 1, and let g be its Walsh coefficients of degree 1.
Its coefficient of z₁z₂ is then −(β₁g₂ + β₂g₁). Some constant makes the heads compute XOR just where the sum of
β₁g₂ + β₂g₁ over the heads, their curvature, exceeds the larger of their two summed slopes.
"""

import torch

from lnf_lens.boolean.functions.cube import cube
from lnf_lens.boolean.normal_form.lnf import LNF


def curvature_and_slope(lnf: LNF) -> tuple[float, float]:
    spins = 2 * torch.from_numpy(cube(2)).double() - 1
    g = lnf.contributions().T @ spins / len(spins)
    s = (lnf.log_s - lnf.log_s.amax(1, keepdim=True)).exp()
    of_zeros, of_ones, of_query = s.split([2, 2, 1], dim=1)
    beta = (of_ones - of_zeros) / ((of_zeros + of_ones).sum(1, keepdim=True) + 2 * of_query)
    return float((beta * g.flip(1)).sum()), float(g.sum(0).abs().max())
