"""Launch one parameter's step of an optimizer, after the passes that measure it, if any."""

import array
import enum
from collections.abc import Sequence
from typing import NamedTuple

from kernelsteps.primitives.rung import Rung
from kernelsteps.quant.code_books import BOOK_STRUCTS, DYNAMIC8, TREE_STRUCTS, UNSIGNED_DYNAMIC8
from kernelsteps.runtime.call import BoundKernel, Call
from kernelsteps.runtime.dtypes import FLOAT32, UINT8, DType
from kernelsteps.runtime.spec import macro_options
from kernelsteps.runtime.structs import Struct

_STATE = Struct("StoredState<kFormat>", {"data old_scales new_scales": "pointer"})
_ARRAYS = Struct(
    "Arrays",
    {
        "parameters gradients": "pointer",
        "count": "int64",
        "states[0] states[1] states[2]": _STATE,
        "maps clip cap findings": "pointer",
    },
)
_NUMBERS = Struct(
    "Numbers",
    {
        "keep[0] keep[1] keep[2] take[0] take[1] take[2]": "float32",
        "unbias_mean unbias_root eps extra rate sign decay shrink skip_zeros": "float32",
    },
)
_MAPS = Struct(
    "Maps",
    {
        "with_sign.book": BOOK_STRUCTS[8],
        "with_sign.tree": TREE_STRUCTS[8],
        "for_squares.book": BOOK_STRUCTS[8],
        "for_squares.tree": TREE_STRUCTS[8],
    },
)
_SCALES = Struct("Scales", {"of_state[0] of_state[1] of_state[2]": "pointer"})

_EXTRAS = "step4_quant_w4a16/extras"
STEP = Rung(
    f"{_EXTRAS}/4_optimizer_step.cu",
    "any rule on any state's format",
    per_block="kThreads * kEach",
    constants=("sizeof(Findings)",),
    structs=(_ARRAYS, _NUMBERS, _MAPS),
)
LIMITS = Rung(f"{_EXTRAS}/5_optimizer_limits.cu", "static scales, and the cap", structs=(_SCALES,))
CLIP = Rung(f"{_EXTRAS}/6_optimizer_clip.cu", "a percentile without sorting")

# These three are part of the stored format.
BLOCK_SIZE, HISTORY, MOST_STATES = 256, 100, 3
# In a grid. It does not depend on the card, so neither does the order of a sum.
MOST_BLOCKS = 8192


def maps() -> bytes:
    """The `Maps` of optimizer_state.cuh. They are too large for an older driver's arguments."""
    return _MAPS.pack(DYNAMIC8.raw, DYNAMIC8.tree, UNSIGNED_DYNAMIC8.raw, UNSIGNED_DYNAMIC8.tree)


class StateFormat(enum.Enum):
    """How a state is stored: see optimizer_state.cuh."""

    FLOATS = "kFloats"
    BLOCK_WISE = "kBlockWise"
    STATIC = "kStatic"


class Numbers(NamedTuple):
    """Of one step: see update_rules.cuh. `keep` and `take` have an entry for each state."""

    rate: float
    keep: tuple[float, ...] = ()
    take: tuple[float, ...] = ()
    unbias_mean: float = 1
    unbias_root: float = 1
    eps: float = 0
    extra: float = 0
    sign: float = 1
    decay: float = 0
    shrink: float = 1
    skip_zeros: bool = False

    def packed(self) -> bytes:
        """As the kernel's argument."""
        unused = (0,) * (MOST_STATES - len(self.keep))
        rule = self.unbias_mean, self.unbias_root, self.eps, self.extra
        common = self.rate, self.sign, self.decay, self.shrink, self.skip_zeros
        values = self.keep + unused + self.take + unused + rule + common
        return _NUMBERS.pack(*array.array("f", values))  # what is too large becomes infinity


class StepOptions(NamedTuple):
    """What is to be done to a parameter."""

    rule: str  # a struct of update_rules.cuh
    format: StateFormat
    dtype: DType
    numbers: bytes
    number: int = 1  # of the step
    percentile: int = HISTORY  # which clips nothing
    max_unorm: float = 0


class StepAddresses(NamedTuple):
    """The addresses of contiguous arrays, on 16-byte boundaries."""

    parameters: int
    gradients: int
    size: int
    states: Sequence[int] = ()
    scales: Sequence[int] = ()  # one array for each state, if they have 8 bits
    maps: int = 0
    history: int = 0  # of the gradient's squared norm


def options(rule: str, form: StateFormat, dtype: DType, preview: bool) -> tuple[str, ...]:
    """The compiler options that select the update rule, the state's format and the type."""
    return macro_options(RULE=rule, FORMAT=form.value, ELEMENT=dtype, PREVIEW=preview)


def _three(addresses: Sequence[int]) -> tuple[int, ...]:
    return (*addresses, 0, 0, 0)[:MOST_STATES]


class Stepper:
    """Launches the steps of many parameters in one call, and looks each kernel up only once."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._kernels: dict[tuple[object, ...], BoundKernel] = {}

    def run(self, step: StepOptions, arrays: StepAddresses) -> None:
        """One launch. Clipping adds two, and a static scale or a cap adds two."""
        clip = self._clip(step, arrays) if step.percentile < HISTORY else 0
        cap, old_scales = 0, arrays.scales
        if step.max_unorm or step.format is StateFormat.STATIC:
            cap, old_scales = self._limits(step, arrays, clip)
        self._pass(step, arrays, old_scales, clip, cap, preview=False)

    def _kernel(self, rung: Rung, *choices: str) -> BoundKernel:
        if (key := (rung, choices)) not in self._kernels:
            self._kernels[key] = self._call.kernel(rung, *choices)
        return self._kernels[key]

    def _pass(
        self,
        step: StepOptions,
        arrays: StepAddresses,
        old_scales: Sequence[int],
        clip: int,
        cap: int,
        preview: bool,
    ) -> tuple[int, int]:
        """Over the whole parameter. Gives the address and the count of a preview's findings."""
        kernel = self._kernel(STEP, *options(step.rule, step.format, step.dtype, preview))
        blocks, findings = min(kernel.blocks(arrays.size), MOST_BLOCKS), 0
        if preview:
            shape = blocks, kernel["sizeof(Findings)"]
            findings = self._call.scratch(shape, UINT8, "the findings").pointer
        states = map(_STATE.pack, _three(arrays.states), _three(old_scales), _three(arrays.scales))
        packed = _ARRAYS.pack(*arrays[:3], *states, arrays.maps, clip, cap, findings)
        kernel.launch(blocks, packed, step.numbers)
        return findings, blocks

    def _clip(self, step: StepOptions, arrays: StepAddresses) -> int:
        """The address of the gradient's factor."""
        descent = StepOptions("Descent", StateFormat.FLOATS, step.dtype, Numbers(rate=0).packed())
        alone = StepAddresses(arrays.gradients, arrays.gradients, arrays.size)
        findings = self._pass(descent, alone, (), 0, 0, preview=True)
        clip = self._call.scratch((1,), FLOAT32, "the gradient's factor")
        self._kernel(CLIP).launch(1, *findings, arrays.history, step.number, step.percentile, clip)
        return clip.pointer

    def _limits(
        self, step: StepOptions, arrays: StepAddresses, clip: int
    ) -> tuple[int, Sequence[int]]:
        """The addresses of the direction's factor, and of the scales with which to decode."""
        findings = self._pass(step, arrays, arrays.scales, clip, 0, preview=True)
        cap = self._call.scratch((1,), FLOAT32, "the cap")
        old = self._call.scratch((MOST_STATES,), FLOAT32, "the old scales")
        static = arrays.scales if step.format is StateFormat.STATIC else ()
        scales = _SCALES.pack(*_three(static))
        self._kernel(LIMITS).launch(1, *findings, step.max_unorm, cap, scales, old)
        moved = [old.pointer + k * FLOAT32.size for k in range(len(static))]
        return cap.pointer, moved or arrays.scales
