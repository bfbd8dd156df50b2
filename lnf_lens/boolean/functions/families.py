"""Named families of functions. The first number after a name is always the count of input bits."""

import inspect
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Int8

from lnf_lens import limits
from lnf_lens.boolean.functions.cube import cube
from lnf_lens.errors import LensError, check_choice, check_range

Inputs = Int8[np.ndarray, "input bit"]
Outputs = Bool[np.ndarray, " input"]


def _halves(x: Inputs) -> list[Int8[np.ndarray, "input half"]]:
    if x.shape[1] % 2:
        raise LensError(f"this family compares two strings, so its count of bits must be even, not {x.shape[1]}")
    return np.hsplit(x, 2)


def _both_set(x: Inputs) -> np.ndarray:
    return np.bitwise_and(*_halves(x)).sum(1)


def _differences(x: Inputs) -> np.ndarray:
    return np.bitwise_xor(*_halves(x)).sum(1)


def _multiplexer(x: Inputs) -> Outputs:
    address_bits = {k + 2**k: k for k in range(1, 5)}
    check_choice("count of bits for a multiplexer", x.shape[1], address_bits)
    k = address_bits[x.shape[1]]
    address, data = x[:, :k], x[:, k:]
    chosen = address @ 2 ** np.arange(k)[::-1]
    return data[np.arange(len(x)), chosen] == 1


def _covariance(x: Inputs) -> Outputs:
    left, right = _halves(1 - 2 * x)
    return left.sum(1) * right.sum(1) - 3 * (left * right).sum(1) > 0


_FAMILIES: dict[str, Callable[..., Outputs]] = {
    "parity": lambda x: x.sum(1) % 2 == 1,
    "and": lambda x: x.all(1),
    "or": lambda x: x.any(1),
    "majority": lambda x: 2 * x.sum(1) > x.shape[1],
    "threshold": lambda x, k: x.sum(1) >= k,
    "exact": lambda x, k: x.sum(1) == k,
    "equality": lambda x: _differences(x) == 0,
    "distance": lambda x, k: _differences(x) >= k,
    "inner_product": lambda x: _both_set(x) % 2 == 1,
    "intersection": lambda x: _both_set(x) > 0,
    "multiplexer": _multiplexer,
    "covariance": _covariance,
    "random": lambda x, seed=0: np.random.default_rng(seed).random(len(x)) < 0.5,
    "random_symmetric": lambda x, seed=0: (np.random.default_rng(seed).random(x.shape[1] + 1) < 0.5)[x.sum(1)],
}
# The names that the xorformer project gives its two separating examples.
ALIASES = {"f8": "distance:8:2", "f10": "covariance:10"}
NAMES = tuple(_FAMILIES)


def family_table(name: str, numbers: list[int]) -> Outputs:
    check_choice("family", name, NAMES)
    signature = inspect.signature(_FAMILIES[name])
    try:
        signature.bind(*numbers)
    except TypeError:
        usage = ":".join([name, "BITS", *map(str.upper, list(signature.parameters)[1:])])
        raise LensError(f"write this family as {usage}") from None
    check_range("the count of bits", numbers[0], 1, limits.BITS)
    return _FAMILIES[name](cube(numbers[0]), *numbers[1:])
