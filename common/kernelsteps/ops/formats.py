"""The block formats, and the kernels that turn arrays into them and back."""

from dataclasses import dataclass

from kernelsteps.ops.copy import contiguous
from kernelsteps.ops.rung import Rung
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.cards import OLDEST_SM
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8
from kernelsteps.runtime.views import View

BLOCK_SIZE = 32
PACKED_ROWS, PACKED_K, PACKED_BYTES = 16, 64, 576  # a PackedTile: see packed.cuh
VALUE_TYPES = dict.fromkeys((FLOAT32, FLOAT16, BFLOAT16), OLDEST_SM)


@dataclass(frozen=True)
class Format:
    """One of the structs in blocks.cuh."""

    name: str
    block_bytes: int
    largest: str  # roughly, the largest value whose scale fits a float16
    alignment: int = 2

    @property
    def option(self) -> str:
        """The compiler option that sets a kernel's Block."""
        return f"-DBLOCK={self.name.upper()}"


Q4_0 = Format("q4_0", 18, "500,000")
Q8_1 = Format("q8_1", 36, "8 million", alignment=4)
FORMATS = {
    one.name: one
    for one in (Q4_0, Format("q4_1", 20, "65,500"), Format("q8_0", 34, "8 million"), Q8_1)
}

_STAGE = "step4_quant_w4a16"
QUANTIZE = Rung(file=f"{_STAGE}/1_quantize.cu", idea="a thread makes a block", types=VALUE_TYPES)
DEQUANTIZE = Rung(
    file=f"{_STAGE}/2_dequantize.cu", idea="a thread makes a vector", types=VALUE_TYPES
)
REPACK = Rung(
    file=f"{_STAGE}/5_repack.cu", idea="the tensor cores' order", types={UINT8: OLDEST_SM}
)
UNPACK_FILE = "common/kernels/unpack.cu"


def named(operator: str, name: object) -> Format:
    """The format with this name, in either case."""
    if isinstance(name, str) and name.lower() in FORMATS:
        return FORMATS[name.lower()]
    raise ValueError(f"{operator}: format is {name!r}, but must be one of {', '.join(FORMATS)}")


def quantize(
    call: Call,
    form: Format,
    values: View,
    data: View,
    first_bad: View | None = None,
    *,
    symmetric: bool = False,
    sum_of_codes: bool = False,
) -> None:
    """Fill `data` with the blocks of `values`."""
    rules = f"-DSYMMETRIC={int(symmetric)}", f"-DSUM_OF_CODES={int(sum_of_codes)}"
    options = f"-DELEMENT={values.dtype.c_name}", form.option, *rules
    kernel = call.kernel(QUANTIZE.file, QUANTIZE.name, options, ("kThreads",))
    count, threads = values.size // BLOCK_SIZE, kernel.constants["kThreads"]
    arguments = contiguous(call, values, 16), data, count, first_bad
    call.launch(kernel, (-(-count // threads),), (threads,), arguments)


def dequantize(call: Call, form: Format, data: View, values: View) -> None:
    """The reverse."""
    options = f"-DELEMENT={values.dtype.c_name}", form.option
    kernel = call.kernel(DEQUANTIZE.file, DEQUANTIZE.name, options, ("kThreads", "kBlocks"))
    count, (threads, blocks) = values.size // BLOCK_SIZE, kernel.constants.values()
    arguments = contiguous(call, data, form.alignment), values, count
    call.launch(kernel, (-(-count // blocks),), (threads,), arguments)


def packed_shape(n: int, k: int) -> tuple[int, int, int]:
    """Of the bytes of a repacked N x K matrix."""
    return -(-n // PACKED_ROWS), -(-k // PACKED_K), PACKED_BYTES


def repack(call: Call, data: View, tiles: View, n: int, k: int) -> None:
    """Fill `tiles` from Q4_0 blocks."""
    kernel = call.kernel(REPACK.file, REPACK.name, (), ("kThreads", "kTiles"))
    count, (threads, each) = tiles.size // PACKED_BYTES, kernel.constants.values()
    call.launch(kernel, (-(-count // each),), (threads,), (contiguous(call, data, 2), tiles, n, k))
    # A dependent launch reads tiles without waiting for the kernel before it. So let that be one
    # with no rows, which as an ordinary launch starts only once the tiles are visible.
    call.launch(kernel, (1,), (threads,), (None, None, 0, BLOCK_SIZE))


def unpack(call: Call, tiles: View, data: View, n: int, k: int) -> None:
    """The reverse."""
    kernel = call.kernel(UNPACK_FILE, "unpack", (), ("kThreads",))
    threads = kernel.constants["kThreads"]
    call.launch(kernel, (-(-(n * k // BLOCK_SIZE) // threads),), (threads,), (tiles, data, n, k))
