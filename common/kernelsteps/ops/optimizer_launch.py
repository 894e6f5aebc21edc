"""Launch one parameter's step of an optimizer, after the passes that measure it, if any."""

import array
import enum
import struct
from collections.abc import Sequence
from typing import NamedTuple

from kernelsteps.primitives.floats import FLOAT_TYPES
from kernelsteps.primitives.rung import Rung
from kernelsteps.quant.code_books import DYNAMIC8, UNSIGNED_DYNAMIC8
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import FLOAT32, UINT8, DType
from kernelsteps.runtime.kernel import Kernel
from kernelsteps.runtime.views import View

_EXTRAS = "step4_quant_w4a16/extras"
STEP = Rung(
    file=f"{_EXTRAS}/4_optimizer_step.cu", idea="any rule on any state's format", types=FLOAT_TYPES
)
LIMITS = Rung(
    file=f"{_EXTRAS}/5_optimizer_limits.cu", idea="static scales, and the cap", types=FLOAT_TYPES
)
CLIP = Rung(
    file=f"{_EXTRAS}/6_optimizer_clip.cu", idea="a percentile without sorting", types=FLOAT_TYPES
)
CONSTANTS = ("kThreads", "kThreads * kEach", "sizeof(Findings)")

# These three are part of the stored format.
BLOCK_SIZE, HISTORY, MOST_STATES = 256, 100, 3
# In a grid. It does not depend on the card, so neither does the order of a sum.
MOST_BLOCKS = 8192


def maps() -> bytes:
    """The `Maps` of optimizer_state.cuh. They are too large for an older driver's arguments."""
    return b"".join(book.raw + book.tree for book in (DYNAMIC8, UNSIGNED_DYNAMIC8))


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
        return array.array("f", self.keep + unused + self.take + unused + rule + common).tobytes()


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
    chosen = f"-DRULE={rule}", f"-DFORMAT={form.value}", f"-DELEMENT={dtype.c_name}"
    return *chosen, f"-DPREVIEW={int(preview)}"


def _three(addresses: Sequence[int]) -> tuple[int, ...]:
    return (*addresses, 0, 0, 0)[:MOST_STATES]


class Stepper:
    """Launches the steps of many parameters in one call, and looks each kernel up only once."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._kernels: dict[tuple[object, ...], Kernel] = {}

    def run(self, step: StepOptions, arrays: StepAddresses) -> None:
        """One launch. Clipping adds two, and a static scale or a cap adds two."""
        clip = self._clip(step, arrays) if step.percentile < HISTORY else 0
        cap, old_scales = 0, arrays.scales
        if step.max_unorm or step.format is StateFormat.STATIC:
            cap, old_scales = self._limits(step, arrays, clip)
        self._pass(step, arrays, old_scales, clip, cap, preview=False)

    def _kernel(self, rung: Rung, *choices: str) -> Kernel:
        if (key := (rung, choices)) not in self._kernels:
            self._kernels[key] = self._call.kernel(rung.file, rung.name, choices, CONSTANTS)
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
        threads, each, findings_bytes = kernel.constants.values()
        blocks, findings = min(-(-arrays.size // each), MOST_BLOCKS), 0
        if preview:
            findings = self._call.scratch((blocks, findings_bytes), UINT8, "the findings").pointer
        states = zip(_three(arrays.states), _three(old_scales), _three(arrays.scales), strict=True)
        words = *arrays[:3], *sum(states, ()), arrays.maps, clip, cap, findings
        self._call.launch(
            kernel, (blocks,), (threads,), (struct.pack("<16Q", *words), step.numbers)
        )
        return findings, blocks

    def _one_block(self, rung: Rung, *values: object) -> None:
        kernel = self._kernel(rung)
        self._call.launch(kernel, (1,), (kernel.constants["kThreads"],), values)

    def _floats(self, count: int, name: str) -> View:
        return self._call.scratch((count,), FLOAT32, name)

    def _clip(self, step: StepOptions, arrays: StepAddresses) -> int:
        """The address of the gradient's factor."""
        descent = StepOptions("Descent", StateFormat.FLOATS, step.dtype, Numbers(rate=0).packed())
        alone = StepAddresses(arrays.gradients, arrays.gradients, arrays.size)
        findings = self._pass(descent, alone, (), 0, 0, preview=True)
        clip = self._floats(1, "the gradient's factor")
        self._one_block(CLIP, *findings, arrays.history, step.number, step.percentile, clip)
        return clip.pointer

    def _limits(
        self, step: StepOptions, arrays: StepAddresses, clip: int
    ) -> tuple[int, Sequence[int]]:
        """The addresses of the direction's factor, and of the scales with which to decode."""
        findings = self._pass(step, arrays, arrays.scales, clip, 0, preview=True)
        cap, old = self._floats(1, "the cap"), self._floats(MOST_STATES, "the old scales")
        static = arrays.scales if step.format is StateFormat.STATIC else ()
        scales = struct.pack("<3Q", *_three(static))
        self._one_block(LIMITS, *findings, step.max_unorm, cap, scales, old)
        moved = [old.pointer + k * FLOAT32.size for k in range(len(static))]
        return cap.pointer, moved or arrays.scales
