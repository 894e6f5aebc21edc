"""SiLU and GELU."""

from dataclasses import replace
from typing import Any

from kernelsteps.primitives.copy import contiguous
from kernelsteps.primitives.fakes import like
from kernelsteps.primitives.floats import VECTOR_BYTES, describe_floats
from kernelsteps.primitives.public import public_operator
from kernelsteps.primitives.rung import Rung
from kernelsteps.runtime.call import calling

_EXTRAS = "step1_fp32_gemm/extras"
SILU = Rung(f"{_EXTRAS}/1_silu.cu", "16 bytes to a load", per_block="kThreads * kWidth")
GELU = replace(SILU, file=f"{_EXTRAS}/2_gelu.cu", idea="exact, or by tanh")


def _apply(rung: Rung, x: Any, stream: object, *options: str) -> Any:
    array = describe_floats(rung.name, "x", x)
    dtype, count = array.view.dtype, array.view.size
    with calling(rung.name, [array], stream=stream) as call:
        result = call.new(array.view.shape, dtype)
        kernel = call.kernel(rung, *options, ELEMENT=dtype)
        aligned = contiguous(call, call.view(array), VECTOR_BYTES)
        kernel.launch_over(count, aligned, call.view(result), count)
    return result.owner


@public_operator(like("x"))
def silu(x: Any, *, stream: object = None) -> Any:
    """x * sigmoid(x), element by element, for float32, float16 or bfloat16 of any shape.

    >>> import numpy as np, kernelsteps as ks
    >>> [round(y, 3) for y in ks.silu(np.float32([-1, 0, 1])).tolist()]
    [-0.269, 0.0, 0.731]
    """
    return _apply(SILU, x, stream)


@public_operator(like("x"))
def gelu(x: Any, approximate: str = "none", *, stream: object = None) -> Any:
    """x times the normal distribution function of x, for float32, float16 or bfloat16.

    `approximate="tanh"` gives GPT-2's approximation instead, as it does in torch.

    >>> import numpy as np, kernelsteps as ks
    >>> [round(y, 3) for y in ks.gelu(np.float32([-1, 0, 1])).tolist()]
    [-0.159, 0.0, 0.841]
    """
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate is {approximate!r}, but must be 'none' or 'tanh'")
    return _apply(GELU, x, stream, f"-DTANH={int(approximate == 'tanh')}")
