"""LLM.int8's product: int8 activations times int8 weights, and the outliers' columns in floats."""

from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm.product import Product
from kernelsteps.ops.linear.layer import LinearOperands
from kernelsteps.primitives.fill import zeros
from kernelsteps.primitives.floats import FLOAT_TYPES
from kernelsteps.primitives.rung import Rung
from kernelsteps.quant.row_int8 import ROW_INT8, quantize_rows
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import FLOAT32, INT8, INT32
from kernelsteps.runtime.views import View

FIND_OUTLIERS = Rung(
    file="step5_w4a8_compensation/extras/4_find_outliers.cu",
    idea="a vote makes a word of the mask",
    types=FLOAT_TYPES,
)
ADD_OUTLIERS = Rung(
    file="step5_w4a8_compensation/extras/6_add_outliers.cu",
    idea="scale the sums, and walk the mask",
    types=FLOAT_TYPES,
)
MOST_TERMS = 2**17 - 1  # of int8 by int8 that an int32 holds for certain
_ROWS_A_BLOCK, _MOST_TURNS = 16, 256


def _outlier_mask(call: Call, x: View, threshold: float) -> View:
    (m, k), options = x.shape, (f"-DELEMENT={x.dtype.c_name}",)
    mask = zeros(call, (-(-k // 32),), INT32)
    kernel = call.kernel(FIND_OUTLIERS.file, FIND_OUTLIERS.name, options, ("kThreads",))
    threads = kernel.constants["kThreads"]
    grid = -(-k // threads), min(-(-m // _ROWS_A_BLOCK), _MOST_TURNS)
    call.launch(kernel, grid, (threads,), (x, mask, m, k, threshold))
    return mask


def run(call: Call, layer: LinearOperands, stored: View, threshold: float) -> None:
    """`stored` are int8 weights. With a threshold of 0, nothing is an outlier."""
    x, (m, n), k = layer.x, layer.y.shape, layer.x.shape[1]
    weights, weight_scales = ROW_INT8.parts(stored, (n, k))
    mask = _outlier_mask(call, x, threshold) if threshold else None
    codes, scales = call.scratch((m, k), INT8), call.scratch((m,), FLOAT32)
    quantize_rows(call, x, codes, scales, mask=mask, threshold=threshold)
    gemm_dispatch.run("linear", call, Product(codes, weights, sums := call.scratch((m, n), INT32)))

    options = (f"-DELEMENT={x.dtype.c_name}",)
    kernel = call.kernel(ADD_OUTLIERS.file, ADD_OUTLIERS.name, options, ("kThreads", "kTokens"))
    threads, tokens = kernel.constants.values()
    arguments = sums, x, scales, weights, weight_scales, mask, layer.bias, layer.y, m, n, k
    call.launch(kernel, (-(-m // tokens) * -(-n // threads),), (threads,), arguments)
