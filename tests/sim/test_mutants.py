"""A real rung with one line broken gets the right diagnosis."""

import pytest

import kernelsteps as ks
from kernelsteps.bench import counts
from kernelsteps.bench.suites import gemm
from kernelsteps.ops.gemm.ladder import named

BOUNDS, RACE, UNWRITTEN = "access out of bounds", "data race", "read of unwritten shared memory"
EARLY, DIVERGENT = "asynchronous data used before its wait", "divergent barrier"

# The rung; the header that is edited, if it is not the rung's own file; old text; new text.
MUTANTS = [
    (BOUNDS, "gemm_naive", "", "row >= M || col >= N", "col >= N"),
    (BOUNDS, "gemm_coalesced", "", "k < K;", "k <= K;"),
    (BOUNDS, "gemm_shared_tiles", "", "row < M && k0 + x < K", "k0 + x < K"),
    (RACE, "gemm_shared_tiles", "", "__syncthreads();  // nobody reads", "//"),
    (RACE, "gemm_shared_tiles", "", "__syncthreads();  // nobody overwrites", "//"),
    (
        DIVERGENT,
        "gemm_shared_tiles",
        "",
        "__syncthreads();  // nobody reads",
        "if (row < M) __syncthreads(); //",
    ),
    (
        UNWRITTEN,
        "gemm_shared_tiles",
        "",
        "float sum = 0.0f;",
        "if (row >= M) return; float sum = 0;",
    ),
    (RACE, "gemm_register_tiles", "", "__syncthreads();", ""),
    ("misaligned access", "gemm_vector_loads", "", "[kTileM + kPad]", "[kTileM + 1]"),
    (RACE, "gemm_warp_tiles", "", "k0 / kTileK % 2", "0"),
    (RACE, "gemm_wmma", "", "__syncthreads();", ""),
    (RACE, "gemm_swizzled", "", "__syncthreads();", ""),
    (EARLY, "gemm_cp_async", "", "cp_async_wait<kStages - 2>", "cp_async_wait<kStages - 1>"),
    (EARLY, "gemm_cp_async", "", "cp_async_commit();", ""),
    (RACE, "gemm_cp_async", "", "__syncthreads();", ""),
    (EARLY, "gemm_fp32_pipelined", "", "cp_async_wait<kStages - 2>", "cp_async_wait<kStages>"),
    (EARLY, "gemm_wgmma", "", "wgmma_finish(acc);", ""),
    (EARLY, "gemm_warp_specialized", "", "shared.full[ring.slot].wait(ring.phase);", ""),
    (
        "deadlock",
        "gemm_warp_specialized",
        "",
        "full[ring.slot].wait(ring.phase)",
        "full[ring.slot].wait(0)",
    ),
    (EARLY, "gemm_warp_specialized", "", "wgmma_finish(acc);", ""),
    (RACE, "gemm_warp_specialized", "", "wgmma_wait<1>();", ""),
    (
        RACE,
        "gemm_warp_specialized",
        "",
        "k0 > 0 && lane == 0) shared.empty[previous]",
        "lane == 0) shared.empty[ring.slot]",
    ),
    ("deadlock", "gemm_warp_specialized", "", "init(kConsumerWarps)", "init(kConsumerWarps / 2)"),
    (RACE, "gemm_warp_specialized", "", "__syncthreads();", ""),
    ("deadlock", "gemm_warp_specialized", "", "wait(ring.phase ^ 1)", "wait(ring.phase)"),
    (
        "deadlock",
        "gemm_warp_specialized",
        "",
        "expecting(sizeof(Tiles))",
        "expecting(2 * sizeof(Tiles))",
    ),
    ("deadlock", "gemm_persistent", "", "init(kConsumerWarps)", "init(kConsumerWarps + 1)"),
    (RACE, "gemm_cluster", "", "cluster_sync();  // the other block's", "//"),
    (RACE, "gemm_cluster", "", "cluster_sync();  // a block may not", "//"),
    (RACE, "gemm_cluster", "gemm/outbox.cuh", "tma_store_wait<1>()", "tma_store_wait<2>()"),
    (RACE, "gemm_cluster", "gemm/outbox.cuh", "fence_for_tma();", ""),
]


@pytest.mark.thorough
@pytest.mark.parametrize(("expected", "kernel", "header", "old", "new"), MUTANTS)
def test_mutant(edit, expected, kernel, header, old, new):
    rung = named("test", kernel)
    dtype, file = next(iter(rung.types)), f"common/include/{header}" if header else rung.file
    edit(file, old, new)
    problem = gemm.GemmProblem(counts.usual_shape(dtype), dtype, gemm.usual_layout(dtype))
    with pytest.raises(ks.KernelError) as caught, ks.use_backend("sim"):
        problem.check(kernel)
        counts.count(problem, kernel)
    assert caught.value.diagnosis == expected, str(caught.value)
    assert rung.file.rpartition("/")[2] in str(caught.value)
