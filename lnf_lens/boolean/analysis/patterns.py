"""Patterns in a head's coefficients."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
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


def slopes(lnf: LNF, term: str) -> tuple[Float[Tensor, "head bit"], Float[Tensor, "head 1"]]:
    """A or C, scaled so that each head's largest entry has size 1, and the logarithm of that scale."""
    first = 0 if term == "A" else lnf.bits + 1
    sign, log = (part[:, first : first + lnf.bits] for part in lnf.signed_logs)
    peak = log.amax(1, keepdim=True).nan_to_num(neginf=0.0)
    return SignedLog(sign, log - peak).value, peak


def head_patterns(lnf: LNF) -> pd.DataFrame:
    """A row a head. The ratios are over all x ≠ 0, as log₁₀: their least, and their spread from least to greatest."""
    x, invariant = torch.from_numpy(cube(lnf.bits)).double(), without_constants(lnf)
    log_b, log_d = lnf.signed_logs.log[:, [lnf.bits]], lnf.signed_logs.log[:, -1:]
    vectors = {"a_over_b": slopes(lnf, "A"), "c_over_d": slopes(lnf, "C"), "invariant_a": slopes(invariant, "A")}
    columns = {"c_sign": vectors["c_over_d"][0].sum(1).sign().long()}
    for (name, (unit, peak)), below in zip(vectors.items(), (log_b, log_d, torch.zeros(())), strict=True):
        ratios = ((unit @ x[1:].T).abs().log() + peak - below) / math.log(10)
        ratios = ratios.nan_to_num(_LOG10_FLOOR, -_LOG10_FLOOR, _LOG10_FLOOR)
        columns |= {f"log10_least_{name}": ratios.amin(1), f"log10_spread_{name}": ratios.amax(1) - ratios.amin(1)}
    for name, key in (("cos_a_c", "a_over_b"), ("cos_invariant_a_c", "invariant_a")):
        columns[name] = torch.cosine_similarity(vectors[key][0], vectors["c_over_d"][0])

    outputs = lnf.contributions().numpy().reshape(*[2] * lnf.bits, lnf.heads)
    influence = np.stack(
        [np.abs(np.diff(outputs, axis=bit)).reshape(-1, lnf.heads).mean(0) for bit in range(lnf.bits)], 1
    )
    depends = influence > np.maximum(_DEPENDS * influence.max(1, keepdims=True), 1e-9)
    frame = pd.DataFrame({name: values.numpy() for name, values in columns.items()}).rename_axis("head").reset_index()
    names = [" ".join(f"x{bit + 1}" for bit in np.flatnonzero(row)) for row in depends]
    return frame.assign(depends_on=names, share_of_bits=depends.mean(1))


def pattern_tests(patterns: pd.DataFrame, much: float = MUCH_GREATER) -> pd.DataFrame:
    """Whether each row of `head_patterns` has each pattern. Ã is the invariant A."""
    threshold = math.log10(much)
    return pd.DataFrame(
        {
            "|A·x| ≫ |b|": patterns["log10_least_a_over_b"] > threshold,
            "|C·x| ≫ d": patterns["log10_least_c_over_d"] > threshold,
            "|Ã·x| ≫ 1": patterns["log10_least_invariant_a"] > threshold,
            "A along ±C": patterns["cos_a_c"].abs() > _ALIGNED,
            "Ã along ±C": patterns["cos_invariant_a_c"].abs() > _ALIGNED,
            "uses every bit": patterns["share_of_bits"] == 1,
            "C > 0": patterns["c_sign"] > 0,
        }
    )
