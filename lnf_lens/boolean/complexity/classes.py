"""Classes of functions of up to 5 bits that are known to share their head complexity.

The symmetries are permuting the inputs, negating all of them together, and negating the output. A truth table is an
integer whose highest bit is the output on 0…0, and a class is named by its least member.
"""

from functools import cache
from itertools import permutations

import numpy as np
from jaxtyping import Bool, Int, UInt32

from lnf_lens.boolean.functions.cube import cube

Codes = UInt32[np.ndarray, " function"]
_CHUNK = 2**18


@cache
def input_maps(bits: int, every_negation: bool = False) -> Int[np.ndarray, "map input"]:
    """Where each symmetry sends each input. Negating only some inputs keeps threshold degree, but not H*."""
    permuted = np.stack([cube(bits) @ 2 ** np.array(order) for order in permutations(range(bits))])
    negations = np.arange(2**bits) if every_negation else np.array([0, 2**bits - 1])
    return (permuted[:, None] ^ negations[:, None]).reshape(-1, 2**bits)


def tables_of(codes: Codes, bits: int) -> Bool[np.ndarray, "function input"]:
    return (codes[:, None] >> np.arange(2**bits, dtype=np.uint32)[::-1] & 1).astype(bool)


@cache
def _byte_images(bits: int) -> UInt32[np.ndarray, "map byte 256"]:
    """A symmetry moves bits, so a code's image is the OR of its bytes' images."""
    byte_codes = np.arange(256, dtype=np.uint32) << np.arange(0, 32, 8, dtype=np.uint32)[:, None]
    moved = 2 ** (2**bits - 1 - input_maps(bits))
    return (tables_of(byte_codes.ravel(), bits) @ moved.T).T.reshape(-1, 4, 256).astype(np.uint32)


def _image(codes: Codes, images: UInt32[np.ndarray, "byte 256"], bits: int) -> Codes:
    """The lesser of each code's image and that image's negation."""
    parts = codes.astype("<u4").view(np.uint8).reshape(-1, 4).T
    moved = images[0].take(parts[0]) | images[1].take(parts[1]) | images[2].take(parts[2]) | images[3].take(parts[3])
    return np.minimum(moved, moved ^ np.uint32(2**2**bits - 1))


def representatives(codes: Codes, bits: int) -> Codes:
    least = codes
    for images in _byte_images(bits):
        least = np.minimum(least, _image(codes, images, bits))
    return least


def class_sizes(codes: Codes, bits: int) -> Int[np.ndarray, " function"]:
    """For representatives: the count of symmetries over the count that fix each."""
    fixing = np.zeros(len(codes), int)
    for start in range(0, len(codes), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        for images in _byte_images(bits):
            fixing[chunk] += _image(codes[chunk], images, bits) == codes[chunk]
    return 2 * len(_byte_images(bits)) // fixing


def classes_in_part(bits: int, part: int = 0, parts: int = 1) -> Codes:
    """The representatives in one of `parts` slices, which are disjoint, about equal, and together cover all."""
    total, found = 2 ** (2**bits - 1), [np.empty(0, np.uint32)]
    first, last = total * part // parts, total * (part + 1) // parts
    for start in range(first, last, _CHUNK):
        # Representatives crowd the low numbers. Multiplying by an odd number shuffles them over the slices.
        codes = np.arange(start, min(start + _CHUNK, last), dtype=np.uint32) * np.uint32(2654435761) % np.uint32(total)
        for images in np.random.default_rng(0).permutation(_byte_images(bits)):
            codes = codes[_image(codes, images, bits) >= codes]
        found.append(codes)
    return np.sort(np.concatenate(found))


def sampled_classes(bits: int, functions: int, seed: int) -> Codes:
    """The classes of so many uniformly random functions."""
    codes = np.random.default_rng(seed).integers(2**2**bits, size=functions, dtype=np.uint32)
    return np.unique(representatives(codes, bits))
