"""The W4A16 ladder: every rung, declared once, and the choice among them."""

from kernelsteps.ops.linear import w4a16_tilings
from kernelsteps.ops.linear.layer import LinearRung, Shape, hopper_rung, packed_rung
from kernelsteps.quant.encoding import Encoding
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, DType

_STAGE = "step4_quant_w4a16"
LADDER = NAIVE, WARP, MMA, WGMMA = (
    LinearRung(
        f"{_STAGE}/3_w4a16_naive.cu", "one thread per output decodes the weights as it goes"
    ),
    LinearRung(f"{_STAGE}/4_w4a16_warp.cu", "a warp per row, with wide loads", copies_words=True),
    packed_rung(
        f"{_STAGE}/6_w4a16_mma.cu",
        "repacked weights, decoded by a bit trick for tensor cores",
        types={FLOAT16: 75, BFLOAT16: 80},
        tilings=w4a16_tilings.MMA,
        tiling=w4a16_tilings.for_mma,
    ),
    hopper_rung(
        "step7_pipeline/3_hopper_w4a16/1_w4a16_wgmma.cu",
        "wgmma takes the weights from registers, for many tokens",
        types={FLOAT16: 90, BFLOAT16: 90},
        constants=("kRows", "kTokens", "kDepth", "kSplit"),
        tilings=w4a16_tilings.WGMMA,
        tiling=w4a16_tilings.for_wgmma,
    ),
)


def choose(
    shape: Shape, dtype: DType, form: Encoding, packed: bool, card: Card
) -> LinearRung | None:
    """The fastest rung. With None, it is faster to expand the weights for a GEMM rung."""
    tokens, n, k = shape
    by_warps = not WARP.refuses_format(form, (n, k))
    if MMA.refuses(dtype, card) or MMA.refuses_format(form, (n, k)):
        return WARP if by_warps and tokens <= 4 else None
    if by_warps and not packed and tokens <= 2:  # repacking would take longer than the product
        return WARP
    if WGMMA.refuses(dtype, card):
        return MMA if tokens <= 64 else None
    # Up to 16 tokens, wgmma pays only once there are rows enough to fill the SMs with its tiles.
    return MMA if tokens <= (16 if n <= 32 * card.multiprocessors else 8) else WGMMA
