"""Launches of the course's own rungs: as they are, with other tiles and depths, and edited."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import kernelsteps as ks
from kernelsteps.bench.suites.attention import AttentionProblem
from kernelsteps.bench.suites.gemm import GemmProblem, usual_layout
from kernelsteps.bench.suites.w4a8 import W4A8Problem
from kernelsteps.bench.suites.w4a16 import W4A16Problem
from kernelsteps.measure.problem import Problem
from kernelsteps.measure.trials import seeded
from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm.tilings import FP32, HopperTiling, Tiling
from kernelsteps.runtime import backends
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.dtypes import FLOAT16, FLOAT32, INT8, DType
from tests.accuracy import edits
from tests.accuracy.buffers import floats
from tests.accuracy.edits import Edit
from tests.accuracy.trial import Run, Trial


def _sizes(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _bytes_read(problem: Problem) -> int:
    """Those of all its arrays but the result."""
    if isinstance(problem, AttentionProblem):
        batch, heads, _, queries, _, dim = problem.shape
        return problem.array_bytes - batch * heads * queries * dim * problem.dtype.size
    wide = isinstance(problem, W4A8Problem) or problem.dtype == INT8
    m, n, _ = problem.shape
    return problem.array_bytes - m * n * (4 if wide else problem.dtype.size)


def _rung(problem: Problem, kernel: str, variant: str = "", **options: object) -> Trial:
    """`options` go to the operator. With `rung`, that stands in for the one of this name."""
    rung = options.pop("rung", kernel)

    def prepare() -> Run:
        with watching(skip=backends.backend() == "sim"):  # repacking steers nothing
            return functools.partial(problem.launcher(rung, seeded()), **options)

    mask = " causal" if problem.layout == "causal" else ""
    job = f"{problem.ladder} {problem.dtype.name} {_sizes(problem.shape)}{mask}"
    return Trial(job, kernel, variant, _bytes_read(problem), prepare)


def _deep(problem: Problem, kernel: str, stages: int) -> Trial:
    return _rung(problem, kernel, f"{stages} stages", stages=stages)


def _tiled(problem: Problem, kernel: str, tiling: Tiling) -> Trial:
    rung = replace(gemm_ladder.named("gemm", kernel), tilings=(tiling,))
    cluster = f", cluster {tiling.cluster}" if isinstance(tiling, HopperTiling) else ""
    return _rung(problem, kernel, f"tile {tiling.m}x{tiling.n}{cluster}", rung=rung)


def edited(problem: Problem, edit: Edit) -> Trial:
    """The rung's launch, from a copy of the course that has this edit."""
    plain = _rung(problem, edit.kernel, edit.variant)
    return replace(plain, prepare=lambda: edit.in_use()(plain.prepare()))


def gemm(dtype: DType, *shape: int) -> GemmProblem:
    """In the layout that every rung reads without a copy."""
    return GemmProblem(shape, dtype, usual_layout(dtype))


def _gemms() -> Iterator[Trial]:
    single, half = (gemm(dtype, 4096, 4096, 4096) for dtype in (FLOAT32, FLOAT16))
    for rung in gemm_ladder.LADDER:
        yield _rung(gemm(next(iter(rung.types)), 4096, 4096, 4096), rung.name)
    yield _rung(gemm(INT8, 4096, 4096, 4096), "gemm_cluster")
    for kernel, stages in (("cp_async", 2), ("cp_async", 4), ("wgmma", 2), ("warp_specialized", 2)):
        yield _deep(half, f"gemm_{kernel}", stages)
    yield _deep(half, "gemm_persistent", 3)
    for sizes in ((128, 256, 1), (128, 128, 2), (64, 64, 1)):
        yield _tiled(half, "gemm_cluster", HopperTiling(*sizes))
    yield _tiled(single, "gemm_fp32_pipelined", FP32[2])

    others = {
        gemm(FLOAT32, 1024, 1024, 1024): "coalesced shared_tiles register_tiles fp32_pipelined",
        gemm(FLOAT32, 2048, 2048, 2048): "shared_tiles register_tiles vector_loads warp_tiles",
        gemm(FLOAT16, 1024, 1024, 1024): "swizzled cp_async wgmma cluster",
        gemm(FLOAT16, 2048, 2048, 2048): "wmma cp_async persistent",
        gemm(FLOAT16, 256, 512, 8192): "mma cp_async warp_specialized",  # few blocks
        gemm(FLOAT16, 8192, 4096, 256): "cp_async wgmma cluster",  # mostly the epilogue
    }
    for problem, kernels in others.items():
        yield from (_rung(problem, f"gemm_{kernel}") for kernel in kernels.split())
    yield from (edited(gemm(FLOAT32, 2048, 2048, 2048), edit) for edit in edits.FLOAT32_GEMM)
    yield from (edited(half, edit) for edit in edits.FLOAT16_GEMM)


def _layers() -> Iterator[Trial]:
    for kind, simple in ((W4A16Problem, "warp"), (W4A8Problem, "dp4a")):
        by_tokens = {1: ("naive", simple, "mma"), 16: ("mma",), 512: ("mma", "wgmma")}
        for tokens, kernels in by_tokens.items():
            problem = kind((tokens, 4096, 4096), FLOAT16)
            yield from (_rung(problem, f"{problem.ladder}_{kernel}") for kernel in kernels)


def _attention() -> Iterator[Trial]:
    long = AttentionProblem((1, 16, 16, 4096, 4096, 128), FLOAT16)
    problems = {
        AttentionProblem((1, 8, 8, 1024, 1024, 64), FLOAT16): "naive tiled flash mma overlap",
        long: "mma cp_async wgmma overlap",
        AttentionProblem((1, 16, 16, 4096, 4096, 64), FLOAT16): "cp_async overlap",
        replace(long, layout="causal"): "cp_async wgmma overlap",
        AttentionProblem((1, 32, 8, 1, 8192, 128), FLOAT16): "decode cp_async",
        AttentionProblem((32, 32, 8, 1, 1024, 128), FLOAT16): "decode",
    }
    for problem, kernels in problems.items():
        yield from (_rung(problem, f"attention_{kernel}") for kernel in kernels.split())
    yield _deep(long, "attention_cp_async", 3)
    yield from (edited(long, edit) for edit in edits.ATTENTION)


def _on_rows(
    operator: Callable[..., object],
    kernel: str,
    dtype: str,
    rows: int,
    cols: int,
    /,
    **options: str,
) -> Trial:
    x = floats(rows * cols, dtype)

    def prepare() -> Run:
        weight = [floats(cols, dtype).make()] if operator is ks.rmsnorm else []
        return functools.partial(operator, x.make().view(rows, cols), *weight, **options)

    return Trial(f"{operator.__name__} {dtype} {rows}x{cols}", kernel, "", x.bytes_read, prepare)


def _small_operators() -> Iterator[Trial]:
    for shape, kernels in (((4096, 4096), "warp block"), ((64, 131072), "block cluster")):
        for kernel in (f"softmax_{team}" for team in kernels.split()):
            yield _on_rows(ks.softmax, kernel, "float32", *shape, kernel=kernel)
    for rows in (256, 8192):
        yield _on_rows(ks.rmsnorm, "rmsnorm", "float16", rows, 4096)
    yield _on_rows(ks.gelu, "gelu", "float16", 4096, 4096)
    yield _on_rows(ks.silu, "silu", "float32", 1024, 4096)


RUNGS = (*_gemms(), *_layers(), *_attention(), *_small_operators())
