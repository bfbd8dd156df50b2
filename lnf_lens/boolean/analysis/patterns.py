"""Patterns in a head's coefficients."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lnf_lens.boolean.functions.cube import cube
from lnf_lens.boolean.normal_form.coefficients import SignedLog
from lnf_lens.boolean.normal_form.lnf import LNF

MUCH_GREATER = 10.0
_ALIGNED = 0.9
# A head depends on the bits that move it at least this share of what its strongest bit does.
_DEPENDS = 0.1
_LOG10_FLOOR = -300.0


def without_constants(lnf: LNF) -> LNF:
    """The same function with every b moved into c and every d made 1. Its A, (A − (b/d)C)/d, is not arbitrary."""
    at_origin = lnf.contributions([[0] * lnf.bits])[0]
    return replace(lnf, v=lnf.v - at_origin[:, None], c=lnf.c + at_origin.sum()).normalized()


def from_quiet_corners(lnf: LNF) -> LNF:
    """Each head with its inputs negated if need be, so that all zeros is its corner with the least denominator."""
    zeros, ones, query = torch.arange(2 * lnf.bits + 1).split([lnf.bits, lnf.bits, 1])
    negated = torch.cat([ones, zeros, query])
    is_loud_at_zero = lnf.log_s[:, zeros].sum(1, keepdim=True) > lnf.log_s[:, ones].sum(1, keepdim=True)
    log_s, v = (torch.where(is_loud_at_zero, terms[:, negated], terms) for terms in (lnf.log_s, lnf.v))
    return LNF(log_s, v, lnf.c)


def slopes(lnf: LNF, term: str) -> tuple[Float[Tensor, "head bit"], Float[Tensor, "head 1"]]:
    """A or C, scaled so that each head's largest entry has size 1, and the logarithm of that scale."""
    first = 0 if term == "A" else lnf.bits + 1
    sign, log = (part[:, first : first + lnf.bits] for part in lnf.signed_logs)
    peak = log.amax(1, keepdim=True).nan_to_num(neginf=0.0)
    return SignedLog(sign, log - peak).value, peak


def head_patterns(lnf: LNF) -> pd.DataFrame:
    """A row a head. The ratios are over all x ≠ 0, as log₁₀: their least, and their spread from least to greatest."""
    A, C = slopes(lnf, "A")[0], slopes(lnf, "C")[0]
    invariant_A, log_scale_invariant = slopes(without_constants(lnf), "A")
    ratios = _sizes(lnf) | {f"quiet_{name}": sizes for name, sizes in _sizes(from_quiet_corners(lnf)).items()}
    ratios["invariant_a"] = _log10_ratios(invariant_A, log_scale_invariant, torch.zeros_like(log_scale_invariant))

    columns = {"c_sign": C.sum(1).sign().long()}
    for name, by_input in ratios.items():
        columns[f"log10_least_{name}"] = by_input.amin(1)
        columns[f"log10_spread_{name}"] = by_input.amax(1) - by_input.amin(1)
    columns["cos_a_c"] = torch.cosine_similarity(A, C)
    columns["cos_invariant_a_c"] = torch.cosine_similarity(invariant_A, C)
    frame = pd.DataFrame({name: values.numpy() for name, values in columns.items()}).rename_axis("head").reset_index()

    depends = _depends_on(lnf)
    names = [" ".join(f"x{bit + 1}" for bit in np.flatnonzero(row)) for row in depends]
    return frame.assign(depends_on=names, share_of_bits=depends.mean(1))


def _sizes(lnf: LNF) -> dict[str, Float[Tensor, "head nonzero_input"]]:
    """log₁₀ of |A·x|/|b| and of |C·x|/d."""
    log_b, log_d = lnf.signed_logs.log[:, [lnf.bits]], lnf.signed_logs.log[:, -1:]
    return {"a_over_b": _log10_ratios(*slopes(lnf, "A"), log_b), "c_over_d": _log10_ratios(*slopes(lnf, "C"), log_d)}


def _log10_ratios(
    scaled_slopes: Float[Tensor, "head bit"], log_scale: Float[Tensor, "head 1"], log_constant: Float[Tensor, "head 1"]
) -> Float[Tensor, "head nonzero_input"]:
    """log₁₀ |slopes·x / constant| on every x ≠ 0, kept finite."""
    nonzero_inputs = torch.from_numpy(cube(scaled_slopes.shape[1])).double()[1:]
    log_products = (scaled_slopes @ nonzero_inputs.T).abs().log() + log_scale
    ratios = (log_products - log_constant) / math.log(10)
    return ratios.nan_to_num(nan=_LOG10_FLOOR, posinf=-_LOG10_FLOOR, neginf=_LOG10_FLOOR)


def _depends_on(lnf: LNF) -> Bool[np.ndarray, "head bit"]:
    # With an axis for each bit, flipping a bit is a difference along its axis.
    outputs = lnf.contributions().numpy().reshape(*[2] * lnf.bits, lnf.heads)
    influence = np.empty((lnf.heads, lnf.bits))
    for bit in range(lnf.bits):
        changes = np.abs(np.diff(outputs, axis=bit))
        influence[:, bit] = changes.reshape(-1, lnf.heads).mean(0)
    strongest = influence.max(1, keepdims=True)
    return influence > np.maximum(_DEPENDS * strongest, 1e-9)


def pattern_tests(patterns: pd.DataFrame, much: float = MUCH_GREATER) -> pd.DataFrame:
    """Whether each row of `head_patterns` has each pattern. Ã is the invariant A; y counts from the quiet corner."""
    threshold = math.log10(much)
    return pd.DataFrame(
        {
            "|A·y| ≫ |b°|": patterns["log10_least_quiet_a_over_b"] > threshold,
            "|C·y| ≫ d°": patterns["log10_least_quiet_c_over_d"] > threshold,
            "|A·x| ≫ |b|": patterns["log10_least_a_over_b"] > threshold,
            "|C·x| ≫ d": patterns["log10_least_c_over_d"] > threshold,
            "|Ã·x| ≫ 1": patterns["log10_least_invariant_a"] > threshold,
            "A along ±C": patterns["cos_a_c"].abs() > _ALIGNED,
            "Ã along ±C": patterns["cos_invariant_a_c"].abs() > _ALIGNED,
            "uses every bit": patterns["share_of_bits"] == 1,
            "C > 0": patterns["c_sign"] > 0,
        }
    )
