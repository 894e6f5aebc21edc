"""LLM.int8's product: int8 activations times int8 weights, and the outliers' columns in floats."""

from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm.product import Product
from kernelsteps.ops.linear.layer import LinearOperands
from kernelsteps.primitives.fill import zeros
from kernelsteps.primitives.rung import Rung
from kernelsteps.quant.narrow import EXTRAS
from kernelsteps.quant.row_int8 import ROW_INT8, quantize_rows
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import FLOAT32, INT8, INT32
from kernelsteps.runtime.views import View

FIND_OUTLIERS = Rung(f"{EXTRAS}/4_find_outliers.cu", "a vote makes a word of the mask")
ADD_OUTLIERS = Rung(
    f"{EXTRAS}/6_add_outliers.cu", "scale the sums, and walk the mask", constants=("kTokens",)
)
MOST_TERMS = 2**17 - 1  # of int8 by int8 that an int32 holds for certain
_ROWS_A_BLOCK, _MOST_TURNS = 16, 256


def require_summable(operator: str, k: int) -> None:
    if k > MOST_TERMS:
        raise ValueError(f"{operator}: K is {k}, but beyond {MOST_TERMS} an int32 sum can overflow")


def _outlier_mask(call: Call, x: View, threshold: float) -> View:
    m, k = x.shape
    mask = zeros(call, (-(-k // 32),), INT32)
    kernel = call.kernel(FIND_OUTLIERS, ELEMENT=x.dtype)
    grid = kernel.blocks(k), min(-(-m // _ROWS_A_BLOCK), _MOST_TURNS)
    kernel.launch(grid, x, mask, m, k, threshold)
    return mask


def run(call: Call, layer: LinearOperands, stored: View, threshold: float) -> None:
    """`stored` are int8 weights. With a threshold of 0, nothing is an outlier."""
    x, (m, n), k = layer.x, layer.y.shape, layer.x.shape[1]
    weights, weight_scales = ROW_INT8.parts(stored, (n, k))
    mask = _outlier_mask(call, x, threshold) if threshold else None
    codes, scales = call.scratch((m, k), INT8), call.scratch((m,), FLOAT32)
    quantize_rows(call, x, codes, scales, mask=mask, threshold=threshold)
    gemm_dispatch.run("linear", call, Product(codes, weights, sums := call.scratch((m, n), INT32)))

    kernel = call.kernel(ADD_OUTLIERS, ELEMENT=x.dtype)
    arguments = sums, x, scales, weights, weight_scales, mask, layer.bias, layer.y, m, n, k
    kernel.launch(-(-m // kernel["kTokens"]) * kernel.blocks(n), *arguments)
