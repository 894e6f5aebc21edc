"""bitsandbytes' blockwise formats: codes into a code book, and a scale for each block.

The storage is the codes, padded to a multiple of 32 values, and then the scales in float32. Nested
scales are the storage of the inner format, and then their offset in float32.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kernelsteps.primitives.copy import contiguous, copy
from kernelsteps.primitives.rung import Rung
from kernelsteps.quant import tiles
from kernelsteps.quant.code_books import BOOK_STRUCTS, DYNAMIC8, FP4, NF4, TREE_STRUCTS, CodeBook
from kernelsteps.quant.encoding import Encoding, Part, Shape, owned_part, part
from kernelsteps.quant.tiles import PACKED, PACKED_K, PACKED_ROWS
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import BoundKernel, Call, calling
from kernelsteps.runtime.cards import OLDEST_SM
from kernelsteps.runtime.dtypes import FLOAT32, UINT8, DType
from kernelsteps.runtime.spec import KernelSpec
from kernelsteps.runtime.structs import Struct
from kernelsteps.runtime.views import View

BOOKS = {"nf4": NF4, "fp4": FP4, "dynamic8": DYNAMIC8}
OWN_BOOKS = {"code4": "nf4", "code8": "dynamic8"}  # these are those, with a code book of one's own
BLOCK_SIZES = tuple(32 << doublings for doublings in range(8))

_EXTRAS = "step4_quant_w4a16/extras"
QUANTIZE = Rung(
    f"{_EXTRAS}/1_quantize_blockwise.cu",
    "a team of threads makes a block, and searches a code book",
    per_block="kChunk",
)
DEQUANTIZE = Rung(
    f"{_EXTRAS}/2_dequantize_blockwise.cu", "a code book in shared memory", per_block="kChunk"
)
REPACK = Rung(
    f"{_EXTRAS}/3_repack_codes.cu",
    "whole bytes move into the tensor cores' order",
    types={UINT8: OLDEST_SM},
    per_block="kTiles",
)
DEQUANTIZE_TILES = KernelSpec(
    "common/kernels/dequantize_code_tiles.cu",
    per_block="kTiles",
    structs=(BOOK_STRUCTS[4],),
    dependent=True,
)
ADD_UP = KernelSpec("common/kernels/add_up.cu")
_BLOCKS_AN_SM = 32  # beyond that, a block takes several chunks and copies its tree only once


@dataclass(frozen=True)
class Blockwise(Encoding):
    """The array is taken as one long row, so a block may span rows, and the last may be short."""

    name: str
    book: CodeBook
    block_size: int | None  # None for no scales
    inner: "Blockwise | None" = None  # of nested scales
    source: str = FLOAT32.name  # the type that was quantized, which bitsandbytes records
    _label: str = field(init=False, repr=False, compare=False)
    _key: str = field(init=False, repr=False, compare=False)
    tile = PACKED

    def __post_init__(self) -> None:
        own_book = None if self.book == BOOKS[self.name] else self.book.raw.hex()
        fields = self.name, own_book, self.block_size, self.inner and self.inner.key, self.source
        object.__setattr__(self, "_key", json.dumps(fields))  # now, for torch.compile to read
        object.__setattr__(self, "_label", f"code{self.book.bits}" if own_book else self.name)

    @property
    def key(self) -> str:
        """A JSON list."""
        return self._key

    @property
    def label(self) -> str:
        """With a code book of one's own, "code4" or "code8"."""
        return self._label

    @property
    def code(self) -> Any:
        return self.book.values

    @property
    def blocking(self) -> object:
        return self.block_size, self.inner

    def made_from(self, dtype: DType) -> "Blockwise":
        """bitsandbytes records the type."""
        return replace(self, source=dtype.name)

    @classmethod
    def from_key(cls, key: str) -> "Blockwise":
        name, own_book, block_size, inner, source = json.loads(key)
        book = CodeBook(bytes.fromhex(own_book)) if own_book else BOOKS[name]
        return cls(name, book, block_size, cls.from_key(inner) if inner else None, source)

    def blocks(self, count: int) -> int:
        """How many scales so many values have."""
        return -(-count // self.block_size) if self.block_size else 0

    def code_bytes(self, count: int) -> int:
        """With their padding: where the scales start."""
        return -(-count // 32) * 4 * self.book.bits

    def _scale_bytes(self, count: int) -> int:
        blocks = self.blocks(count)
        return self.inner.storage_shape("", (blocks,))[0] + 4 if self.inner else 4 * blocks

    def storage_shape(self, operator: str, shape: Shape) -> Shape:
        count = math.prod(shape)
        return (self.code_bytes(count) + self._scale_bytes(count),)

    def data_shape(self, shape: Shape) -> Shape:
        """Of the codes, as bitsandbytes has them."""
        return shape if self.book.bits == 8 else (-(-math.prod(shape) // 2), 1)

    def layout(self, shape: Shape) -> list[Part]:
        """The codes, and the scales if there are any. Nested ones end with their offset."""
        count, codes = math.prod(shape), super().layout(shape)
        start, blocks = self.code_bytes(count), self.blocks(count)
        if not self.inner:
            return [*codes, (start, blocks, FLOAT32)] if self.block_size else codes
        inner = ((start + first, n, dtype) for first, n, dtype in self.inner.layout((blocks,)))
        return [*codes, *inner, (start + self._scale_bytes(count) - 4, 1, FLOAT32)]

    def data(self, storage: Any, shape: Shape) -> Any:
        return owned_part(storage, 0, self.data_shape(shape), UINT8)

    def scales(self, storage: Any, shape: Shape) -> Any:
        """Nested ones are decoded."""
        count = math.prod(shape)
        if not self.inner:
            scales = owned_part(storage, self.code_bytes(count), (self.blocks(count),), FLOAT32)
            return scales if self.block_size else None
        with calling("scales", [array := describe("scales", "the weights", storage)]) as call:
            result = call.new((self.blocks(count),), FLOAT32)
            stored = contiguous(call, call.view(array), self.alignment)
            self._scales(call, stored, count, call.view(result))
        return result.owner

    def tail(self, stored: View, count: int) -> View:
        """What follows the codes, or the tiles."""
        size = self._scale_bytes(count)
        return part(stored, stored.size - size, (size,), UINT8)

    def _scales(
        self, call: Call, stored: View, count: int, into: View | None = None
    ) -> View | None:
        """On the device, in float32."""
        tail, shape = self.tail(stored, count), (self.blocks(count),)
        if not self.inner:
            return part(tail, 0, shape, FLOAT32) if self.block_size else None
        scales, (inner, offset) = into or call.scratch(shape, FLOAT32), split_nested(tail)
        self.inner.decode(call, inner, shape, scales, offset=offset)
        return scales

    def _kernel(self, call: Call, rung: Rung, element: DType, table: Struct) -> BoundKernel:
        bits, size = self.book.bits, self.block_size or BLOCK_SIZES[0]
        return call.kernel(rung, structs=(table,), ELEMENT=element, BITS=bits, BLOCK_SIZE=size)

    def encode(
        self,
        call: Call,
        values: View,
        stored: View,
        first_bad: View | None,
        offset: View | None = None,
    ) -> None:
        """`offset` is first taken from every value."""
        count = values.size
        kernel = self._kernel(call, QUANTIZE, values.dtype, TREE_STRUCTS[self.book.bits])
        if self.inner:
            scales: View | None = call.scratch((self.blocks(count),), FLOAT32)
        else:
            scales = self._scales(call, stored, count)
        grid = min(kernel.blocks(count), _BLOCKS_AN_SM * call.card.multiprocessors)
        aligned = contiguous(call, values, 16)
        kernel.launch(grid, aligned, offset, stored, scales, count, first_bad, self.book.tree)
        if self.inner and scales:
            inner, mean = split_nested(self.tail(stored, count))
            _mean(call, scales, mean)
            self.inner.encode(call, scales, inner, None, mean)

    def fault(self, block: int, shape: Shape) -> str:
        size = self.block_size or BLOCK_SIZES[0]
        place = ", ".join(map(str, np.unravel_index(block * size, shape))) or "()"
        return f"x has a NaN or an infinity among the {size} values from x[{place}] on"

    def decode(
        self,
        call: Call,
        stored: View,
        shape: Shape,
        values: View,
        first: int = 0,
        offset: View | None = None,
    ) -> None:
        """`offset` is added to every value."""
        kernel = self._kernel(call, DEQUANTIZE, values.dtype, BOOK_STRUCTS[self.book.bits])
        scales, start = self._scales(call, stored, math.prod(shape)), first * math.prod(shape[1:])
        arguments = stored, scales, offset, values, start, values.size, self.book.raw
        kernel.launch_over(values.size, *arguments)

    def refuses_tiles(self, shape: Shape) -> str | None:
        """A row of a tile has one scale, and the values are 16-bit floats."""
        if self.book.bits != 4:
            return super().refuses_tiles(shape)
        if (self.block_size or 0) < PACKED_K or shape[1] % PACKED_K:
            return f"{self.name} only if K and the block size are multiples of {PACKED_K}"
        return None if abs(self.book.values).max() == 1 else "a code whose largest magnitude is 1"

    def packed_shape(self, shape: Shape) -> Shape:
        """Tiles hold decoded scales, so nested ones are kept beside them, to be given back."""
        kept = self._scale_bytes(math.prod(shape)) if self.inner else 0
        return (math.prod(self.tile.shape(*shape)) + kept,)

    def _move(self, call: Call, plain: View, shape: Shape, packed: View, back: bool) -> None:
        count = math.prod(shape)
        if self.inner:
            ends = self.tail(plain, count), self.tail(packed, count)
            copy(call, *(ends[::-1] if back else ends))
        scales = None if back and self.inner else self._scales(call, plain, count)
        kernel = call.kernel(REPACK, BACK=back)
        sizes = *shape, self.block_size or 0
        tiles.repack(kernel, (plain, scales), self.tile.within(packed, shape), *sizes)

    def pack(self, call: Call, stored: View, shape: Shape, packed: View) -> None:
        self._move(call, stored, shape, packed, back=False)

    def unpack(self, call: Call, packed: View, shape: Shape, stored: View) -> None:
        self._move(call, stored, shape, packed, back=True)

    def decode_packed(self, call: Call, packed: View, shape: Shape) -> Callable[[View, int], None]:
        """Straight from the tiles, whose scales are decoded already."""

        def decode(values: View, first: int) -> None:
            kernel = call.kernel(DEQUANTIZE_TILES, OUTPUT=values.dtype)
            down, across, _ = self.tile.shape(*values.shape)
            own = self.tile.within(packed, shape).narrowed(0, first // PACKED_ROWS, down)
            kernel.launch(down * kernel.blocks(across), own, values, *values.shape, self.book.raw)

        return decode

    def decoder(self, element: DType) -> tuple[str, ...]:
        """The code book as a RegisterBook: see look_up.cuh."""
        pairs = self.book.values.astype(element.numpy).view(np.uint8).reshape(-1, 2)
        words = np.ascontiguousarray(pairs.T).view("<u4").ravel()
        book = ",".join(f"{word:#x}" for word in words)
        return (f"-DCODE_BOOK={book}",)

    def tile_decoder(self, element: DType) -> tuple[str, ...]:
        """The code book as a table in shared memory: see pair_table.cuh."""
        return *self.decoder(element), "-DWEIGHTS=TableWeights"


NESTED = Blockwise("dynamic8", DYNAMIC8, 256)


def split_nested(tail: View) -> tuple[View, View]:
    """Nested scales: their storage, and their offset."""
    return tail.narrowed(0, 0, tail.size - 4), part(tail, tail.size - 4, (1,), FLOAT32)


def _mean(call: Call, values: View, mean: View) -> None:
    kernel = call.kernel(ADD_UP)
    sums = call.scratch((min(kernel.blocks(values.size), 1024),), FLOAT32)
    kernel.launch(sums.size, values, sums, values.size, 1 / (values.size or 1))
    kernel.launch(1, sums, mean, sums.size, 1.0)
