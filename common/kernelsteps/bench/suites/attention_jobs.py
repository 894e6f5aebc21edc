"""The attention problems that `kernelsteps run` and the lessons measure."""

import itertools
from collections.abc import Sequence

from kernelsteps.bench.suites.attention import AttentionProblem, Training
from kernelsteps.ops.attention import ladder as attention_ladder
from kernelsteps.ops.attention.ladder import DECODE, FLASH, MMA
from kernelsteps.runtime.dtypes import FLOAT32, DType

Shape = tuple[int, ...]  # batch, heads, heads of K, queries, keys, head size

TOKENS, HIDDEN = 16384, 2048  # in all, and of all heads together
LENGTHS = (1024, 3000, 4096, 16384)  # 3000 is off the grid of every tile
DECODING = tuple(
    (batch, 32, 8, 1, keys, 128) for keys in (4096, 12000, 32768) for batch in (1, 4, 16)
)


def usual_shape(kernels: Sequence[str], dtype: DType, counted: bool) -> Shape:
    """For racing these rungs, or for counting them in the simulator."""
    if DECODE.name in kernels:
        return (1, 4, 1, 1, 1024, 64) if counted else (1, 32, 8, 1, 8192, 128)
    if counted:
        return (1, 1, 1, 32, 256, 64) if dtype == FLOAT32 else (1, 1, 1, 128, 512, 64)
    return (4, 16, 16, 1024, 1024, 64) if dtype == FLOAT32 else (2, 16, 16, 4096, 4096, 128)


def rung_races(
    stages: Sequence[str], types: Sequence[DType], counted: bool
) -> list[tuple[AttentionProblem, tuple[str, ...]]]:
    """Those on CUDA cores in float32. The rest, and decoding, in the first 16-bit type."""
    rungs = [rung for rung in attention_ladder.LADDER if rung.stage in stages]
    half = [dtype for dtype in types if dtype in MMA.types][:1]
    fields = [
        *((t, [r for r in rungs if not r.tensor_cores]) for t in types if t == FLOAT32),
        *(
            (t, [r for r in rungs if r is FLASH or (r.tensor_cores and r is not DECODE)])
            for t in half
        ),
        *((t, [r for r in rungs if r in (MMA, DECODE)]) for t in half),
    ]
    named = ((dtype, tuple(rung.name for rung in field)) for dtype, field in fields if field)
    return [(AttentionProblem(usual_shape(names, t, counted), t), names) for t, names in named]


def library_races(types: Sequence[DType], large: bool) -> list[AttentionProblem]:
    """Forward, forward and backward, and decoding. A small card leaves out the longest."""
    lengths, halves = LENGTHS if large else LENGTHS[:-1], [t for t in types if t in MMA.types]
    problems: list[AttentionProblem] = []
    for kind, dtype, dim, layout, length in itertools.product(
        (AttentionProblem, Training), halves, (64, 128), ("full", "causal"), lengths
    ):
        heads = HIDDEN // dim
        problems.append(kind((TOKENS // length, heads, heads, length, length, dim), dtype, layout))
    return problems + [AttentionProblem(shape, dtype) for dtype in halves for shape in DECODING]
