"""Add up the partial sums that a backward kernel has left, without atomics."""

from kernelsteps.primitives.copy import type_options
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.views import View

FILE, NAME = "common/kernels/sum_rows.cu", "sum_rows"
_TERMS = 32  # that one thread adds


def sum_rows(call: Call, parts: View, total: View) -> None:
    """Sum `parts`, of (batches, rows, cols), over its rows. Neither array has gaps."""
    batches, rows, cols = parts.shape
    fewer = -(-rows // _TERMS)
    sums = total if fewer == 1 else call.scratch((batches, fewer, cols), parts.dtype)
    kernel = call.kernel(FILE, NAME, type_options(parts.dtype, sums.dtype), ("kThreads",))
    threads = kernel.constants["kThreads"]
    arguments = parts, sums, batches, rows, cols, fewer
    call.launch(kernel, (-(-sums.size // threads),), (threads,), arguments)
    if fewer > 1:
        sum_rows(call, sums, total)
