"""ks.QuantizedTensor, ks.quantize and ks.dequantize."""

import math
import operator as operators
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelsteps.ops import formats
from kernelsteps.ops.copy import contiguous
from kernelsteps.ops.first_bad import FirstBad
from kernelsteps.ops.formats import BLOCK_SIZE, Q4_0, Q8_1, VALUE_TYPES, Format
from kernelsteps.ops.product import MAX_EXTENT
from kernelsteps.ops.tracing import traceable
from kernelsteps.runtime import dtypes
from kernelsteps.runtime.arrays import Array, describe
from kernelsteps.runtime.call import Call, calling
from kernelsteps.runtime.dtypes import FLOAT32, UINT8
from kernelsteps.runtime.views import View

RULES = ("ggml", "symmetric")
BLOCK_SUMS = ("original", "quantized")


def _data_shape(operator: str, form: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not shape or shape[-1] % BLOCK_SIZE:
        raise ValueError(
            f"{operator}: the shape is {shape}, but {form.name} needs a last axis that is a "
            f"multiple of {BLOCK_SIZE}: pad it with zeros"
        )
    return (*shape[:-1], shape[-1] // BLOCK_SIZE * form.block_bytes)


class QuantizedTensor:
    """An array in a block format. `quantize` makes one, and so does `from_bytes`."""

    def __init__(self, storage: Any, form: Format, shape: tuple[int, ...], packed: bool) -> None:
        self._storage, self._form, self._shape, self._packed = storage, form, shape, packed

    @classmethod
    def from_bytes(cls, data: Any, format: str, shape: Sequence[int]) -> "QuantizedTensor":
        """Take blocks as ggml stores them: bytes, or an array of uint8, which is not copied.

        `shape` is that of the values, in NumPy's order.

        >>> import kernelsteps as ks
        >>> block = bytes.fromhex("003c" + "9a" * 16)  # d = 1, and the codes 10 and 9
        >>> ks.dequantize(ks.QuantizedTensor.from_bytes(block, "q4_0", (32,)))[[0, 16]].tolist()
        [2.0, 1.0]
        """
        form = formats.named("from_bytes", format)
        try:
            sizes = tuple(map(operators.index, shape))
        except TypeError:
            raise TypeError(
                f"from_bytes: shape is {shape!r}, but must be a tuple of integers"
            ) from None
        if min(sizes, default=0) < 0:
            raise ValueError(f"from_bytes: shape is {sizes}, but no size may be negative")
        needed = _data_shape("from_bytes", form, sizes)
        if isinstance(data, bytes | bytearray | memoryview):
            data = np.frombuffer(data if isinstance(data, bytes) else bytes(data), np.uint8)
        view = describe("from_bytes", "data", data).view
        if view.dtype != UINT8:
            raise TypeError(f"from_bytes: data is {view.dtype}, but must be uint8: view it as that")
        if view.size != math.prod(needed):
            raise ValueError(
                f"from_bytes: data has {view.size} bytes, but {sizes} in {form.name} takes "
                f"{math.prod(needed)}, at {form.block_bytes} for each {BLOCK_SIZE} values"
            )
        if len(view.shape) == len(needed) and view.shape != needed:
            raise ValueError(
                f"from_bytes: data is {view.shape}, but {sizes} in {form.name} is {needed}. A GGUF "
                "file lists a tensor's sizes in reverse: if these are from one, turn them round"
            )
        return cls(data.reshape(needed), form, sizes, packed=False)

    @property
    def format(self) -> str:
        """Such as "q4_0"."""
        return self._form.name

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        return self._shape

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return math.prod(self._storage.shape)

    @property
    def data(self) -> Any:
        """The blocks as ggml stores them, in uint8. A prepared tensor has to rebuild them."""
        if not self._packed:
            return self._storage
        with calling("data", [stored := self._array("data")]) as call:
            result = call.new(_data_shape("data", self._form, self._shape), UINT8)
            formats.unpack(call, call.view(stored), call.view(result), *self._shape)
        return result.owner

    @traceable
    def prepare(self, *, stream: object = None) -> "QuantizedTensor":
        """The same matrix, repacked for `linear`'s fastest rungs. Only Q4_0 is changed."""
        require_matrix("prepare", self._shape)
        if self._packed or self._form is not Q4_0:
            return QuantizedTensor(self._storage, self._form, self._shape, self._packed)
        with calling("prepare", [stored := self._array("prepare")], stream=stream) as call:
            result = call.new(formats.packed_shape(*self._shape), UINT8)
            formats.repack(call, call.view(stored), call.view(result), *self._shape)
        return QuantizedTensor(result.owner, self._form, self._shape, packed=True)

    def _array(self, operator: str, name: str = "the weights") -> Array:
        return describe(operator, name, self._storage)

    def _blocks(self, call: Call, stored: Array) -> View:
        """Where kernels find it as ggml's blocks."""
        if not self._packed:
            return contiguous(call, call.view(stored), self._form.alignment)
        data = call.scratch(_data_shape("", self._form, self._shape), UINT8)
        formats.unpack(call, call.view(stored), data, *self._shape)
        return data

    def _tiles(self, call: Call, stored: Array) -> View:
        """And as repacked tiles."""
        if self._packed:
            return call.view(stored)
        tiles = call.scratch(formats.packed_shape(*self._shape), UINT8, "the weights' tiles")
        formats.repack(call, call.view(stored), tiles, *self._shape)
        return tiles

    def __copy__(self) -> "QuantizedTensor":
        return QuantizedTensor(self._storage, self._form, self._shape, self._packed)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds ggml's bytes, which will outlive our repacked layout."""
        return _restore, (self.data, self.format, self._shape, self._packed)

    def __repr__(self) -> str:
        state = ", prepared" if self._packed else ""
        return f"<QuantizedTensor: {self._shape} in {self.format}, {self.nbytes:,} bytes{state}>"


def _restore(data: Any, format: str, shape: tuple[int, ...], prepared: bool) -> QuantizedTensor:
    """Pickles name this function, so it keeps its place and its arguments."""
    tensor = QuantizedTensor.from_bytes(data, format, shape)
    return tensor.prepare() if prepared else tensor


def require_matrix(operator: str, shape: tuple[int, ...]) -> None:
    """Weights are N x K, and kernels count both in int."""
    if len(shape) != 2 or max(shape) > MAX_EXTENT:
        raise ValueError(
            f"{operator}: the weights are {shape}, but must be a matrix, (N, K), with at most "
            f"{MAX_EXTENT} rows or columns"
        )


@traceable
def quantize(
    x: Any,
    format: str,
    *,
    block_size: int | None = None,
    rule: str = "ggml",
    block_sum: str = "original",
    check: bool = True,
    stream: object = None,
) -> QuantizedTensor:
    """Cut the last axis of `x` into blocks of 32, stored as "q4_0", "q4_1", "q8_0" or "q8_1".

    `x` is float32, float16 or bfloat16. The bytes are those that ggml's quantizer gives. For Q4_0,
    `rule="symmetric"` takes d = max|x| / 7 and q = round(x / d) + 8 instead.

    Q8_1 is for activations, and keeps the sum s of each block: that of the original values, as
    llama.cpp's CUDA code does, or with `block_sum="quantized"` that of the quantized ones, as its
    CPU code does. A sum beyond float16 is stored as infinite, and `linear` then works it out anew.

    A NaN, an infinity or a value whose scale overflows float16 raises ValueError. That check waits
    for the GPU. With `check=False`, and while a graph is captured, it is left out, and all of such
    a block dequantizes to NaNs or infinities.

    >>> import numpy as np, kernelsteps as ks
    >>> ks.quantize(np.arange(-16, 16, dtype=np.float32), "q4_0").data.tobytes().hex()
    '0040809191a2a2b3b3c4c4d5d5e6e6f7f7f8'
    """
    form, array = formats.named("quantize", format), describe("quantize", "x", x)
    shape, dtype = array.view.shape, array.view.dtype
    if dtype not in VALUE_TYPES:
        raise TypeError(f"quantize: x is {dtype}, but must be {dtypes.listed(list(VALUE_TYPES))}")
    if block_size not in (None, BLOCK_SIZE):
        raise ValueError(
            f"quantize: block_size is {block_size!r}, but {form.name}'s is {BLOCK_SIZE}"
        )
    if rule not in (allowed := RULES if form is Q4_0 else RULES[:1]):
        raise ValueError(f"quantize: rule is {rule!r}, but {form.name} has {' and '.join(allowed)}")
    if block_sum not in (BLOCK_SUMS if form is Q8_1 else BLOCK_SUMS[:1]):
        cure = f"must be {' or '.join(BLOCK_SUMS)}" if form is Q8_1 else f"{form.name} has no sums"
        raise ValueError(f"quantize: block_sum is {block_sum!r}, but {cure}")
    data_shape = _data_shape("quantize", form, shape)

    with calling("quantize", [array], stream=stream) as call:
        result, first_bad = call.new(data_shape, UINT8), FirstBad(call, check)
        rules = {"symmetric": rule == "symmetric", "sum_of_codes": block_sum == "quantized"}
        formats.quantize(call, form, call.view(array), call.view(result), first_bad.view, **rules)
        block = first_bad.index()
    if block is not None:
        *row, k = map(int, np.unravel_index(block * BLOCK_SIZE, shape))
        place = ", ".join([*map(str, row), f"{k}:{k + BLOCK_SIZE}"])
        raise ValueError(
            f"quantize: x[{place}] has a NaN, an infinity or a value that is too large for "
            f"{form.name}'s float16 scale, which ends near {form.largest}"
        )
    return QuantizedTensor(result.owner, form, shape, packed=False)


@traceable
def dequantize(q: QuantizedTensor, dtype: object = None, *, stream: object = None) -> Any:
    """The values that `q` stands for, as float32 unless told, in an array of its own kind.

    >>> import numpy as np, kernelsteps as ks
    >>> ks.dequantize(ks.quantize(np.arange(-16, 16, dtype=np.float32), "q4_0"))[:4].tolist()
    [-16.0, -14.0, -14.0, -12.0]
    """
    if not isinstance(q, QuantizedTensor):
        raise TypeError(
            f"dequantize: q is of type {type(q).__name__}, but must be a QuantizedTensor: see "
            "QuantizedTensor.from_bytes"
        )
    result_type = FLOAT32 if dtype is None else dtypes.parse("dequantize", dtype)
    if result_type not in VALUE_TYPES:
        possible = dtypes.listed(list(VALUE_TYPES))
        raise TypeError(f"dequantize: dtype is {result_type}, but must be {possible}")
    with calling("dequantize", [stored := q._array("dequantize")], stream=stream) as call:
        result = call.new(q.shape, result_type)
        formats.dequantize(call, q._form, q._blocks(call, stored), call.view(result))
    return result.owner
