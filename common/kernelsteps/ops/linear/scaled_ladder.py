"""The rungs of `quantized_gemm`: one for few rows, and each GEMM rung that takes an epilogue.

Beside them stands a kernel for many 16-bit rows on Hopper, which no lesson shows.
"""

import functools

from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm.other_kernels import ANY_SHAPE
from kernelsteps.ops.gemm.product import SCALES
from kernelsteps.ops.gemm.tilings import TilingProblem
from kernelsteps.ops.linear import expanding
from kernelsteps.ops.linear.layer import LinearRung, MmaTiling, Shape, hopper_rung, in_one_wave
from kernelsteps.ops.linear.w4a16_ladder import WgmmaTiling
from kernelsteps.quant.narrow import EXTRAS, QuantType
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, INT8, DType
from kernelsteps.runtime.errors import CardLimitError

_TILINGS = (
    *(MmaTiling(8, *sizes) for sizes in ((16, 16, 1), (32, 16, 1), (32, 8, 2), (32, 4, 4))),
    *(MmaTiling(16, *sizes) for sizes in ((16, 16, 1), (32, 16, 1), (32, 8, 2), (32, 4, 4))),
    *(MmaTiling(32, *sizes) for sizes in ((32, 8, 1), (32, 4, 3))),
)
FEW_ROWS = LinearRung(
    f"{EXTRAS}/3_gemm_few_rows.cu",
    "narrow weights whose scales wait for the end",
    types={FLOAT16: 75, BFLOAT16: 80, INT8: 75},
    structs=(SCALES,),
    dependent=True,
    tilings=_TILINGS,
    tiling=functools.partial(in_one_wave, _TILINGS),
)
# These tiles and their efficiencies are those of w4a16_wgmma, whose loop the kernel shares.
_WGMMA_TILINGS = tuple(
    WgmmaTiling(tokens, rows, 1, 1, split, efficiency)
    for tokens, rows, efficiency in (
        (128, 128, 0.9),
        (128, 192, 0.95),
        (128, 256, 1),
        (256, 128, 1),
    )
    for split in (1, 2, 4)
)
# Its speed against a dense GEMM's is taken to be that of the slowest of ggml's formats there.
_WGMMA_EFFICIENCY = 0.86


def _for_wgmma(shape: Shape, card: Card) -> WgmmaTiling:
    possible = (tiling for tiling in _WGMMA_TILINGS if tiling.suits(shape, card))
    return min(possible, key=lambda tiling: tiling.cost(shape, card, decoding=20))


WGMMA = hopper_rung(
    "common/kernels/scaled_wgmma.cu",
    "narrow weights are widened in registers, for wgmma",
    types={FLOAT16: 90, BFLOAT16: 90},
    constants=("kRows", "kTokens", "kSplit", "kWeightBytes"),
    structs=(SCALES,),
    tilings=_WGMMA_TILINGS,
    tiling=_for_wgmma,
)
ScaledRung = gemm_ladder.GemmRung | LinearRung
LADDER: list[ScaledRung] = [*(rung for rung in gemm_ladder.LADDER if rung.epilogue), FEW_ROWS]
FORCEABLE = (*LADDER, WGMMA, ANY_SHAPE)


def choose(
    shape: Shape, quant_type: QuantType, dtype: DType, prepared: bool, card: Card
) -> ScaledRung:
    """The fastest rung for this M, N and K."""
    if FEW_ROWS.refuses(dtype, card):
        raise CardLimitError(
            f"quantized_gemm: {dtype} needs the tensor cores of SM{FEW_ROWS.types[dtype]} or "
            f"later, and {card.name} is SM{card.sm}"
        )
    rows, bits = shape[0], quant_type.weight_bits
    by_wgmma = prepared and rows > 64 and not WGMMA.refuses(dtype, card)
    if by_wgmma and not expanding.pays(shape, bits, _WGMMA_EFFICIENCY, card):
        return WGMMA
    needs_widening = bits < 8 * dtype.size
    if prepared and rows <= (128 if needs_widening else 16):
        return FEW_ROWS
    work = TilingProblem(1, rows, shape[1], shape[2] * dtype.size, whole_lines=True)
    return gemm_dispatch.scaling_rung("quantized_gemm", work, dtype, card)
