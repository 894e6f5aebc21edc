"""What every quantized format provides, whichever family it is of."""

import abc
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from kernelsteps.quant.tiles import NO_TILE, Tile
from kernelsteps.runtime.arrays import kind_of
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import UINT8, DType
from kernelsteps.runtime.views import View

Shape = tuple[int, ...]
Part = tuple[int, int, DType]  # of a storage: its first byte, its elements and their type


class Encoding(abc.ABC):
    """A format with its options. All of a tensor lies in one array of bytes, its storage.

    `shape` is always that of the values. `stored` is the storage on the device, without gaps and
    starting on a multiple of `alignment`.
    """

    name: str
    block_size: int | None  # None if there are no scales, or if a whole row shares one
    alignment: int = 16
    writable: bool = True  # whether `quantize` can make it
    tile: Tile = NO_TILE
    code_type: ClassVar[DType] = UINT8  # of `data`

    @property
    def key(self) -> str:
        """Text from which `encodings.from_key` makes it again."""
        return self.name

    @property
    def label(self) -> str:
        """The name that users see."""
        return self.name

    @property
    def row_multiple(self) -> int:
        """What the length of the last axis must be a multiple of."""
        return 1

    @property
    def code(self) -> Any:
        """The values of its code book, if it has one."""
        return None

    @property
    def blocking(self) -> object:
        """Of two formats with one name, the storage is laid out alike if this is equal."""
        return None

    def made_from(self, dtype: DType) -> "Encoding":
        """The format of what `quantize` makes from this type, which some formats record."""
        return self

    @abc.abstractmethod
    def storage_shape(self, operator: str, shape: Shape) -> Shape:
        """Raises ValueError if the format cannot hold such an array."""

    def values_in_block(self, shape: Shape) -> int | None:
        """How many share a scale. The last block may have fewer."""
        return self.block_size

    @abc.abstractmethod
    def encode(self, call: Call, values: View, stored: View, first_bad: View | None) -> None:
        """Fill `stored`, and lower `first_bad` to the first block that cannot be held."""

    @abc.abstractmethod
    def fault(self, block: int, shape: Shape) -> str:
        """Where such a block lies in x, and what is wrong with it."""

    @abc.abstractmethod
    def decode(self, call: Call, stored: View, shape: Shape, values: View, first: int = 0) -> None:
        """Fill `values` with a matrix's rows from `first` on, a multiple of 32, or with all."""

    def data_shape(self, shape: Shape) -> Shape:
        return self.storage_shape("data", shape)

    def layout(self, shape: Shape) -> list[Part]:
        """The parts of the storage: `data`, and then whatever the scales need."""
        return [(0, math.prod(self.data_shape(shape)), self.code_type)]

    def data(self, storage: Any, shape: Shape) -> Any:
        """The part of the storage that `QuantizedTensor.data` gives."""
        return storage

    def scales(self, storage: Any, shape: Shape) -> Any:
        """In float32, if the format keeps them apart from the codes."""
        return None

    def refuses_plain_rungs(self) -> str | None:
        """What the W4A16 rungs that read the storage in place need, if this format lacks it."""
        return f"ggml's formats, not {self.name}"

    # A matrix in some formats can be repacked into tiles.

    def refuses_tiles(self, shape: Shape) -> str | None:
        """What tiles need that this matrix lacks, if anything."""
        return f"ggml's formats for weights, nf4 or fp4, not {self.name}"

    def packed_shape(self, shape: Shape) -> Shape:
        """Of the storage once it is repacked. It starts with the tiles."""
        raise NotImplementedError

    def pack(self, call: Call, stored: View, shape: Shape, packed: View) -> None:
        """Fill `packed` from the plain storage."""
        raise NotImplementedError

    def unpack(self, call: Call, packed: View, shape: Shape, stored: View) -> None:
        """Fill the plain storage from `packed`."""
        raise NotImplementedError

    def decode_packed(self, call: Call, packed: View, shape: Shape) -> Callable[[View, int], None]:
        """A function that does what `decode` does with `values` and `first`, from `packed`."""
        raise NotImplementedError

    def decoder(self, element: DType) -> tuple[str, ...]:
        """The compiler options with which a W4A16 rung reads it."""
        raise NotImplementedError

    def tile_decoder(self, element: DType) -> tuple[str, ...]:
        """The same for the kernels beside the ladder, which know every struct that reads a tile."""
        return (f"-DWEIGHTS={self.tile.decoder}",)


def part(stored: View, start: int, shape: Sequence[int], dtype: DType) -> View:
    """The array that begins so many bytes into a storage on the device."""
    return View.contiguous(stored.pointer + start, shape, dtype)


def owned_part(storage: Any, start: int, shape: Sequence[int], dtype: DType) -> Any:
    """The same of the caller's array, which has one axis. It shares that array's memory."""
    is_torch = kind_of(storage) == "torch"
    element = getattr(sys.modules["torch"], dtype.library_name) if is_torch else dtype.numpy
    return storage[start : start + math.prod(shape) * dtype.size].view(element).reshape(shape)
