"""The tiles of packed.cuh, in which the fast rungs read 4-bit weights."""

from kernelsteps.quant.encoding import Shape, part
from kernelsteps.runtime.call import BoundKernel
from kernelsteps.runtime.dtypes import UINT8
from kernelsteps.runtime.views import View

PACKED_ROWS, PACKED_K, PACKED_BYTES = 16, 64, 576  # a PackedTile


def packed_shape(n: int, k: int) -> tuple[int, int, int]:
    """Of the bytes of a repacked N x K matrix."""
    return -(-n // PACKED_ROWS), -(-k // PACKED_K), PACKED_BYTES


def tiles_in(packed: View, shape: Shape) -> View:
    """The tiles with which a repacked matrix's storage starts."""
    return part(packed, 0, packed_shape(*shape), UINT8)


def repack(kernel: BoundKernel, plain: tuple[object, ...], tiles: View, *sizes: int) -> None:
    """Launch a kernel that gives each tile a warp. `sizes` start with N and K."""
    kernel.launch_over(tiles.size // PACKED_BYTES, *plain, tiles, *sizes)
    # A dependent launch reads tiles without waiting for the kernel before it. So let that be one
    # with no rows, which as an ordinary launch starts only once the tiles are visible.
    kernel.launch(1, *plain, tiles, 0, PACKED_K, *sizes[2:])
