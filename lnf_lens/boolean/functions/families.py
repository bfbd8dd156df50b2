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


def _f7(x: Inputs) -> Outputs:
    """Σ y_j (2 x_j − x_4) > 0 over j ≤ 3, for four spins x and then three spins y."""
    spins = 2 * x - 1
    return (spins[:, 4:] * (2 * spins[:, :3] - spins[:, 3:4])).sum(1) > 0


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
# The names that the xorformer project gives its examples.
ALIASES = {
    "f6": "0x96696bd669b69669",
    "f7": "".join(map(str, _f7(cube(7)).astype(int))),
    "f8": "distance:8:2",
    "f10": "covariance:10",
}
NAMES = tuple(_FAMILIES)


def mask_table(digits: str, bits: int | None) -> Outputs:
    """Bit k of a hexadecimal mask is the output on the input k = Σ x_i 2^(i − 1), in which x1 is least significant."""
    if bits is None:
        bits = (4 * len(digits)).bit_length() - 1
        if 2**bits != 4 * len(digits):
            raise LensError(
                f"a mask has 1, 2, 4, 8, … hexadecimal digits, not {len(digits):,}; write its leading zeros too"
            )
    check_range("the count of bits", bits, 1, limits.BITS)
    mask = int(digits, 16)
    if mask.bit_length() > 2**bits:
        raise LensError(f"this mask has more than the {2**bits:,} outputs of a function on {bits} bits")
    by_k = np.array(list(format(mask, f"0{2**bits}b")[::-1])) == "1"
    # Reversing the axes makes x1 the most significant.
    return by_k.reshape([2] * bits).T.ravel()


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
