"""Add up the partial sums that a backward kernel has left, without atomics."""

from kernelsteps.runtime.call import Call
from kernelsteps.runtime.spec import KernelSpec
from kernelsteps.runtime.views import View

SUM_ROWS = KernelSpec("common/kernels/sum_rows.cu")
_TERMS = 32  # that one thread adds


def sum_rows(call: Call, parts: View, total: View) -> None:
    """Sum `parts`, of (batches, rows, cols), over its rows. Neither array has gaps."""
    batches, rows, cols = parts.shape
    fewer = -(-rows // _TERMS)
    sums = total if fewer == 1 else call.scratch((batches, fewer, cols), parts.dtype)
    kernel = call.kernel(SUM_ROWS, ELEMENT=parts.dtype, OUTPUT=sums.dtype)
    kernel.launch_over(sums.size, parts, sums, batches, rows, cols, fewer)
    if fewer > 1:
        sum_rows(call, sums, total)
