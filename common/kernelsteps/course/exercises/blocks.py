"""Random blocks of quantized values, and their bytes.

Codes have the shape (rows, blocks, 32), and scales (rows, blocks, 1).
"""

import numpy as np
from numpy.typing import DTypeLike

from kernelsteps.measure import hard_cases
from kernelsteps.sim.arrays import Array


def codes(seed: int, rows: int, k: int, least: int, most: int) -> Array:
    """For a matrix with k columns."""
    return np.random.default_rng([seed, rows, k]).integers(least, most + 1, (rows, k // 32, 32))


def scales(seed: int, rows: int, k: int, dtype: DTypeLike = np.float16) -> Array:
    """Powers of two, so that nothing is rounded in any order of the arithmetic.

    In rows of exactly three blocks some scales are 0, as those of blocks of zeros are.
    """
    powers: Array = 0.5 ** codes(seed, rows, k, 0, 2)[..., :1]
    if k == 3 * 32:
        zeros = hard_cases.for_array(hard_cases.Values.ZERO_BLOCKS, (rows, k))
        powers *= zeros.applied(np.ones((rows, k)))[:, ::32, None]
    return powers.astype(dtype)


def packed(codes: Array, bits: int) -> Array:
    """In ggml's order: the first codes take the lowest bits of all the bytes, and so on upwards."""
    parts = np.split(codes, 8 // bits, -1)
    return np.array(sum(part << bits * i for i, part in enumerate(parts)), np.uint8)


def structs(*members: Array) -> Array:
    """The bytes of an array of structs. Each member has its elements along its last axis."""
    return np.concatenate([np.ascontiguousarray(one).view(np.uint8) for one in members], -1)


def values(d: Array, centred: Array) -> Array:
    """As a matrix of float64."""
    product: Array = d.astype(np.float64) * centred
    return product.reshape(len(product), -1)


def q4_0(d: Array, codes: Array) -> tuple[Array, Array]:
    """The bytes, and the matrix that they stand for."""
    return structs(d, packed(codes, 4)), values(d, codes - 8)


def q8_1(d: Array, codes: Array) -> tuple[Array, Array]:
    """Likewise. A sum that is too large for a float16 is stored as an infinity."""
    with np.errstate(over="ignore"):
        s = (d.astype(np.float64) * codes.sum(-1, keepdims=True)).astype(np.float16)
    return structs(d, s, codes.astype(np.int8)), values(d, codes)
