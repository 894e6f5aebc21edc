"""ks.int8_matmul."""

from typing import Any

from kernelsteps.ops.gemm import blocked, fakes
from kernelsteps.ops.gemm import request as gemm_request
from kernelsteps.ops.gemm.call import require_simulable
from kernelsteps.ops.gemm.request import GemmRequest
from kernelsteps.ops.linear.llm_int8 import require_summable
from kernelsteps.primitives.floats import as_float32, describe_scales, require_type
from kernelsteps.primitives.public import public_operator
from kernelsteps.runtime import backends, dtypes
from kernelsteps.runtime.arrays import Array, require_together
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.dtypes import INT8, INT32
from kernelsteps.runtime.spec import KernelSpec

SATURATE = KernelSpec("common/kernels/saturate.cu")
_NAME = "int8_matmul"


@public_operator(fakes.product)
def int8_matmul(
    A: Any,
    B: Any,
    row_scale: Any = None,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    dtype: object = None,
    kernel: str | None = None,
    stream: object = None,
    device_id: int | None = None,
) -> Any:
    """op(A) @ op(B) for int8 arrays, as int32, or with `dtype` as int8.

    Shapes and options are those of `gemm`, so leading axes are a batch. `row_scale` has a float for
    each of the M rows. Each exact sum is multiplied by it and rounded, halves to even. A result
    beyond its type's range becomes the nearest that it has.

    >>> import numpy as np, kernelsteps as ks
    >>> A, B = np.int8([[100, 100], [1, 2]]), np.int8([[3], [2]])
    >>> ks.int8_matmul(A, B).tolist()
    [[500], [7]]
    >>> ks.int8_matmul(A, B, np.float32([1, 0.5]), dtype="int8").tolist()
    [[127], [4]]
    """
    a, b = blocked.operand(_NAME, "A", A), blocked.operand(_NAME, "B", B)
    for one in (a, b):
        require_type(_NAME, one.array.name, one.dtype, [INT8])
    result_type = INT32 if dtype is None else dtypes.parse(_NAME, dtype)
    require_type(_NAME, "dtype", result_type, [INT32, INT8])
    request = GemmRequest(_NAME, 1, 0, trans_a, trans_b, kernel=kernel)
    checked = gemm_request.check(request, a, b, None, None)
    shape, k = checked.shape, a.shape[-2 if trans_a else -1]
    require_summable(_NAME, k)
    factors = describe_scales(_NAME, "row_scale", row_scale, (shape[-2], 1), "row of the result")
    read: list[Array] = [a.array, b.array, *filter(None, [factors])]
    require_together(_NAME, *read)
    if backends.backend() == "sim":
        require_simulable(_NAME, INT8, shape, k)

    with calling(_NAME, read, stream=stream, device_id=device_id) as call:
        result = call.new(shape, result_type)
        sums = call.view(result) if result_type == INT32 else call.scratch(shape, INT32)
        checked.run(call, sums)
        if result_type == INT8 or factors:
            scales = as_float32(call, call.view(factors)) if factors else None
            saturate, y = call.kernel(SATURATE, OUTPUT=result_type), call.view(result)
            saturate.launch_over(y.size, sums, scales, y, y.size, *y.shape[-2:])
    return result.owner
