"""A product's operands and results, in any layout, which may be blocks of 16 x 16."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernelsteps.ops import enums
from kernelsteps.ops.enums import BLOCKED, Layout
from kernelsteps.ops.gemm.other_kernels import EVERY_TYPE
from kernelsteps.primitives.copy import STRIDED_FIELDS, copy_matrices, strided
from kernelsteps.primitives.rung import Rung
from kernelsteps.primitives.scalars import is_whole
from kernelsteps.runtime.arrays import Array, describe
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.structs import Struct
from kernelsteps.runtime.views import MAX_EXTENT, View, stacks

SIDE = 16
_STRIDED = Struct("Strided", STRIDED_FIELDS)
BLOCK_MATRIX = Rung(
    "step3_tensor_core/extras/4_block_matrix.cu",
    "store a matrix as blocks of 16 x 16",
    types=EVERY_TYPE,
    structs=(_STRIDED,),
)


@dataclass(frozen=True, eq=False)
class BlockedMatrix:
    """Matrices of this `shape`, in ZN or NZ. `to_layout` makes one, and turns it back.

    `data` is (..., blocks, blocks, 16, 16) in the order of storage, padded with zeros.
    """

    data: Any
    shape: tuple[int, ...]
    layout: Layout

    @property
    def dtype(self) -> Any:
        """That of its data."""
        return self.data.dtype

    @property
    def requires_grad(self) -> bool:
        """Whether its data is a tensor that autograd tracks."""
        return bool(getattr(self.data, "requires_grad", False))

    def _warm_form(self) -> tuple[Any, ...]:
        return None, self.data, self.shape, self.layout


def _stored_shape(shape: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
    down, across = (-(-length // SIDE) for length in shape[-2:])
    return *shape[:-2], *((down, across) if layout is Layout.ZN else (across, down)), SIDE, SIDE


@dataclass(frozen=True)
class Operand:
    """An argument that is a plain array or a BlockedMatrix."""

    array: Array  # what is stored
    shape: tuple[int, ...]  # what that stands for
    blocks: Layout | None = None
    turned: bool = False  # whether the array is the transpose, as a new column-major result is

    @property
    def dtype(self) -> DType:
        return self.array.view.dtype

    @property
    def value(self) -> Any:
        """What the caller gets, of a new result."""
        if self.blocks:
            return BlockedMatrix(self.array.owner, self.shape, self.blocks)
        return self.array.owner.swapaxes(-1, -2) if self.turned else self.array.owner

    def _plain(self, call: Call, read: bool) -> View:
        """As strided matrices: the array itself, or scratch memory."""
        view = call.view(self.array)
        if not self.blocks:
            return view.transposed() if self.turned else view
        matrices = call.scratch(self.shape, self.dtype)
        if read:
            convert(call, matrices, view, self.blocks, to_blocks=False)
        return matrices

    def read(self, call: Call, layout: Layout | None = None) -> View:
        """As strided matrices on the device, in this layout if it is a strided one."""
        view = self._plain(call, read=True)
        if layout is None or layout in BLOCKED or is_stored_as(view, layout):
            return view
        source = view if layout is Layout.ROW_MAJOR else view.transposed()
        copy_matrices(call, source, result := call.scratch(source.shape, source.dtype))
        return result if layout is Layout.ROW_MAJOR else result.transposed()

    @contextlib.contextmanager
    def writing(self, call: Call, read: bool = False) -> Iterator[View]:
        """Strided matrices for kernels to fill. By the end they are in the array."""
        yield (matrices := self._plain(call, read))
        if self.blocks:
            convert(call, matrices, call.view(self.array), self.blocks, to_blocks=True)


def operand(operator: str, name: str, value: Any) -> Operand:
    """A plain array or a BlockedMatrix as an Operand. Errors call it `name`."""
    if not isinstance(value, BlockedMatrix):
        return Operand(array := describe(operator, name, value), array.view.shape)
    array, given = describe(operator, name, value.data), value.shape
    if not isinstance(given, tuple | list) or not all(is_whole(n) and n >= 0 for n in given):
        raise ValueError(f"{operator}: {name}'s shape is {given!r}, but must be a tuple of sizes")
    shape = tuple(map(int, given))
    layout = enums.layout(operator, f"{name}'s layout", value.layout)
    if layout not in BLOCKED or len(shape) < 2 or array.view.shape != _stored_shape(shape, layout):
        raise ValueError(
            f"{operator}: {name}'s data is {array.view.shape}, which does not hold {shape} in "
            "blocks: make it with `to_layout`"
        )
    if not array.view.is_contiguous and array.view.size:
        raise ValueError(f"{operator}: {name}'s data has gaps, but must be contiguous")
    return Operand(array, shape, layout)


def imagined(name: str, shape: tuple[int, int], dtype: DType, layout: Layout | None) -> Operand:
    """A matrix that lies without gaps in this layout, for planning. It has no memory."""
    blocks = layout if layout in BLOCKED else None
    if layout is Layout.COLUMN_MAJOR:
        view = View.contiguous(0, shape[::-1], dtype).transposed()
    else:
        view = View.contiguous(0, _stored_shape(shape, blocks) if blocks else shape, dtype)
    return Operand(Array(name, None, "NumPy", None, view), shape, blocks)


def new_result(call: Call, shape: tuple[int, ...], dtype: DType, layout: Layout | None) -> Operand:
    if layout in BLOCKED:
        return Operand(call.new(_stored_shape(shape, layout), dtype), shape, layout)
    if layout is Layout.COLUMN_MAJOR:
        return Operand(call.new((*shape[:-2], shape[-1], shape[-2]), dtype), shape, turned=True)
    return Operand(call.new(shape, dtype), shape)


def convert(call: Call, plain: View, blocks: View, layout: Layout, to_blocks: bool) -> None:
    if not plain.size:
        return
    kernel = call.kernel(BLOCK_MATRIX, ELEMENT=plain.dtype, TO_BLOCKS=to_blocks)
    count = math.prod(blocks.shape[-4:-2])
    flat = View.contiguous(blocks.pointer, (*plain.shape[:-2], count, SIDE * SIDE), blocks.dtype)
    for one, stored in stacks(plain if layout is Layout.ZN else plain.transposed(), flat):
        kernel.launch(one.shape[0] * count, strided(one, _STRIDED), stored, stored.strides[0])


def is_stored_as(view: View, layout: Layout) -> bool:
    """Whether a strided matrix's rows, or its columns, are contiguous."""
    axis = -1 if layout is Layout.ROW_MAJOR else -2
    return view.strides[axis] == 1 or view.shape[axis] == 1 or not view.size


def require_result(
    operator: str, c: Operand, shape: tuple[int, ...], layout: Layout | None
) -> None:
    """A result that was passed in keeps its storage, so `layout_c` must agree with that."""
    if c.shape != shape:
        raise ValueError(f"{operator}: C is {c.shape}, but the product is {shape}")
    if layout is None or layout is c.blocks:
        return
    if c.blocks or layout in BLOCKED or not is_stored_as(c.array.view, layout):
        raise ValueError(
            f"{operator}: layout_c is {layout.name}, but {c.array.name} is not stored so: leave "
            "layout_c out"
        )


def require_matrices(operator: str, matrices: Operand) -> None:
    """Refuse too few axes, and too many rows or columns."""
    name, shape = matrices.array.name, matrices.shape
    if len(shape) < 2:
        raise ValueError(
            f"{operator}: {name} is {shape}, but must have at least two axes: write a vector as "
            "x[None, :] or x[:, None]"
        )
    if max(shape[-2:]) > MAX_EXTENT:
        raise ValueError(
            f"{operator}: {name} is {shape}, but a matrix has at most {MAX_EXTENT} rows or "
            "columns: split it"
        )
