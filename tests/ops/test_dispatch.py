"""Which rung, and which tile, each card gets."""

import pytest

import kernelsteps as ks
from kernelsteps.ops.gemm_ladder import choose, named
from kernelsteps.ops.gemm_tilings import Workload
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8
from tests.support import A100, H100, RTX5090, T4, V100


@pytest.mark.parametrize(
    ("card", "dtype", "rung"),
    [
        (V100, FLOAT32, "gemm_warp_tiles"),
        (V100, FLOAT16, "gemm_wmma"),
        (T4, FLOAT16, "gemm_swizzled"),
        (T4, INT8, "gemm_int8"),
        (A100, FLOAT32, "gemm_fp32_pipelined"),
        (A100, BFLOAT16, "gemm_cp_async"),
        (H100, FLOAT32, "gemm_fp32_pipelined"),
        (H100, FLOAT16, "gemm_cluster"),
        (H100, INT8, "gemm_cluster"),
        (RTX5090, FLOAT16, "gemm_cp_async"),
        (RTX5090, INT8, "gemm_cp_async"),
    ],
)
def test_the_best_rung_that_the_card_runs(card, dtype, rung):
    assert choose("gemm", dtype, card).name == rung


@pytest.mark.parametrize(
    ("card", "dtype", "kernel", "text"),
    [
        (RTX5090, FLOAT16, "gemm_wgmma", r"needs a Hopper card \(SM90\), and RTX 5090 is SM120"),
        (T4, FLOAT16, "gemm_cp_async", "needs SM80 or later for float16, and T4 is SM75. Leave"),
        (T4, BFLOAT16, "gemm_mma", "needs SM80 or later for bfloat16"),
        (T4, BFLOAT16, None, "convert the arrays to float32, float16 or int8"),
        (V100, INT8, None, "convert the arrays to float32 or float16"),
    ],
)
def test_what_a_card_cannot_run(card, dtype, kernel, text):
    with pytest.raises(ValueError, match=text):
        choose("gemm", dtype, card, kernel and named("gemm", kernel))


def test_a_depth_needs_a_card_with_a_pipeline():
    with pytest.raises(ValueError, match="leave `stages` out"):
        choose("gemm", FLOAT16, T4, pipelined=True)


@pytest.mark.parametrize("kernel", ["gemm_fp32_pipelined", "gemm_cluster"])
def test_the_tile_keeps_most_sms_busy_at_any_size(kernel):
    for size in range(768, 9000, 64):
        work = Workload(1, size, size, 2 * size, whole_lines=True)
        tiling = named("gemm", kernel).tiling(work, H100)
        paid_for = work.waves(tiling.m, tiling.n, 132) * 132 * tiling.m * tiling.n
        assert size * size / paid_for > 0.5, size


def test_rungs_in_order():
    assert ks.rungs("gemm")[0] == "gemm_naive"
    assert ks.rungs("gemm", dtype="int8")[:2] == ["gemm_int8", "gemm_cp_async"]
