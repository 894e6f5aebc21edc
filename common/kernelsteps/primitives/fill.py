"""Launch a kernel that has a thread for each element, and clear device memory with one."""

from collections.abc import Sequence

from kernelsteps.primitives.rung import Rung
from kernelsteps.runtime import dtypes
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.cards import OLDEST_SM
from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.views import View

ANY_TYPE = dict.fromkeys(dtypes.ALL, OLDEST_SM)
FILL = Rung("step1_fp32_gemm/1_fill.cu", "one thread per element", types=ANY_TYPE, block=("256",))


def launch_elementwise(call: Call, rung: Rung, output: View, values: Sequence[object]) -> None:
    kernel = call.kernel(rung, ELEMENT=output.dtype, OUTPUT=output.dtype)
    kernel.launch_over(output.size, *values, output.size)


def clear(call: Call, view: View) -> None:
    """Fill contiguous device memory with zeros."""
    launch_elementwise(call, FILL, view, (view, bytes(view.dtype.size)))


def zeros(call: Call, shape: Sequence[int], dtype: DType) -> View:
    clear(call, view := call.scratch(shape, dtype))
    return view
