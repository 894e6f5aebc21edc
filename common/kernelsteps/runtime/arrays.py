"""Read NumPy, torch and CuPy arrays in one way, and refuse those that no kernel may be given."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from kernelsteps.runtime import dtypes, tensors
from kernelsteps.runtime.views import View

Kind = Literal["NumPy", "torch", "CuPy"]


@dataclass(frozen=True, eq=False)
class Array:
    """A caller's array, under its argument's name."""

    name: str
    owner: Any
    kind: Kind
    device: int | None  # None on the host
    view: View
    writable: bool = True

    @property
    def place(self) -> str:
        """Such as "a torch array on GPU 0", for a message."""
        return (
            f"a {self.kind} array on {'the CPU' if self.device is None else f'GPU {self.device}'}"
        )

    def emptied(self) -> "Array":
        """Of the same kind and in the same place, with no elements."""
        return replace(self, view=View(0, (0,), (1,), self.view.dtype))


class Overlap(NamedTuple):
    """Arrays that share memory, and the addresses between which they all lie."""

    arrays: list[Array]
    start: int
    end: int


def overlaps(arrays: Iterable[Array]) -> list[Overlap]:
    """In the order of their addresses. An array that shares no memory is alone in one."""
    found: list[Overlap] = []
    for array in sorted(arrays, key=lambda array: array.view.span):
        start, end = array.view.span
        if found and start < (last := found[-1]).end:
            found[-1] = Overlap([*last.arrays, array], last.start, max(last.end, end))
        else:
            found.append(Overlap([array], start, end))
    return found


def kind_of(value: object) -> Kind | None:
    """Whose array this is. A library that nobody imported has made none, so none is imported."""
    if isinstance(value, np.ndarray):
        return "NumPy"
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return "torch"
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        return "CuPy"
    return None


def describe(operator: str, name: str, value: Any) -> Array:
    """The argument `name` as an Array."""
    kind = kind_of(value)
    if kind is None or hasattr(value, "mask"):
        what = "a scalar" if np.isscalar(value) else f"of type {type(value).__name__}"
        raise TypeError(
            f"{operator}: {name} is {what}, but must be a plain NumPy, torch or CuPy array"
        )
    dtype = dtypes.of(value.dtype)
    if kind == "torch":
        return _describe_tensor(operator, name, value, dtype)

    pointer = value.ctypes.data if kind == "NumPy" else value.data.ptr
    if value.dtype.hasobject or not dtype.size:
        raise TypeError(f"{operator}: {name} is {dtype}, but must hold numbers")
    if any(step % dtype.size for step in value.strides) or (
        kind == "CuPy" and pointer % value.dtype.alignment
    ):
        # A field of a packed record, say. Its copy can be read, but a write to it would be lost.
        copy = describe(operator, name, value.copy())
        return replace(copy, writable=False)
    view = View(pointer, value.shape, tuple(step // dtype.size for step in value.strides), dtype)
    if kind == "NumPy":
        return Array(name, value, kind, None, view, value.flags.writeable)
    return Array(name, value, kind, value.device.id, view)


def _describe_tensor(operator: str, name: str, tensor: Any, dtype: dtypes.DType) -> Array:
    plain = tensors.with_storage(operator, name, tensor)
    view = View(plain.data_ptr(), tuple(plain.shape), tuple(plain.stride()), dtype)
    writable = plain is tensor and not (
        tensors.is_parameter(tensor) and sys.modules["torch"].is_grad_enabled()
    )
    return Array(
        name, plain, "torch", tensor.device.index if tensor.is_cuda else None, view, writable
    )


def require_together(operator: str, first: Array, *others: Array) -> None:
    """Refuse arrays of different libraries, or on different devices."""
    for other in others:
        if (other.kind, other.device) != (first.kind, first.device):
            raise (TypeError if other.kind != first.kind else ValueError)(
                f"{operator}: {first.name} is {first.place} and {other.name} is {other.place}, "
                "but they must be of one kind, on one device: move one of them"
            )


def require_output(operator: str, output: Array, *inputs: Array) -> None:
    """Refuse an output that cannot be written, or whose writing would change something else."""
    if not output.writable:
        raise ValueError(
            f"{operator}: {output.name} is read-only, or a leaf that is tracked by autograd, or "
            "not aligned to its elements: pass a plain, writable array"
        )
    if output.view.overlaps_itself():
        raise ValueError(
            f"{operator}: {output.name}'s elements overlap each other (its shape is "
            f"{output.view.shape} and its strides are {output.view.strides}): pass a copy"
        )
    for other in inputs:
        if output.view.overlaps(other.view):
            raise ValueError(
                f"{operator}: {output.name} overlaps {other.name} in memory, and would be "
                "overwritten while it is read: pass a separate array"
            )
