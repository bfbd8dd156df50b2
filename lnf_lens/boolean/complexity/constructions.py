"""Heads and witnesses that need no search: for symmetric functions, and a wasteful set of heads for any function."""

import math
from fractions import Fraction
from itertools import count

import numpy as np

from lnf_lens.boolean.complexity.degree import Witness
from lnf_lens.boolean.functions.cube import cube
from lnf_lens.boolean.functions.function import BooleanFunction

# The constant c, and for each head A_1 … A_n, b, C_1 … C_n, d.
Solution = tuple[int, list[list[int]]]


def weight_profile(function: BooleanFunction) -> list[int] | None:
    """The sign at each Hamming weight, if the function depends on nothing else."""
    one_input_of_each_weight = 2 ** np.arange(function.bits + 1) - 1
    profile = function.signs[one_input_of_each_weight]
    weights = function.inputs.sum(1)
    is_symmetric = (profile[weights] == function.signs).all()
    return profile.astype(int).tolist() if is_symmetric else None


def _changes(profile: list[int]) -> list[int]:
    return [t for t in range(1, len(profile)) if profile[t] != profile[t - 1]]


def symmetric_heads(profile: list[int]) -> Solution:
    """Partial fractions of P(t)/Q(t) in the Hamming weight t, where P has a root at each change of sign."""
    bits, roots = len(profile) - 1, [t - Fraction(1, 2) for t in _changes(profile)]
    # Poles on both sides, close to the ends and then ever further, keep the terms from cancelling much.
    distances = [Fraction(3) ** (k // 2 - len(roots) // 4) for k in range(len(roots))]
    poles = [bits + distance if k % 2 else -distance for k, distance in enumerate(distances)]
    sign = profile[-1] * (-1) ** (len(poles) // 2)
    residues = [
        sign * Fraction(math.prod(pole - root for root in roots)) / math.prod(pole - p for p in poles if p != pole)
        for pole in poles
    ]
    slopes = [pole.denominator if pole < 0 else -pole.denominator for pole in poles]
    constants = [abs(pole.numerator) for pole in poles]
    for scale in (2**power for power in count()):
        tops = [round(scale * residue * slope) for residue, slope in zip(residues, slopes, strict=True)]
        terms = list(zip(tops, slopes, constants, strict=True))
        scores = [sign * scale + sum(Fraction(b, C * t + d) for b, C, d in terms) for t in range(bits + 1)]
        if all(score * wanted >= Fraction(1, 2) for score, wanted in zip(scores, profile, strict=True)):
            break
    return sign * scale, [[*[0] * bits, b, *[C] * bits, d] for b, C, d in terms]


def symmetric_witness(profile: list[int]) -> Witness:
    """A divided difference over one weight from each run of equal signs, shared among the inputs of that weight."""
    bits, nodes = len(profile) - 1, [0, *_changes(profile)]
    divisors = {t: math.comb(bits, t) * abs(math.prod(t - other for other in nodes if other != t)) for t in nodes}
    common = math.lcm(*divisors.values())
    weights = cube(bits).sum(1).tolist() if len(nodes) > 1 else []
    return {index: profile[t] * common // divisors[t] for index, t in enumerate(weights) if t in divisors}


def covering_heads(function: BooleanFunction) -> Solution:
    """Roughly 2^n / n heads for any function.

    A steep denominator confines a head to the subsets of one input S. Its numerator is zero at S and free at each
    input one bit below. So heads can put right one Hamming weight at a time, from the top, and harm none above.
    """
    bits, x = function.bits, function.inputs
    signs = function.signs.astype(np.int64)
    inputs = np.arange(2**bits)
    bit_masks = 2 ** np.arange(bits)[::-1]
    weights = x.sum(1)
    c = int(signs[-1])
    score = np.full(len(inputs), c)

    # A repair is one head: the bits of its S, and what it adds at the input below S that lacks each bit.
    repairs = []
    for level in range(bits, 0, -1):
        parents = inputs[weights == level]
        neighbours = parents[:, None] ^ bit_masks
        is_below = x[parents] == 1
        while True:
            is_wrong = signs * score < 1
            wrong_children = is_wrong[neighbours] & is_below
            if not wrong_children.any():
                break
            best = wrong_children.sum(1).argmax()
            gaps = (signs - score)[neighbours[best]] * wrong_children[best]
            subsets = inputs[(inputs & ~parents[best]) == 0]
            score[subsets] += (1 - x[subsets]) @ gaps
            repairs.append((is_below[best].tolist(), gaps.tolist()))

    # Inside its subsets a head is off by a share of at most n / steep, and outside it leaks less.
    steep = 2 * bits * sum(abs(gap) for _, gaps in repairs for gap in gaps)
    heads = []
    for members, gaps in repairs:
        A = [-gap * steep for gap in gaps]
        C = [1 if is_member else steep**2 for is_member in members]
        heads.append([*A, sum(gaps) * steep, *C, steep])
    return c, heads
