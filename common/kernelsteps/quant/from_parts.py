"""Make a quantized tensor's storage from bytes and scales that come from elsewhere."""

import math
import operator as operators
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelsteps.primitives.copy import contiguous, copy_matrices
from kernelsteps.primitives.floats import require_type
from kernelsteps.primitives.scalars import is_whole
from kernelsteps.quant import encodings
from kernelsteps.quant.blockwise import Blockwise
from kernelsteps.quant.encoding import Encoding, Shape, part
from kernelsteps.quant.ggml import Format
from kernelsteps.quant.row_int8 import ROW_INT8
from kernelsteps.runtime.arrays import Array, describe, require_together
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.dtypes import UINT8

Stored = tuple[Any, Encoding, Shape]  # a storage, its format, and the shape of the values
_NAME = "from_bytes"


def checked(
    data: Any,
    format: str,
    shape: Sequence[int],
    scales: Any,
    block_size: int | None,
    code: Any,
    scaled: bool,
) -> Stored:
    """For the arguments of `QuantizedTensor.from_bytes`."""
    sizes = checked_shape(_NAME, "shape", shape)
    is_row = is_whole(block_size) and sizes[-1:] == (block_size,)
    if is_row and str(format).lower() == ROW_INT8.name:
        block_size = None  # an int8 tensor gives the length of its rows as its block size
    form = encodings.chosen(_NAME, format, block_size, code=code, scaled=scaled)
    if isinstance(data, bytes | bytearray | memoryview):
        element = form.code_type.numpy
        data = np.frombuffer(data if isinstance(data, bytes) else bytes(data), element)
    if isinstance(form, Format):
        if scales is not None:
            raise ValueError(f"{_NAME}: {form.name}'s blocks hold their scales: leave scales out")
        return _ggml_blocks(data, form, sizes), form, sizes
    if scales is None and scaled:
        other = ", or scaled=False if it has none" if isinstance(form, Blockwise) else ""
        raise ValueError(
            f"{_NAME}: {form.name} keeps its scales apart from its codes: pass scales{other}"
        )
    if scales is not None and not scaled:
        raise ValueError(f"{_NAME}: scaled is False, so leave scales out")
    named = [("data", data), ("scales", scales)] if scaled else [("data", data)]
    return joined(_NAME, form, sizes, named), form, sizes


def checked_shape(operator: str, name: str, shape: Any) -> Shape:
    try:
        sizes = tuple(map(operators.index, shape))
    except TypeError:
        raise TypeError(
            f"{operator}: {name} is {shape!r}, but must be a tuple of integers"
        ) from None
    if min(sizes, default=0) < 0:
        raise ValueError(f"{operator}: {name} is {sizes}, but no size may be negative")
    return sizes


def _ggml_blocks(data: Any, form: Format, sizes: Shape) -> Any:
    needed = form.storage_shape(_NAME, sizes)
    view = describe("from_bytes", "data", data).view
    if view.dtype != UINT8:
        raise TypeError(f"from_bytes: data is {view.dtype}, but must be uint8: view it as that")
    if view.size != math.prod(needed):
        raise ValueError(
            f"from_bytes: data has {view.size} bytes, but {sizes} in {form.name} takes "
            f"{math.prod(needed)}, at {form.block_bytes} for each {form.block_size} values"
        )
    if len(view.shape) == len(needed) and view.shape != needed:
        raise ValueError(
            f"from_bytes: data is {view.shape}, but {sizes} in {form.name} is {needed}. A GGUF "
            "file lists a tensor's sizes in reverse: if these are from one, turn them round"
        )
    return data.reshape(needed)


def joined(operator: str, form: Encoding, shape: Shape, named: list[tuple[str, Any]]) -> Any:
    """One new storage from its parts, each with its name: the codes, and what the scales need."""
    arrays: list[Array] = [describe(operator, *one) for one in named]
    require_together(operator, *arrays)
    (size,), layout = form.storage_shape(operator, shape), form.layout(shape)
    for array, (_, count, dtype) in zip(arrays, layout, strict=True):
        require_type(operator, array.name, array.view.dtype, [dtype])
        if array.view.size != count:
            raise ValueError(
                f"{operator}: {array.name} has {array.view.size} elements, but {shape} in "
                f"{form.name}, in blocks of {form.values_in_block(shape)}, takes {count}"
            )
    # The right number of codes in another shape has most likely been transposed.
    given, usual = arrays[0].view.shape, form.data_shape(shape)
    in_rows = (*shape[:-1], shape[-1] // 2) if shape else ()
    if sum(extent > 1 for extent in given) > 1 and given not in (usual, in_rows):
        raise ValueError(
            f"{operator}: {arrays[0].name} is {given}, but {shape} in {form.name} is {usual}"
        )
    with calling(operator, arrays) as call:
        result, ends = call.new((size,), UINT8), [*(start for start, *_ in layout[1:]), size]
        for array, (start, count, dtype), end in zip(arrays, layout, ends, strict=True):
            source = part(contiguous(call, call.view(array)), 0, (1, count), dtype)
            room = part(call.view(result), start, (1, (end - start) // dtype.size), dtype)
            copy_matrices(call, source, room)  # which fills the padding with zeros
    return result.owner
