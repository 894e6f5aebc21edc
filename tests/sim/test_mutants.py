"""A real rung with one line broken gets the right diagnosis."""

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps.bench import counts
from kernelsteps.bench.suites import gemm
from kernelsteps.ops.gemm.ladder import named

BOUNDS, RACE, UNWRITTEN = "access out of bounds", "data race", "read of unwritten shared memory"
EARLY, DIVERGENT = "asynchronous data used before its wait", "divergent barrier"
UNSET, FENCE, PREVIOUS = "use of an unset value", "missing fence", "race with the previous kernel"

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
    (
        RACE,
        "gemm_cluster",
        "gemm/outbox.cuh",
        "fence_for_tma();",
        "if (threadIdx.x == 0) fence_for_tma();",
    ),
    (RACE, "gemm_cluster", "gemm/outbox.cuh", "tma_store_wait<0>()", "tma_store_wait<1>()"),
    (RACE, "gemm_naive", "", "C[row * N + col]", "C[row + col]"),
    (UNSET, "gemm_naive", "", "sum = 0.0f;", "sum;"),
    (UNSET, "gemm_mma", "", " = {};", ";"),
    (UNSET, "gemm_register_tiles", "", " = {};", ";"),
    (FENCE, "gemm_wgmma", "", "publish_mbarriers();", ""),
    (FENCE, "gemm_wgmma", "gemm/hopper_tiles.cuh", "wgmma_begin();", ""),
    (FENCE, "gemm_persistent", "", "publish_mbarriers();", ""),
    (FENCE, "gemm_cluster", "", "publish_mbarriers();", ""),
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


def ones(*shape):
    return np.ones(shape, np.float16)


def attention(kernel, queries=70, **options):
    return lambda: ks.flash_attention(
        ones(queries, 64), *ones(2, 300, 64), kernel=kernel, **options
    )


def two_products():
    """The second reads what the first has written, in a call of its own."""
    ks.matmul(ks.matmul(ones(64, 64), ones(64, 64)), ones(64, 64), kernel="gemm_cluster")


WAIT, SUM_PARTS = "wait_for_previous_kernel();", "step2_tiled/extras/2_sum_parts.cu"
# The call; the file that is edited; old text; new text.
OTHER_MUTANTS = [
    (PREVIOUS, lambda: ks.splitk_gemm(ones(8, 512), ones(512, 8), split_k=4), SUM_PARTS, WAIT, ""),
    (
        PREVIOUS,
        lambda: ks.splitk_gemm(ones(8, 512), ones(512, 8), split_k=4),
        SUM_PARTS,
        "first[part * apart]",
        "__ldg(first + part * apart)",
    ),
    (PREVIOUS, two_products, "step7_pipeline/2_hopper/4_gemm_cluster.cu", WAIT, ""),
    (
        PREVIOUS,
        attention("attention_decode", 1),
        "step6_flash_attention/4_merge_parts.cu",
        WAIT,
        "",
    ),
    (
        RACE,
        attention("attention_wgmma", kv_lengths=np.int32([77])),
        "common/include/attention/attention_ring.cuh",
        "__syncwarp();\n    if (lane_index() == 0) shared.v_full",
        "if (lane_index() == 0) shared.v_full",
    ),
    (
        FENCE,
        attention("attention_wgmma"),
        "common/include/attention/head_boxes.cuh",
        "wgmma_begin();",
        "",
    ),
    (
        RACE,
        lambda: ks.softmax(ones(1, 4096), kernel="softmax_cluster"),
        "step7_pipeline/4_fast_attention/4_softmax_cluster.cu",
        "cluster_sync_memory();",
        "cluster_sync();",
    ),
    (
        UNSET,
        lambda: ks.softmax(ones(1, 20), kernel="softmax_warp"),
        "step1_fp32_gemm/6_softmax_warp.cu",
        "row >= rows",
        "row >= rows || lane >= cols",
    ),
    (
        RACE,
        lambda: ks.spmm_coo(*np.zeros((2, 999), np.int32), ones(999), (1, 1), ones(1, 8)),
        "step5_w4a8_compensation/extras/7_spmm_coo.cu",
        "atomicAdd(&sums[row * N + n], sum * scale)",
        "sums[row * N + n] += sum * scale",
    ),
]


@pytest.mark.thorough
@pytest.mark.parametrize(("expected", "call", "file", "old", "new"), OTHER_MUTANTS)
def test_mutant_of_another_operator(edit, expected, call, file, old, new):
    with ks.use_backend("sim"):
        call()
        edit(file, old, new)
        with pytest.raises(ks.KernelError) as caught:
            call()
    assert caught.value.diagnosis == expected, str(caught.value)
