"""Move data between layouts and types on the device, with a kernel of our own."""

from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.spec import KernelSpec
from kernelsteps.runtime.structs import Struct
from kernelsteps.runtime.views import View, collapse, stacks

STRIDED_FIELDS = {"data": "pointer", "batch_stride row_stride col_stride rows cols": "int64"}
_STRIDED = Struct("Strided<Output>", STRIDED_FIELDS)
COPY = KernelSpec("common/kernels/copy_matrix.cu", per_block="kTile", structs=(_STRIDED,))


def strided(stack: View, struct: Struct = _STRIDED) -> bytes:
    """A stack of matrices, as a struct that has STRIDED_FIELDS."""
    return struct.pack(stack.pointer, *stack.strides, *stack.shape[1:])


def copy_matrices(call: Call, source: View, destination: View) -> None:
    """Copy matrices with the same batch axes. Sizes may differ: it pads with zeros, or crops."""
    if not destination.size:
        return
    kernel = call.kernel(COPY, ELEMENT=source.dtype, OUTPUT=destination.dtype)
    for pair in stacks(source, destination):
        batches, rows, cols = pair[1].shape
        kernel.launch(batches * kernel.blocks(rows) * kernel.blocks(cols), *map(strided, pair))


def copy(call: Call, source: View, destination: View) -> None:
    """Copy between views of one shape, of any number of axes."""
    pair = collapse(source, destination)
    copy_matrices(call, *(view.broadcast((1, 1, *view.shape)) for view in pair))


def contiguous(call: Call, view: View, alignment: int = 1) -> View:
    """Row-major, without gaps, and starting on a multiple of `alignment`: itself, or a copy."""
    if view.is_contiguous and view.pointer % alignment == 0:
        return view
    result = call.scratch(view.shape, view.dtype)
    copy(call, view, result)
    return result


def converted(call: Call, view: View, dtype: DType) -> View:
    """Contiguous and of this type: itself, or a copy."""
    if view.dtype == dtype:
        return contiguous(call, view)
    copy(call, view, result := call.scratch(view.shape, dtype))
    return result
