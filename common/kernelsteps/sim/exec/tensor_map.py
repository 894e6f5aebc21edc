"""The simulator's tensor map: what the driver's 128 opaque bytes tell TMA, in a form of our own."""

import functools
import struct
from dataclasses import dataclass

import numpy as np

from kernelsteps.sim.arrays import Array

SIZE = 128
_MARK = b"simtmap1"
_LAYOUT = struct.Struct("<8sQBBH5I5Q5I")


def swizzled(offsets: Array, span: int) -> Array:
    """Where 16-byte chunks lie in shared memory whose rows of `span` bytes are swizzled."""
    return offsets ^ (offsets >> 3 & span - 16) if span else offsets


@dataclass(frozen=True)
class TensorMap:
    """Axes are listed from the innermost, whose elements are contiguous."""

    pointer: int
    item: int  # an element's bytes
    swizzle: int  # 0, 32, 64 or 128
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    box: tuple[int, ...]

    def encoded(self) -> bytes:
        """As a kernel's argument. Raises ValueError where the driver would refuse it."""
        row = self.box[0] * self.item
        if any(value % 16 for value in (self.pointer, row, *self.strides[1:])):
            raise ValueError(
                "a tensor map's address, strides and box rows are multiples of 16 bytes"
            )
        if min(self.shape) < 1 or not 1 <= min(self.box) <= max(self.box) <= 256:
            raise ValueError("a tensor map has elements, and a box has 1 to 256 along each axis")
        if self.swizzle not in (0, row):
            raise ValueError("a swizzled box's rows are as long as the swizzle")
        lists = [(*values, 0, 0, 0, 0)[:5] for values in (self.shape, self.strides, self.box)]
        head = _MARK, self.pointer, self.item, len(self.shape), self.swizzle
        return _LAYOUT.pack(*head, *lists[0], *lists[1], *lists[2]).ljust(SIZE, b"\0")

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def decoded(content: bytes) -> "TensorMap | None":
        """None if these bytes are not one."""
        if len(content) < SIZE or not content.startswith(_MARK):
            return None
        _, pointer, item, rank, swizzle, *lists = _LAYOUT.unpack_from(content)
        shape, strides, box = (tuple(lists[start : start + rank]) for start in (0, 5, 10))
        return TensorMap(pointer, item, swizzle, shape, strides, box)

    def overlap(self, memory: Array, box: Array, corner: tuple[int, ...]) -> tuple[Array, Array]:
        """The elements that the tensor in `memory` and a box there have in common, in each."""
        element = np.dtype(f"u{self.item}")
        tensor = np.ndarray(self.shape[::-1], element, memory, strides=self.strides[::-1])
        starts = [
            min(max(start, 0), length) for start, length in zip(corner, self.shape, strict=True)
        ]
        ends = [
            min(max(c + n, 0), length)
            for c, n, length in zip(corner, self.box, self.shape, strict=True)
        ]
        there = [slice(start, end) for start, end in zip(starts, ends, strict=True)]
        here = [slice(part.start - c, part.stop - c) for part, c in zip(there, corner, strict=True)]
        return tensor[tuple(there[::-1])], box.view(element).reshape(self.box[::-1])[
            tuple(here[::-1])
        ]
