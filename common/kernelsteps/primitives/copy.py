"""Move data between layouts and types on the device, with a kernel of our own."""

import struct

from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.views import View, collapse, stacks

FILE, NAME, CONSTANTS = "common/kernels/copy_matrix.cu", "copy_matrix", ("kTile", "kThreads")


def type_options(element: DType, output: DType) -> tuple[str, ...]:
    """The compiler options that set a kernel's Element and Output."""
    return f"-DELEMENT={element.c_name}", f"-DOUTPUT={output.c_name}"


def copy_matrices(call: Call, source: View, destination: View) -> None:
    """Copy matrices with the same batch axes. Sizes may differ: it pads with zeros, or crops."""
    if not destination.size:
        return
    kernel = call.kernel(FILE, NAME, type_options(source.dtype, destination.dtype), CONSTANTS)
    tile, threads = (kernel.constants[name] for name in CONSTANTS)
    for pair in stacks(source, destination):
        batches, rows, cols = pair[1].shape
        blocks = batches * -(-rows // tile) * -(-cols // tile)
        strided = [struct.pack("<Q5q", v.pointer, *v.strides, *v.shape[1:]) for v in pair]
        call.launch(kernel, (blocks,), (threads,), strided)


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
