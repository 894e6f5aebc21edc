"""Tensor maps, which tell TMA an array's shape and the box that one copy moves."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kernelsteps.runtime.arrays import describe, kind_of
from kernelsteps.runtime.errors import message_alone
from kernelsteps.runtime.views import View

BYTES = 128  # of a CUtensorMap
SWIZZLES = (32, 64, 128)
_ALIGNMENT = 16
_MOST_AXES, _LONGEST_BOX = 5, 256


@dataclass(frozen=True, eq=False, repr=False)
class TensorMap:
    """What `tensor_map` gives. Each launch encodes it, for wherever the array then is."""

    array: Any
    box: tuple[int, ...]
    swizzle: int | None

    def __repr__(self) -> str:
        array = f"a {tuple(self.array.shape)} array of {self.array.dtype}"
        return f"tensor_map({array}, box={self.box}, swizzle={self.swizzle})"


@message_alone
def tensor_map(array: Any, box: Sequence[int], *, swizzle: int | None = None) -> TensorMap:
    """The argument for a RawKernel's `CUtensorMap` parameter, or for a pointer to one.

    `array` has one to five axes, of which the last is contiguous. Its address and its other strides
    are multiples of 16 bytes. `box` is the shape that one copy moves, in the array's own order of
    axes, although a kernel gives its coordinates from the last axis to the first. `swizzle` is 32,
    64 or 128 bytes, and a row of the box must then be that long. A copy reads zeros beyond the
    array, and writes nothing there.

    >>> import numpy as np, kernelsteps as ks
    >>> ks.tensor_map(np.zeros((256, 512), np.float16), (128, 64), swizzle=128)
    tensor_map(a (256, 512) array of float16, box=(128, 64), swizzle=128)
    """
    plain = array.detach() if kind_of(array) == "torch" else array
    described = describe("tensor_map", "array", plain)
    try:
        sizes = tuple(map(operator.index, box))
    except TypeError:
        raise TypeError(f"tensor_map: box is {box!r}, but must be a tuple of integers") from None
    if swizzle is not None and swizzle not in SWIZZLES:
        raise ValueError(f"tensor_map: swizzle is {swizzle!r}, but must be 32, 64, 128 or None")
    swizzle = swizzle and int(swizzle)
    view = described.view
    # A host array's copy on the device is aligned, wherever the array itself lies.
    checked(view._replace(pointer=0) if described.device is None else view, sizes, swizzle or 0)
    return TensorMap(array, sizes, swizzle)


def checked(view: View, box: tuple[int, ...], swizzle: int) -> View:
    """The view as the driver takes it. Raises ValueError where the driver would refuse it."""
    if reason := _refusal_of_shapes(view, box, swizzle):
        raise ValueError(f"tensor_map: {reason}")
    item = view.dtype.size
    # An axis of length 1 may have any stride, and the driver checks that too.
    steps = [
        step if length > 1 or (step >= 0 and step * item % _ALIGNMENT == 0) else 0
        for length, step in zip(view.shape[:-1], view.strides, strict=False)
    ]
    if view.shape[-1] > 1 and view.strides[-1] != 1:
        raise ValueError(
            f"tensor_map: the array is {view.shape} with strides {view.strides}, but its last axis "
            "must be contiguous: pass a contiguous copy, or its transpose"
        )
    if any(step < 0 or step * item % _ALIGNMENT for step in steps):
        raise ValueError(
            f"tensor_map: the array's strides are {tuple(step * item for step in view.strides)} "
            "bytes, but all except the last must be positive multiples of 16: pad its rows"
        )
    if view.pointer % _ALIGNMENT:
        raise ValueError(
            f"tensor_map: the array starts {view.pointer % _ALIGNMENT} bytes past a multiple of "
            "16, but must start on one: pass a copy"
        )
    return view._replace(strides=(*steps, 1))


def _refusal_of_shapes(view: View, box: tuple[int, ...], swizzle: int) -> str:
    shape, item = view.shape, view.dtype.size
    if not 1 <= len(shape) <= _MOST_AXES or not view.size:
        return f"the array is {shape}, but must have one to five axes, none of them empty"
    if item not in (1, 2, 4, 8):
        return f"the array is {view.dtype}, but an element must have 1, 2, 4 or 8 bytes"
    if len(box) != len(shape):
        return f"the array is {shape} and box is {box}, but they must have as many axes"
    if not all(1 <= length <= _LONGEST_BOX for length in box):
        return f"box is {box}, but its sizes must lie between 1 and {_LONGEST_BOX}"
    row = f"box is {box}, so a row of it has {box[-1] * item} bytes"
    if swizzle and box[-1] * item != swizzle:
        return f"{row}, but swizzle is {swizzle}: make its last size {swizzle // item}"
    return f"{row}, but must have a multiple of 16" if box[-1] * item % _ALIGNMENT else ""
