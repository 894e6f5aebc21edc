"""The problem that a lesson means when it names rungs, and perhaps a type and a shape."""

from collections.abc import Callable, Sequence

from kernelsteps.bench import counts
from kernelsteps.bench.run import SWEEP_LAYER, ladder_shape
from kernelsteps.bench.suites import attention, attention_jobs, gemm, scaled, w4a8, w4a16
from kernelsteps.measure.problem import Problem
from kernelsteps.ops.attention.heads import MAX_HEAD_DIM
from kernelsteps.ops.ladders import LADDERS, RACED
from kernelsteps.primitives.rung import Rung, find
from kernelsteps.quant.ggml import Q4_0
from kernelsteps.runtime import backends, dtypes
from kernelsteps.runtime.dtypes import FLOAT16, FLOAT32, DType

_LAYERS: dict[str, Callable[[tuple[int, ...], DType], Problem]] = {
    "w4a16": w4a16.W4A16Problem,
    "w4a8": w4a8.W4A8Problem,
    "quantized_gemm": scaled.ScaledProblem,
}


def usual_type(rung: Rung) -> DType:
    """float16, but for the rungs of steps 1 and 2, and those that do not take it."""
    early = rung.stage < "step3" and FLOAT32 in rung.types
    return FLOAT16 if FLOAT16 in rung.types and not early else next(iter(rung.types))


def _ladder(rung: Rung) -> str:
    return next(name for name, rungs in LADDERS.items() if rung in rungs)


def _sizes(caller: str, shape: object, count: int, names: str) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else ()
    if len(sizes) == count and all(isinstance(n, int) and n > 0 for n in sizes):
        return sizes
    raise ValueError(f"{caller}: shape is {shape!r}, but must be {names}")


def for_rungs(
    caller: str, kernels: Sequence[str], dtype: object, shape: object, counted: bool
) -> Problem:
    """For rungs of one ladder. Without a shape, one that suits counting, or else racing."""
    rungs = [find(caller, kernel, RACED) for kernel in kernels or [""]]
    ladder = _ladder(rungs[0])
    element = usual_type(rungs[0]) if dtype is None else dtypes.parse(caller, dtype)
    for rung in rungs:
        if _ladder(rung) != ladder:
            raise ValueError(
                f"{caller}: {rungs[0].name} and {rung.name} are of two ladders: take one"
            )
        if reason := rung.refuses_type(element):
            raise TypeError(f"{caller}: {reason}")

    if ladder == "attention":
        shape = attention_jobs.usual_shape(kernels, element, counted) if shape is None else shape
        sizes = _sizes(caller, shape, 6, f"six sizes: {attention.AXES}")
        if sizes[1] % sizes[2] or sizes[5] > MAX_HEAD_DIM:
            raise ValueError(
                f"{caller}: shape is {shape!r}, but the heads must be a multiple of K's, and the "
                f"head size at most {MAX_HEAD_DIM}"
            )
        return attention.AttentionProblem(sizes, element)
    if shape is None and ladder == "gemm":
        shape = counts.usual_shape(element) if counted else ladder_shape(backends.card())
    elif shape is None:
        shape = counts.LAYER_SHAPE if counted else (1, *SWEEP_LAYER)
    sizes = _sizes(caller, shape, 3, "three sizes, (M, N, K)")
    if ladder == "gemm":
        if element in dtypes.FP8:
            raise TypeError(
                f"{caller}: dtype is {element}, but the GEMM ladder is measured only in float32, "
                "float16, bfloat16 and int8"
            )
        return gemm.GemmProblem(sizes, element, gemm.usual_layout(element))
    if ladder != "quantized_gemm" and sizes[2] % Q4_0.block_size:
        raise ValueError(
            f"{caller}: shape is {shape!r}, but K must be a multiple of {Q4_0.block_size}"
        )
    return _LAYERS[ladder](sizes, element)
