"""The GEMM kernels that stand beside the ladder: for one vector, any tile and any shape."""

from dataclasses import replace

from kernelsteps.ops.gemm import any_shape, stream_k
from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm import tilings as gemm_tilings
from kernelsteps.ops.gemm.ladder import BOX_A, BOX_B, BOX_C, SUM_TYPES, GemmRung, Signature
from kernelsteps.primitives.rung import Rung
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, INT8, DType

EVERY_TYPE = dict.fromkeys(SUM_TYPES, 70)
_MMA_SINCE = {FLOAT16: 75, BFLOAT16: 80, INT8: 75}

GEMV_ROWS = GemmRung(
    "step1_fp32_gemm/extras/4_gemv_rows.cu",
    "a warp for each row of the matrix",
    types=EVERY_TYPE,
    dependent=True,
    fused=True,
    single_stores=True,
)
GEMV_COLUMNS = replace(
    GEMV_ROWS,
    file="step1_fp32_gemm/extras/5_gemv_columns.cu",
    idea="neighbouring threads take neighbouring outputs",
    b_along_k=False,
)
GEMV_LADDER = (GEMV_ROWS, GEMV_COLUMNS)

SUM_PARTS = Rung(
    "step2_tiled/extras/2_sum_parts.cu",
    "add split-K's parts in order",
    types=EVERY_TYPE,
    dependent=True,
)
TUNABLE = GemmRung(
    "step7_pipeline/extras/1_gemm_tunable.cu",
    "every size, and the order, is a macro",
    types=EVERY_TYPE,
    shared_bytes="sizeof(Shared)",
    pipelined=True,
    fused=True,
)
STREAM_K = replace(
    gemm_ladder.LADDER[-1],
    file="step7_pipeline/2_hopper/5_gemm_stream_k.cu",
    idea="the blocks share the steps of the last wave's tiles",
    types={FLOAT16: 90, BFLOAT16: 90},
    signature=Signature.STREAM_K,
    structs=(stream_k.STREAM_K,),
    tilings=(),
)
ANY_SHAPE = replace(
    STREAM_K,
    file="common/kernels/gemm_any_shape.cu",
    idea="a plan for the shape: the tile, the cluster, and how K is divided",
    types={FLOAT16: 90, BFLOAT16: 90, INT8: 90},
    signature=Signature.PLAN,
    cluster="1",
    box_rows=(BOX_A, BOX_B, BOX_C),
    constants=(any_shape.BAND,),
    structs=(any_shape.PLAN, any_shape.MAPS),
    pipelined=False,
    fused=True,
)
FORCEABLE = (*gemm_ladder.LADDER, *GEMV_LADDER, TUNABLE, STREAM_K, ANY_SHAPE)


def has_mma(dtype: DType, card: Card) -> bool:
    """Whether block_product.cuh multiplies this type on the tensor cores."""
    return dtype in _MMA_SINCE and card.sm >= _MMA_SINCE[dtype]


def block_tilings(dtype: DType, card: Card) -> tuple[gemm_tilings.WarpTiling, ...]:
    """Those that the library picks from, for a kernel built on block_product.cuh."""
    return gemm_tilings.MMA if has_mma(dtype, card) else gemm_tilings.PLAIN


def tunable(dtype: DType, card: Card, aligned: bool = True) -> GemmRung:
    """TUNABLE for this type. Unless `aligned`, it takes rows on any boundary, in both layouts."""
    macros = ("TENSOR_CORES", has_mma(dtype, card)), ("ASYNC_COPIES", card.sm >= 80)
    rung = replace(TUNABLE, tilings=block_tilings(dtype, card), macros=macros)
    if aligned:
        return rung
    return replace(rung, alignment=1, any_layout=True, macros=(*macros, ("ALIGNED", 0)))
