"""The inputs of a Boolean function, in the order of its truth table."""

import numpy as np
from jaxtyping import Int8


def cube(bits: int) -> Int8[np.ndarray, "input bit"]:
    """Every input in lexicographic order, with x1 most significant."""
    big_endian = np.arange(2**bits, dtype=">u4").view(np.uint8).reshape(-1, 4)
    return np.ascontiguousarray(np.unpackbits(big_endian, axis=1)[:, 32 - bits :]).view(np.int8)


def input_label(index: int, bits: int) -> str:
    return format(index, f"0{bits}b")
