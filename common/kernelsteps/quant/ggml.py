"""ggml's block formats, and the kernels that turn arrays into them and back."""

from dataclasses import dataclass

import numpy as np

from kernelsteps.primitives.copy import contiguous
from kernelsteps.primitives.floats import FLOAT_TYPES
from kernelsteps.primitives.rung import Rung
from kernelsteps.quant import tiles
from kernelsteps.quant.encoding import Encoding, Shape
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.cards import OLDEST_SM
from kernelsteps.runtime.dtypes import UINT8, DType
from kernelsteps.runtime.views import View

BLOCK_SIZE = 32

_STAGE = "step4_quant_w4a16"
QUANTIZE = Rung(file=f"{_STAGE}/1_quantize.cu", idea="a thread makes a block", types=FLOAT_TYPES)
DEQUANTIZE = Rung(
    file=f"{_STAGE}/2_dequantize.cu", idea="a thread makes a vector", types=FLOAT_TYPES
)
REPACK = Rung(
    file=f"{_STAGE}/5_repack.cu", idea="the tensor cores' order", types={UINT8: OLDEST_SM}
)
UNPACK_FILE = "common/kernels/unpack.cu"


@dataclass(frozen=True)
class Format(Encoding):
    """One of the structs in blocks.cuh. The storage is ggml's bytes."""

    name: str
    block_bytes: int
    largest: str  # roughly, the largest value whose scale fits a float16
    alignment: int = 2

    @property
    def option(self) -> str:
        """The compiler option that sets a kernel's Block."""
        return f"-DBLOCK={self.name.upper()}"

    def storage_shape(self, operator: str, shape: Shape) -> Shape:
        """A row of bytes for each row of values."""
        if not shape or shape[-1] % BLOCK_SIZE:
            raise ValueError(
                f"{operator}: the shape is {shape}, but {self.name} needs a last axis that is a "
                f"multiple of {BLOCK_SIZE}: pad it with zeros"
            )
        return (*shape[:-1], shape[-1] // BLOCK_SIZE * self.block_bytes)

    def values_in_block(self, shape: Shape) -> int:
        """Always 32."""
        return BLOCK_SIZE

    def encode(
        self,
        call: Call,
        values: View,
        stored: View,
        first_bad: View | None,
        symmetric: bool = False,
        sum_of_codes: bool = False,
    ) -> None:
        """By ggml's rules, unless told."""
        rules = f"-DSYMMETRIC={int(symmetric)}", f"-DSUM_OF_CODES={int(sum_of_codes)}"
        options = f"-DELEMENT={values.dtype.c_name}", self.option, *rules
        kernel = call.kernel(QUANTIZE.file, QUANTIZE.name, options, ("kThreads",))
        count, threads = values.size // BLOCK_SIZE, kernel.constants["kThreads"]
        arguments = contiguous(call, values, 16), stored, count, first_bad
        call.launch(kernel, (-(-count // threads),), (threads,), arguments)

    def fault(self, block: int, shape: Shape) -> str:
        """By the block's slice."""
        *row, k = map(int, np.unravel_index(block * BLOCK_SIZE, shape))
        place = ", ".join([*map(str, row), f"{k}:{k + BLOCK_SIZE}"])
        return (
            f"x[{place}] has a NaN, an infinity or a value that is too large for {self.name}'s "
            f"float16 scale, which ends near {self.largest}"
        )

    def decode(self, call: Call, stored: View, shape: Shape, values: View, first: int = 0) -> None:
        """Fill `values`."""
        options = f"-DELEMENT={values.dtype.c_name}", self.option
        kernel = call.kernel(DEQUANTIZE.file, DEQUANTIZE.name, options, ("kThreads", "kBlocks"))
        count, (threads, blocks) = values.size // BLOCK_SIZE, kernel.constants.values()
        arguments = stored.narrowed(0, first, shape[0]), values, count
        call.launch(kernel, (-(-count // blocks),), (threads,), arguments)

    def refuses_tiles(self, shape: Shape) -> str | None:
        """Only Q4_0 is repacked."""
        return None if self == Q4_0 else super().refuses_tiles(shape)

    def packed_shape(self, shape: Shape) -> Shape:
        """Just the tiles."""
        return tiles.packed_shape(*shape)

    def pack(self, call: Call, stored: View, shape: Shape, packed: View) -> None:
        """Fill `packed`."""
        kernel = call.kernel(REPACK.file, REPACK.name, (), ("kThreads", "kTiles"))
        tiles.repack(call, kernel, (stored,), packed, *shape)

    def unpack(self, call: Call, packed: View, shape: Shape, stored: View) -> None:
        """The reverse."""
        kernel = call.kernel(UNPACK_FILE, "unpack", (), ("kThreads",))
        threads, (n, k) = kernel.constants["kThreads"], shape
        grid = -(-(n * k // BLOCK_SIZE) // threads)
        call.launch(kernel, (grid,), (threads,), (packed, stored, n, k))

    def decoder(self, element: DType) -> str:
        """The same for every type."""
        return self.option


Q4_0 = Format("q4_0", 18, "500,000")
Q8_1 = Format("q8_1", 36, "8 million", alignment=4)
FORMATS = {
    one.name: one
    for one in (Q4_0, Format("q4_1", 20, "65,500"), Format("q8_0", 34, "8 million"), Q8_1)
}
