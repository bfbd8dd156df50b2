"""From a fit to small integers. The signs are checked here in floating point, and exactly by `verify`."""

import time

import numpy as np
from einops import rearrange
from jaxtyping import Bool, Float, Int

from lnf_lens.boolean.complexity.fit import ENOUGH_MARGIN, Fits
from lnf_lens.boolean.functions.cube import cube
from lnf_lens.boolean.linear_program import separate

# The axis `entry` is A_1 … A_n, b, C_1 … C_n, d.
Heads = Int[np.ndarray, "*fit head entry"]
_SCALES = 2.0 ** np.arange(2, 42)
_EXACT_IN_FLOAT = 2.0**52


def _with_one(bits: int) -> Float[np.ndarray, "bit_and_one input"]:
    return np.vstack([cube(bits).T, np.ones(2**bits)])


def _on_bits(centred: np.ndarray) -> np.ndarray:
    """Coefficients on (1, 2x − 1) as coefficients on (x, 1)."""
    constant, slopes = centred[..., :1], centred[..., 1:]
    return np.concatenate([2 * slopes, constant - slopes.sum(-1, keepdims=True)], axis=-1)


def _round_denominators(exact: np.ndarray) -> np.ndarray:
    """No slope becomes zero, and the least value stays at least 1."""
    exact_slopes, exact_constant = exact[..., :-1], exact[..., -1]
    slopes = np.sign(exact_slopes) * np.abs(exact_slopes).round().clip(1)
    exact_least = exact_constant + exact_slopes.clip(max=0).sum(-1)
    constant = exact_least.round().clip(1) - slopes.clip(max=0).sum(-1)
    return np.concatenate([slopes, constant[..., None]], axis=-1)


def _least_margin(above: np.ndarray, below: np.ndarray, signs: np.ndarray) -> np.ndarray | np.floating:
    x = _with_one(above.shape[-1] - 1)
    return (signs * ((above @ x) / (below @ x)).sum(-2)).min(-1)


def round_fits(fits: Fits) -> tuple[Heads, Bool[np.ndarray, " fit"]]:
    """Each fit at the least power of two that keeps a third of its margin, and whether there is one."""
    above, below = _on_bits(fits.w), _on_bits(fits.denominators())
    heads = np.zeros((*above.shape[:2], 2 * above.shape[2]), np.int64)
    rounded = np.zeros(len(fits), bool)
    for scale in _SCALES:
        open_fits = np.flatnonzero(~rounded)
        if not len(open_fits):
            break
        numerators = (scale * above[open_fits]).round()
        denominators = _round_denominators(scale * below[open_fits])
        keeps_margin = _least_margin(numerators, denominators, fits.signs[open_fits]) > ENOUGH_MARGIN / 3
        is_exact = np.abs(numerators).sum(2).max(1) < _EXACT_IN_FLOAT
        good = keeps_margin & is_exact
        heads[open_fits[good]] = np.concatenate([numerators, denominators], axis=2)[good]
        rounded[open_fits[good]] = True
    return heads, rounded


def smaller_heads(fit: Fits, deadline: float) -> Heads | None:
    """Coarser denominators than `round_fits` can afford, under the numerators of widest margin for them."""
    exact, signs = _on_bits(fit.denominators())[0], fit.signs[0]
    x = _with_one(exact.shape[1] - 1)
    for scale in _SCALES[:16]:
        if (seconds := deadline - time.monotonic()) <= 0:
            break
        below = _round_denominators(scale * exact)
        # With the denominators fixed, the score is linear in the numerators' coefficients.
        features = rearrange(x / (below @ x)[:, None], "head entry input -> input (head entry)")
        weights = separate(features, signs, seconds)
        if weights is None:
            continue
        for gain in _SCALES / 4 / np.abs(weights).max():
            above = (gain * weights).round().reshape(below.shape)
            if _least_margin(above, below, signs) > gain / 2:
                return np.concatenate([above, below], axis=1).astype(np.int64)
    return None
