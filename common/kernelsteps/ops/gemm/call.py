"""The way of every GEMM function from its arguments to its result."""

import math
from typing import Any

from kernelsteps.ops.gemm import blocked
from kernelsteps.ops.gemm import request as gemm_request
from kernelsteps.ops.gemm.request import GemmRequest
from kernelsteps.runtime import backends, simulator
from kernelsteps.runtime.arrays import Array, describe, require_output, require_together
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, FP8, INT8, DType


def compute(
    request: GemmRequest,
    inputs: tuple[Any, ...],
    C: Any,
    stream: object,
    workspace: Array | None = None,
) -> Any:
    """`inputs` are A, B and perhaps a bias."""
    operator, names = request.operator, request.names
    a, b = (blocked.operand(operator, names[i], inputs[i]) for i in range(2))
    bias = [describe(operator, "bias", value) for value in inputs[2:]]
    c = None if C is None else blocked.operand(operator, names[2], C)
    read, written = [a.array, b.array, *bias], [c.array] if c else []
    require_together(operator, *read, *written)
    checked = gemm_request.check(request, a, b, c, bias[0] if bias else None)
    shape = checked.shape
    if c:
        require_output(operator, c.array, *read)
    if workspace:
        require_output(operator, workspace, *read, *written)
    if checked.alpha != 0 and backends.backend() == "sim":
        require_simulable(operator, a.dtype, shape, a.shape[-2 if request.trans_a else -1])

    with calling(operator, read + written, written, stream, device_id=request.device_id) as call:
        if workspace:
            call.lend(workspace)
        result = c or blocked.new_result(call, shape, checked.result_type, checked.layouts[2])
        checked.run_into(call, result)
    return result.value if C is None else C


def require_simulable(operator: str, element: DType, shape: tuple[int, ...], k: int) -> None:
    """Refuse, before anything is copied, a product that no computer would simulate in time."""
    on_tensor_cores = element in (FLOAT16, BFLOAT16, INT8, *FP8)
    per_second = 1e10 if on_tensor_cores else 5e8  # multiply-adds, a few times what one does
    settings, seconds = backends.settings(), math.prod(shape) * k / per_second
    if seconds > settings.max_seconds and not settings.dry_run:
        what = f"{operator}: a {element} result of {shape} with K = {k}"
        raise simulator.too_slow(what, seconds, settings, "sizes of 512 or less")
