"""The host's side of stream_k.cuh: how workers share the last tiles, and room for them to meet."""

from typing import NamedTuple

from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import FLOAT32, INT32
from kernelsteps.runtime.spec import KernelSpec
from kernelsteps.runtime.structs import Struct

STREAM_K = Struct(
    "StreamK", {"steps whole_tiles shared_tiles sharers": "int32", "partials ready": "pointer"}
)
LEAST_SHARE = 6  # steps. With fewer, handing the accumulators over costs more than it saves
MOST_STEPS = 1 << 17  # of a tile that is shared. Boundaries are worked out in 32 bits
_CLEAR_FLAGS = KernelSpec("common/kernels/clear_flags.cu", dependent=True)


class Sharing(NamedTuple):
    """The counts in the struct StreamK, and how many workers there are in all."""

    steps: int
    whole_tiles: int
    shared_tiles: int
    sharers: int
    workers: int


def argument(call: Call, sharing: Sharing, rows: int, cols: int) -> bytes:
    """A StreamK, for workers with rows x cols accumulators. Its flags are cleared on the stream."""
    partials = ready = 0
    if sharing.shared_tiles:
        partials = call.scratch((sharing.sharers, rows, cols), FLOAT32, "the partial sums").pointer
        flags = call.scratch((sharing.sharers, rows // 16), INT32, "the partial sums")
        call.kernel(_CLEAR_FLAGS).launch_over(flags.size, flags, flags.size)
        ready = flags.pointer
    return STREAM_K.pack(*sharing[:4], partials, ready)
