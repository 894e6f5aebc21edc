"""The backward pass of rope_table. That of rope is rope itself, by the opposite angles."""

import math
from dataclasses import dataclass
from typing import Any

from kernelsteps.primitives.copy import contiguous
from kernelsteps.primitives.fakes import like
from kernelsteps.primitives.fill import clear
from kernelsteps.primitives.floats import VECTOR_BYTES
from kernelsteps.primitives.public import public_operator
from kernelsteps.runtime.arrays import Array, describe
from kernelsteps.runtime.call import Call, calling
from kernelsteps.runtime.dtypes import INT32
from kernelsteps.runtime.spec import KernelSpec, macro_options
from kernelsteps.runtime.structs import Struct
from kernelsteps.runtime.views import View

_STRIDED = Struct("Strided", {"data": "pointer", "batch_stride head_stride token_stride": "int64"})
_PROBLEM = Struct(
    "Problem",
    {"positions": "pointer", "position_stride batches heads length dim tables rows cols": "int64"},
)
FOR_X = KernelSpec(
    "common/kernels/rope_table_backward.cu",
    constants=("kHeads", "kPairs"),
    structs=(_STRIDED, _PROBLEM),
)
FOR_TABLES = KernelSpec("common/kernels/rope_angles_backward.cu", structs=FOR_X.structs)
_WARP_SIZE = 32


@dataclass(frozen=True)
class _Problem:
    """The host's side of rope_pairs.cuh."""

    x: View  # only the shapes and types of these two count
    table: View
    positions: View | None
    interleaved: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """Batches, heads, length and the size of a head."""
        return *(*self.x.shape[:-2], 1, 1)[:2], *self.x.shape[-2:]

    @property
    def turned(self) -> int:
        """How many pairs of a head are turned."""
        return min(self.table.shape[-1], self.x.shape[-1] // 2)

    @property
    def options(self) -> tuple[str, ...]:
        position = self.positions.dtype if self.positions else INT32
        types = macro_options(ELEMENT=self.x.dtype, TABLE=self.table.dtype, POSITION=position)
        by_element = self.table.shape[-1] == self.x.shape[-1]
        return types + macro_options(INTERLEAVED=self.interleaved, BY_ELEMENT=by_element)

    def packed(self) -> bytes:
        length, positions = self.shape[2], self.positions
        stride = length if positions and positions.size > length else 0
        tables = (1, *self.table.shape)[-3:]
        return _PROBLEM.pack(positions.pointer if positions else 0, stride, *self.shape, *tables)


def _problem(call: Call, x: Array, table: Array, positions: list[Array], style: str) -> _Problem:
    places = contiguous(call, call.view(positions[0])) if positions else None
    return _Problem(x.view, table.view, places, style == "interleaved")


def _strided(call: Call, array: Array, width: int) -> bytes:
    """The struct Strided, for the array or a copy that can be read in vectors of this width."""
    view = call.view(array).broadcast(array.view.shape)
    aligned = math.gcd(view.pointer // view.dtype.size, *view.strides[:-1]) % width == 0
    if not aligned or view.strides[-1] != 1:
        view = contiguous(call, view, VECTOR_BYTES)
    return _STRIDED.pack(view.pointer, *(*view.strides[:-2], 0, 0)[:2], view.strides[-2])


@public_operator(like("d_y"))
def rope_table_backward(d_y: Any, cos: Any, sin: Any, positions: Any = None, *, style: str) -> Any:
    """The gradient of x."""
    me = "rope_table_backward"
    gradient = describe(me, "the gradient", d_y)
    tables = [describe(me, "cos", cos), describe(me, "sin", sin)]
    given = [] if positions is None else [describe(me, "positions", positions)]
    with calling(me, [gradient, *tables, *given]) as call:
        d_x = call.new(gradient.view.shape, gradient.view.dtype)
        if d_x.view.size:
            problem = _problem(call, gradient, tables[0], given, style)
            batches, heads, length, dim = problem.shape
            # No vector may hold both elements that are turned and others.
            together = math.gcd(problem.turned, dim // 2) * (2 if problem.interleaved else 1)
            width = math.gcd(VECTOR_BYTES // problem.x.dtype.size, together)
            kernel = call.kernel(FOR_X, *problem.options, WIDTH=width)
            per_token = -(-heads // kernel["kHeads"]) * (dim // 2 // kernel["kPairs"])
            angles = [contiguous(call, call.view(table), VECTOR_BYTES) for table in tables]
            arguments = _strided(call, gradient, width), *angles, call.view(d_x), problem.packed()
            kernel.launch_over(batches * length * per_token, *arguments)
    return d_x.owner


@public_operator(like("cos", "cos"), results=2)
def rope_angles_backward(
    x: Any, d_y: Any, cos: Any, positions: Any = None, *, style: str
) -> tuple[Any, Any]:
    """The gradients of cos and sin. Of `cos`, only the shape and the type count."""
    me = "rope_angles_backward"
    arrays = [describe(me, "x", x), describe(me, "the gradient", d_y)]
    table = describe(me, "cos", cos)
    given = [] if positions is None else [describe(me, "positions", positions)]
    with calling(me, [*arrays, *given]) as call:
        d_cos, d_sin = (call.new(table.view.shape, table.view.dtype) for _ in range(2))
        results = call.view(d_cos), call.view(d_sin)
        if arrays[0].view.size:
            problem = _problem(call, arrays[0], table, given, style)
            warps = math.prod(table.view.shape[:-1]) * -(-problem.turned // _WARP_SIZE)
            arguments = *(_strided(call, one, 1) for one in arrays), *results, problem.packed()
            call.kernel(FOR_TABLES, *problem.options).launch_over(warps * _WARP_SIZE, *arguments)
        else:
            for result in results:
                clear(call, result)
    return d_cos.owner, d_sin.owner
