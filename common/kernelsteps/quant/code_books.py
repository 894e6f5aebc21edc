"""Code books: the values that codes of 4 or 8 bits stand for, and the tree that finds the nearest.

The three tables are bitsandbytes' (Dettmers and others: 8-bit optimizers, 2022; QLoRA, 2023).
"""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernelsteps.runtime.structs import Struct

# The structs of code_book.cuh, by the bits of a code.
BOOK_STRUCTS = {
    bits: Struct(f"CodeBook<{bits}>", {"values": f"float32[{1 << bits}]"}) for bits in (4, 8)
}
TREE_STRUCTS = {
    bits: Struct(
        f"SearchTree<{bits}>", {"bounds": f"float32[{1 << bits}]", "codes": f"uint8[{1 << bits}]"}
    )
    for bits in (4, 8)
}


@dataclass(frozen=True)
class CodeBook:
    """16 or 256 float32 values, in the order of their codes."""

    raw: bytes

    @classmethod
    def of(cls, values: ArrayLike) -> "CodeBook":
        """From any numbers, which are rounded to float32."""
        return cls(np.asarray(values, "<f4").tobytes())

    @property
    def values(self) -> NDArray[np.float32]:
        """Read-only."""
        return np.frombuffer(self.raw, "<f4")

    @property
    def bits(self) -> int:
        """Of a code."""
        return len(self.values).bit_length() - 1

    @functools.cached_property
    def tree(self) -> bytes:
        """A SearchTree argument: see code_book.cuh."""
        values, size = self.values, len(self.values)
        codes = np.lexsort((~np.signbit(values), values))  # by value, and -0 before 0
        ordered = values[codes].astype(np.float64)
        bounds = ((ordered[:-1] + ordered[1:]) / 2).astype(np.float32)
        if self == FP4:  # its ties go towards zero, and 0 itself to +0
            bounds[:8] = np.nextafter(bounds[:8], -np.inf)
        levels = (bounds[(size >> n + 1) - 1 :: size >> n] for n in range(self.bits))
        nodes = bytes(4) + np.concatenate([*levels]).tobytes()  # there is no node 0
        return TREE_STRUCTS[self.bits].pack(nodes, codes.astype(np.uint8).tobytes())


def _dynamic(signed: bool) -> CodeBook:
    """Seven decades, each with twice the values of the one below. Every rounding is upstream's."""
    values: list[ArrayLike] = [[0, 1]]
    for decade in range(7):
        count = 2 ** (decade + (not signed))
        low, index = np.float32(0.1), np.arange(count + 1)
        step = np.float64((1 - low) / np.float32(count))
        edges = np.where(index < (count + 1) // 2, low + step * index, 1 - step * (count - index))
        rounded = edges.astype(np.float32)
        middles = (rounded[:-1] + rounded[1:]) / 2 * np.float32(10.0 ** (decade - 6))
        values += [middles, -middles] if signed else [middles]
    return CodeBook.of(np.sort(np.concatenate(values)))


_NF4_BELOW = -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036
_NF4_ABOVE = 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1
_FP4_SIZES = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])

NF4 = CodeBook.of([*_NF4_BELOW, 0, *_NF4_ABOVE])
FP4 = CodeBook.of([*_FP4_SIZES, *-_FP4_SIZES])
DYNAMIC8 = _dynamic(signed=True)
UNSIGNED_DYNAMIC8 = _dynamic(signed=False)
