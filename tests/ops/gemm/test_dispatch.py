"""Which rung, and which tile, each card gets."""

import pytest

import kernelsteps as ks
from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm.dispatch import DispatchOptions
from kernelsteps.ops.gemm.ladder import named
from kernelsteps.ops.gemm.tilings import TilingProblem
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FP8_E4M3, INT8, UINT8
from tests.support import A100, H100, RTX5090, T4, V100, imagined_product


def choice(card, dtype, shape=(4096, 4096, 4096), **options):
    return gemm_dispatch.choose(
        "gemm", imagined_product(*shape, dtype), card, DispatchOptions(**options)
    )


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
        (H100, FP8_E4M3, "gemm_cluster"),
        (A100, FP8_E4M3, "gemm_cp_async"),
        (T4, BFLOAT16, "gemm_tunable"),
        (V100, INT8, "gemm_tunable"),
        (H100, FLOAT64, "gemm_tunable"),
        (H100, UINT8, "gemm_tunable"),
    ],
)
def test_the_best_rung_that_the_card_runs(card, dtype, rung):
    chosen = choice(card, dtype)
    assert (chosen.rung.name, chosen.parts) == (rung, 1)


@pytest.mark.parametrize(
    ("card", "arch", "rung"),
    [
        (H100, 70, "gemm_wmma"),
        (H100, 75, "gemm_swizzled"),
        (H100, 80, "gemm_cp_async"),
        (H100, 90, "gemm_cluster"),
        (RTX5090, 90, "gemm_cp_async"),
        (T4, 90, "gemm_swizzled"),
    ],
)
def test_arch_is_a_cap(card, arch, rung):
    assert choice(card, FLOAT16, arch=ks.Architecture(arch)).rung.name == rung


@pytest.mark.parametrize(
    ("shape", "rung"),
    [
        ((2048, 14336, 4096), "gemm_cluster"),
        ((2047, 14336, 4096), "gemm_any_shape"),
        ((1024, 4352, 4096), "gemm_any_shape"),
        ((16, 512, 16384), "gemm_any_shape"),
    ],
)
def test_hopper_has_a_plan_unless_whole_tiles_fill_its_waves(shape, rung):
    assert choice(H100, BFLOAT16, shape).rung.name == rung
    assert choice(H100, INT8, shape).rung.name == rung
    assert choice(H100, FP8_E4M3, shape).rung.name == "gemm_cluster"
    assert choice(H100, BFLOAT16, shape, config=ks.GemmConfig(stages=3)).rung.name == "gemm_cluster"


@pytest.mark.parametrize("card", [T4, A100, H100], ids=lambda card: card.name)
def test_a_small_result_of_a_long_sum_is_split(card):
    assert choice(card, FLOAT16, (128, 128, 65536)).parts > 1


def test_a_sum_too_long_for_a_plan_is_still_split():
    assert choice(H100, FLOAT16, (256, 256, 10_000_000)).parts > 8


@pytest.mark.parametrize(
    ("card", "dtype", "kernel", "text"),
    [
        (RTX5090, FLOAT16, "gemm_wgmma", r"needs a Hopper card \(SM90\), and RTX 5090 is SM120"),
        (T4, FLOAT16, "gemm_cp_async", "needs SM80 or later for float16, and T4 is SM75. Leave"),
        (T4, BFLOAT16, "gemm_mma", "needs SM80 or later for bfloat16"),
    ],
)
def test_what_a_card_cannot_run(card, dtype, kernel, text):
    with pytest.raises(ValueError, match=text):
        choice(card, dtype, rung=named("gemm", kernel))


def test_a_depth_is_followed_on_a_card_without_a_pipelined_rung():
    chosen = choice(T4, FLOAT16, config=ks.GemmConfig(stages=3))
    assert (chosen.rung.name, chosen.stages) == ("gemm_tunable", 3)


@pytest.mark.parametrize("kernel", ["gemm_fp32_pipelined", "gemm_cluster"])
def test_the_tile_keeps_most_sms_busy_at_any_size(kernel):
    for size in range(768, 9000, 64):
        work = TilingProblem(1, size, size, 2 * size, whole_lines=True)
        tiling = named("gemm", kernel).tiling(work, H100)
        paid_for = work.waves(tiling.m, tiling.n, 132) * 132 * tiling.m * tiling.n
        assert size * size / paid_for > 0.5, size


def test_rungs_in_order():
    assert ks.rungs("gemm")[0] == "gemm_naive"
    assert ks.rungs("gemm", dtype="int8")[:2] == ["gemm_int8", "gemm_cp_async"]
