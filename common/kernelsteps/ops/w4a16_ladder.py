"""The W4A16 ladder: every rung, declared once, and the choice among them."""

from collections.abc import Callable
from dataclasses import dataclass

from kernelsteps.ops import w4a16_tilings
from kernelsteps.ops.formats import Q4_0, VALUE_TYPES, Format
from kernelsteps.ops.rung import Rung
from kernelsteps.ops.w4a16_tilings import Shape, Tiling
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, DType


@dataclass(frozen=True, kw_only=True, eq=False)
class LinearRung(Rung):
    """A rung of y = x * W^T + bias. Its file has kThreads, and the kRows and kTokens of a block."""

    packed: bool = False  # whether it reads repacked Q4_0, and then it is launched as a dependent
    tiling: Callable[[Shape, Card], Tiling] | None = None

    @property
    def constants(self) -> tuple[str, ...]:
        """The C++ expressions that a launch needs. Only Hopper's rung has more than the three."""
        more = ("sizeof(Shared)", "kSplit", "kDepth") if self.hopper_only else ()
        return "kThreads", "kRows", "kTokens", *more

    def options(self, dtype: DType, form: Format, shape: Shape, card: Card) -> tuple[str, ...]:
        """The compiler options for the variant that suits this shape."""
        macros = {
            "ELEMENT": dtype.c_name,
            **(self.tiling(shape, card).macros if self.tiling else {}),
        }
        return form.option, *(f"-D{name}={value}" for name, value in macros.items())

    def refuses_format(self, form: Format) -> str | None:
        """Why it cannot take these weights, if it cannot."""
        return f"{self.name} takes q4_0, not {form.name}" if self.packed and form != Q4_0 else None


LADDER = NAIVE, WARP, MMA, WGMMA = (
    LinearRung(
        file="step4_quant_w4a16/3_w4a16_naive.cu",
        idea="one thread per output decodes the weights as it goes",
        types=VALUE_TYPES,
    ),
    LinearRung(
        file="step4_quant_w4a16/4_w4a16_warp.cu",
        idea="a warp per row, with wide loads",
        types=VALUE_TYPES,
    ),
    LinearRung(
        file="step4_quant_w4a16/6_w4a16_mma.cu",
        idea="repacked weights, decoded by a bit trick for tensor cores",
        types={FLOAT16: 75, BFLOAT16: 80},
        packed=True,
        tiling=w4a16_tilings.for_mma,
    ),
    LinearRung(
        file="step7_pipeline/7_w4a16_wgmma.cu",
        idea="wgmma takes the weights from registers, for many tokens",
        types={FLOAT16: 90, BFLOAT16: 90},
        hopper_only=True,
        packed=True,
        tiling=w4a16_tilings.for_wgmma,
    ),
)


def choose(shape: Shape, dtype: DType, form: Format, packed: bool, card: Card) -> LinearRung | None:
    """The fastest rung. With None, it is faster to expand the weights for a GEMM rung."""
    tokens, n, _ = shape
    if MMA.refuses(dtype, card) or MMA.refuses_format(form):
        return WARP if tokens <= 4 else None
    if not packed and tokens <= 2:  # repacking would take longer than the product
        return WARP
    if WGMMA.refuses(dtype, card):
        return MMA if tokens <= 64 else None
    # Up to 16 tokens, wgmma pays only once there are rows enough to fill the SMs with its tiles.
    return MMA if tokens <= (16 if n <= 32 * card.multiprocessors else 8) else WGMMA
