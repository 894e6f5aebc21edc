"""Whole-number weights of four or eight bits: the kernels that check, store and widen them."""

from dataclasses import dataclass

import numpy as np

from kernelsteps.primitives.copy import contiguous, copy_matrices
from kernelsteps.primitives.first_bad import FirstBad
from kernelsteps.primitives.rung import Rung
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.cards import OLDEST_SM
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, INT8, DType
from kernelsteps.runtime.spec import KernelSpec
from kernelsteps.runtime.views import View

EXTRAS = "step5_w4a8_compensation/extras"
NARROW = Rung(f"{EXTRAS}/1_narrow.cu", "two weights a byte", types={INT8: OLDEST_SM})
WIDEN = Rung(
    f"{EXTRAS}/2_widen.cu",
    "weights in the activations' type",
    types=dict.fromkeys((INT8, FLOAT16, BFLOAT16), OLDEST_SM),
    per_block="kThreads * kVectors",
    dependent=True,
)
FIND_WIDE = KernelSpec("common/kernels/find_wide.cu", per_block="kValues")
ROW_UNIT = 128  # bytes. A stored row is padded with zeros to whole cache lines.


@dataclass(frozen=True)
class QuantType:
    """The bits of a weight, and of an activation."""

    weight_bits: int
    activation_bits: int

    def __str__(self) -> str:
        return f"w{self.weight_bits}a{self.activation_bits}"

    @property
    def activation_types(self) -> tuple[DType, ...]:
        return (FLOAT16, BFLOAT16) if self.activation_bits == 16 else (INT8,)


QUANT_TYPES = {
    str(one): one
    for one in (QuantType(*bits) for bits in ((8, 16), (8, 8), (4, 16), (4, 8), (4, 4)))
}


def named(operator: str, name: object) -> QuantType:
    """The quant_type with this name, in either case."""
    if isinstance(name, str) and name.lower() in QUANT_TYPES:
        return QUANT_TYPES[name.lower()]
    raise ValueError(
        f"{operator}: quant_type is {name!r}, but must be one of {', '.join(QUANT_TYPES)}"
    )


def require_four_bits(operator: str, call: Call, name: str, view: View, kind: QuantType) -> None:
    """Refuse a value outside -8 to 7. This waits for the GPU, so graph capture leaves it out."""
    first_bad = FirstBad(call, wanted=True)
    if not first_bad.view:
        return
    by_columns = not view.is_contiguous and view.transposed().is_contiguous
    values = contiguous(call, view.transposed() if by_columns else view)
    call.kernel(FIND_WIDE).launch_over(view.size, values, view.size, first_bad.view)
    if (index := first_bad.index()) is not None:
        row, col = np.unravel_index(index, view.shape, "F" if by_columns else "C")
        raise ValueError(
            f"{operator}: {name}[{row}, {col}] lies outside -8 to 7, which is all that the "
            f"four bits of {kind} hold: clip it, or choose a quant_type with eight"
        )


def stored_shape(bits: int, n: int, k: int) -> tuple[int, int]:
    """Of the bytes of N rows of K weights."""
    return n, -(-k * bits // (8 * ROW_UNIT)) * ROW_UNIT


def store(call: Call, bits: int, weights: View, stored: View) -> None:
    """Fill `stored`, as narrow.cuh describes it, from int8 weights of (N, K)."""
    if bits == 8:
        copy_matrices(call, weights, stored._replace(dtype=INT8))
        return
    padded = call.scratch((stored.shape[0], 2 * stored.shape[1]), INT8)
    copy_matrices(call, weights, padded)
    words = stored.size // 4
    call.kernel(NARROW).launch_over(words, padded, stored, words)


def widen(call: Call, bits: int, stored: View, wide: View) -> None:
    """Fill `wide` with the stored weights in its own type, and with their padding too."""
    count = wide.size * wide.dtype.size // 16
    call.kernel(WIDEN, ELEMENT=wide.dtype, BITS=bits).launch_over(count, stored, wide, count)
