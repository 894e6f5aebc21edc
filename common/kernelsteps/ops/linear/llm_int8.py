"""LLM.int8's product: int8 activations times int8 weights, and the outliers' columns in floats."""

from dataclasses import replace

from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm import plans
from kernelsteps.ops.gemm.other_kernels import ANY_SHAPE, has_mma
from kernelsteps.ops.gemm.product import Outliers, Product
from kernelsteps.ops.linear.layer import LinearOperands
from kernelsteps.primitives.rung import Rung
from kernelsteps.quant.narrow import EXTRAS
from kernelsteps.quant.row_int8 import ROW_INT8, quantize_rows, vector_width
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import FLOAT32, INT8, INT32, INT64
from kernelsteps.runtime.spec import KernelSpec
from kernelsteps.runtime.views import View

FIND_OUTLIERS = Rung(
    f"{EXTRAS}/4_find_outliers.cu", "a block makes a word of the mask", dependent=True
)
ADD_OUTLIERS = Rung(
    f"{EXTRAS}/6_add_outliers.cu", "scale the sums, and walk the mask", constants=("kTokens",)
)
GATHER_OUTLIERS = KernelSpec(
    "common/kernels/gather_outliers.cu",
    per_block="kRows",
    constants=("kGroup", "kGatheredGroups"),
    dependent=True,
)
MOST_TERMS = 2**17 - 1  # of int8 by int8 that an int32 holds for certain
# The epilogue needs whole sums. Where a GEMM would divide K into more parts, too many SMs would
# stand idle without that.
_MOST_PARTS = 2


def require_summable(operator: str, k: int) -> None:
    if k > MOST_TERMS:
        raise ValueError(f"{operator}: K is {k}, but beyond {MOST_TERMS} an int32 sum can overflow")


def run(call: Call, layer: LinearOperands, stored: View, threshold: float) -> None:
    """`stored` are int8 weights. With a threshold of 0, nothing is an outlier."""
    x, (m, n), k = layer.x, layer.y.shape, layer.x.shape[1]
    weights, weight_scales = ROW_INT8.parts(stored, (n, k))
    mask = _outlier_mask(call, x, threshold) if threshold else None
    codes, scales = call.scratch((m, k), INT8), call.scratch((m,), FLOAT32)
    quantize_rows(call, x, codes, scales, mask=mask, threshold=threshold)

    product = Product(codes, weights, layer.y)
    if finishes_in_epilogue(product, call.card):
        epilogue = Outliers(x, weights, scales, weight_scales, layer.bias)
        epilogue = _with_gathered(call, epilogue, mask) if mask else epilogue
        rung = gemm_dispatch.scaling_rung("linear", product.workload, INT8, call.card)
        gemm_launch.run(call, rung.of_this_version(), replace(product, scales=epilogue))
        return

    gemm_dispatch.run("linear", call, replace(product, c=(sums := call.scratch((m, n), INT32))))
    kernel = call.kernel(ADD_OUTLIERS, ELEMENT=x.dtype)
    arguments = sums, x, scales, weights, weight_scales, mask, layer.bias, layer.y, m, n, k
    kernel.launch(-(-m // kernel["kTokens"]) * kernel.blocks(n), *arguments)


def finishes_in_epilogue(product: Product, card: Card) -> bool:
    """Whether the GEMM writes y itself. Otherwise it writes int32 sums, for `add_outliers`."""
    y = product.c
    if y.dtype == FLOAT32 or not (has_mma(y.dtype, card) and has_mma(INT8, card)):
        return False
    if 1 in y.shape:  # that is a GEMV
        return False
    in_int32 = replace(product, c=y._replace(dtype=INT32))
    choice = gemm_dispatch.choose("linear", in_int32, card)
    if choice.rung is ANY_SHAPE:
        plan = plans.best(product.workload, plans.Operands(transposable=False), card)
        return bool(plan.schedule.parts <= 2 * _MOST_PARTS)  # stream-K makes up for a few more
    return choice.parts <= _MOST_PARTS


def _outlier_mask(call: Call, x: View, threshold: float) -> View:
    mask = call.scratch((-(-x.shape[1] // 32),), INT32)
    kernel = call.kernel(FIND_OUTLIERS.of_this_version(), ELEMENT=x.dtype, WIDTH=vector_width(x))
    kernel.launch(mask.size, x, mask, *x.shape, threshold)
    return mask


def _with_gathered(call: Call, epilogue: Outliers, mask: View) -> Outliers:
    """List the mask's channels, and copy the first of them out of x and the weights."""
    x, weights = epilogue.x, epilogue.weights
    (m, k), n = x.shape, weights.shape[0]
    kernel = call.kernel(GATHER_OUTLIERS, ELEMENT=x.dtype)
    count, channels = call.scratch((1,), INT32), call.scratch((k,), INT32)
    groups = min(kernel["kGatheredGroups"], -(-k // kernel["kGroup"]))
    gathered = call.scratch((groups, m + n, 4), INT64, "the gathered outliers")
    kernel.launch_over(m + n, x, weights, mask, count, channels, gathered, m, n, k)
    return epilogue._replace(
        channel_count=count,
        channels=channels,
        gathered_x=gathered.narrowed(1, 0, m),
        gathered_w=gathered.narrowed(1, m, n),
    )
