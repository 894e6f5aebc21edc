"""The rungs of `quantized_gemm`: one for few rows, and each GEMM rung that takes an epilogue."""

import functools

from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm.product import SCALES
from kernelsteps.ops.linear.layer import LinearRung, MmaTiling, in_one_wave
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
ScaledRung = gemm_ladder.GemmRung | LinearRung
LADDER: list[ScaledRung] = [*(rung for rung in gemm_ladder.LADDER if rung.epilogue), FEW_ROWS]


def choose(
    rows: int, quant_type: QuantType, dtype: DType, prepared: bool, card: Card
) -> ScaledRung:
    """The fastest rung for so many rows of A."""
    if FEW_ROWS.refuses(dtype, card):
        raise CardLimitError(
            f"quantized_gemm: {dtype} needs the tensor cores of SM{FEW_ROWS.types[dtype]} or "
            f"later, and {card.name} is SM{card.sm}"
        )
    needs_widening = quant_type.weight_bits < 8 * dtype.size
    if prepared and rows <= (128 if needs_widening else 16):
        return FEW_ROWS
    return gemm_ladder.choose("quantized_gemm", dtype, card)
