"""An array as a kernel sees it: an address, a shape, strides and a type."""

import itertools
import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from kernelsteps.runtime.dtypes import DType


class View(NamedTuple):
    """Strided memory, on the host or a device. It does not keep that memory alive."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType

    @classmethod
    def contiguous(cls, pointer: int, shape: Sequence[int], dtype: DType) -> "View":
        """Row-major, without gaps."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(pointer, tuple(shape), strides, dtype)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether it is row-major, without gaps."""
        return collapse(self)[0].strides in ((), (1,))

    @property
    def span(self) -> tuple[int, int]:
        """The first address that it covers, and the one after its last."""
        if not self.size:
            return self.pointer, self.pointer
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1
        return self.pointer + low * self.dtype.size, self.pointer + high * self.dtype.size

    def transposed(self) -> "View":
        """With the last two axes swapped."""
        shape, strides = self.shape, self.strides
        return self._replace(
            shape=(*shape[:-2], shape[-1], shape[-2]),
            strides=(*strides[:-2], strides[-1], strides[-2]),
        )

    def narrowed(self, axis: int, start: int, length: int) -> "View":
        """At most `length` indices of one axis, from `start`."""
        shape = list(self.shape)
        shape[axis] = min(length, shape[axis] - start)
        pointer = self.pointer + start * self.strides[axis] * self.dtype.size
        return View(pointer, tuple(shape), self.strides, self.dtype)

    def broadcast(self, shape: Sequence[int]) -> "View":
        """Repeated along new leading axes and along axes of length 1."""
        own = (0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True))
        strides = (0,) * (len(shape) - len(self.shape)) + tuple(own)
        return View(self.pointer, tuple(shape), strides, self.dtype)

    def without_repeats(self, axes: int) -> "View":
        """With length 1 on those of its first axes that only repeat one element."""
        own = zip(self.shape[:axes], self.strides, strict=False)
        shape = (min(length, 1) if step == 0 else length for length, step in own)
        return self._replace(shape=(*shape, *self.shape[axes:]))

    def leading(self, dropped: int) -> "View":
        """Without its last axes."""
        return View(self.pointer, self.shape[:-dropped], self.strides[:-dropped], self.dtype)

    def as_numpy(self) -> np.ndarray[Any, Any]:
        """The same addresses as an array of opaque items. Only a host view may be read this way."""
        interface = {
            "version": 3,
            "data": (self.pointer, False),
            "shape": self.shape,
            "strides": tuple(step * self.dtype.size for step in self.strides),
            "typestr": f"|V{self.dtype.size}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def overlaps(self, other: "View") -> bool:
        """Whether the two share a byte. Interleaved views, such as two column blocks, do not."""
        (start, end), (other_start, other_end) = self.span, other.span
        if max(start, other_start) >= min(end, other_end):
            return False
        return bool(np.may_share_memory(self.as_numpy(), other.as_numpy(), max_work=1_000_000))  # type: ignore[arg-type]

    def overlaps_itself(self) -> bool:
        """Whether two indices may name one element, as they do in a broadcast array."""
        covered = 1
        for step, n in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if n > 1 and step < covered:
                return self.size > 0
            covered += (n - 1) * step
        return False


def collapse(*views: View) -> list[View]:
    """Views of one shape, with axes of length 1 dropped and those that they all allow merged."""
    axes: list[tuple[int, list[int]]] = []
    for axis, length in enumerate(views[0].shape):
        steps = [view.strides[axis] for view in views]
        if length == 1:
            continue
        if axes and axes[-1][1] == [step * length for step in steps]:
            axes[-1] = axes[-1][0] * length, steps
        else:
            axes.append((length, steps))
    shape = tuple(length for length, _ in axes)
    return [
        View(view.pointer, shape, tuple(steps[index] for _, steps in axes), view.dtype)
        for index, view in enumerate(views)
    ]


def stacks(*views: View) -> Iterator[list[View]]:
    """Walk matrices with any number of batch axes as stacks with one, in as few steps as may be."""
    batches = collapse(*(view.leading(2) for view in views))
    batches = [batch.broadcast(batch.shape or (1,)) for batch in batches]
    shape = batches[0].shape
    kept = shape.index(max(shape))
    for index in itertools.product(*(range(1 if i == kept else n) for i, n in enumerate(shape))):
        yield [
            View(
                view.pointer + view.dtype.size * sum(map(int.__mul__, index, batch.strides)),
                (shape[kept], *view.shape[-2:]),
                (batch.strides[kept], *view.strides[-2:]),
                view.dtype,
            )
            for view, batch in zip(views, batches, strict=True)
        ]


MAX_EXTENT = 2**31 - 2**12  # kernels count rows and columns in int, and look a few tiles ahead
