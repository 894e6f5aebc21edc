"""Which lane holds which element of a matrix. One rule serves mma, WMMA and wgmma.

A matrix is cut into pieces of 8 rows by 4 units, counted downwards and then across. Lane l holds
unit l % 4 of row l / 4 of each piece. A unit is one register of an input, or two sums side by side.
"""

import functools
from collections.abc import Sequence

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.lanes import WARP
from kernelsteps.sim.ptx.types import Type


@functools.lru_cache(maxsize=64)
def _orders(count: int, width: int, rows: int, unit: int) -> tuple[Array, Array]:
    """Where each word of the matrices lies in `count` registers, and the reverse.

    Taking by these is twice as fast as transposing, whose innermost axes would be very short.
    """
    pieces = np.arange(count * width).reshape(-1, rows // 8, unit, width // WARP, 8, 4)
    order = pieces.transpose(3, 1, 4, 0, 5, 2).reshape(-1)
    return order, order.argsort()


def to_matrices(registers: Sequence[Array], width: int, kind: Type, rows: int, unit: int) -> Array:
    """Each warp's matrix, as (batch rows, warps, rows, columns). A unit has `unit` registers."""
    count, height = len(registers), max(map(len, registers))
    stacked = np.empty((height, count, width), registers[0].dtype)
    for index, register in enumerate(registers):
        stacked[:, index] = register
    ordered = stacked.reshape(height, -1).take(_orders(count, width, rows, unit)[0], axis=1)
    return ordered.reshape(height, width // WARP, rows, -1).view(kind.element)


def to_registers(matrices: Array, size: int, unit: int) -> Array:
    """The reverse, as (registers, batch rows, threads), for registers of `size` bytes."""
    height, warps, rows, _ = matrices.shape
    words, width = np.ascontiguousarray(matrices).view(f"u{size}").reshape(height, -1), warps * WARP
    stacked = words.take(_orders(words.shape[1] // width, width, rows, unit)[1], axis=1)
    return stacked.reshape(height, -1, width).swapaxes(0, 1)


def holders(shape: Sequence[int], kind: Type, sums: bool) -> Array:
    """The lane that `to_matrices` takes each element of such a matrix from."""
    size = max(kind.size, 4)  # of a register
    lanes = np.arange(WARP, dtype=f"u{kind.size}").repeat(size // kind.size).view(f"u{size}")
    registers = [lanes[None]] * (shape[0] * shape[1] * kind.size // (WARP * size))
    matrices = to_matrices(registers, WARP, kind, shape[0], sum_unit(kind) if sums else 1)
    return matrices[0, 0].view(f"u{kind.size}").astype(int)


def sum_unit(kind: Type) -> int:
    """Registers for two sums of this type."""
    return 1 if kind.size == 2 else 2


def factors(matrices: Array, kind: Type) -> Array:
    """As floats that BLAS can multiply. float32 holds any instruction's sum of 8-bit products."""
    if kind.name == "tf32":
        return (matrices.view(np.uint32) & 0xFFFFE000).view(np.float32)
    return matrices.astype(np.float64 if kind.size == 8 else np.float32)


def summed(product: Array, addend: Array, kind: Type, saturate: bool) -> Array:
    """The result, in the sums' type."""
    if kind.is_float:
        return (product + addend).astype(kind.element, copy=False)
    total = product.astype(np.int64) + addend
    return (total.clip(-(2**31), 2**31 - 1) if saturate else total).astype(np.int32)
