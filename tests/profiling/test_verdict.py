"""The limit that a profile names, from a stored time or from an estimate."""

import dataclasses

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps.bench import stored
from kernelsteps.measure.results import Timing
from kernelsteps.ops.ladders import RACED
from kernelsteps.profiling import bottleneck
from kernelsteps.profiling.bottleneck import Unit
from kernelsteps.runtime.dtypes import FLOAT16, INT8
from tests.cli.test_commands import NAIVE
from tests.profiling.profiles import N, measured, small, timed, topics

pytestmark = pytest.mark.usefixtures("in_simulator")

# What the lessons say of each: its limit, and the advice that leads to the next rung.
LESSONS = {
    "gemm_naive": (Unit.L1, "coalescing"),
    "gemm_coalesced": (Unit.L1, "reuse"),
    "gemm_shared_tiles": (Unit.SHARED, "register tiles"),
    "gemm_register_tiles": (Unit.SHARED, "bank conflicts"),
    "gemm_vector_loads": (Unit.CUDA_CORES, "asynchronous copies"),
    "gemm_warp_tiles": (Unit.CUDA_CORES, "tensor cores"),
    "gemm_swizzled": (None, "asynchronous copies"),
    "gemm_persistent": (Unit.TENSOR_CORES, "roof"),
    "w4a16_naive": (Unit.L1, "coalescing"),
    "w4a16_warp": (Unit.ISSUE, "instructions"),
    "w4a16_mma": (Unit.GLOBAL, "fewer bytes"),
    "w4a8_naive": (Unit.L1, "coalescing"),
    "w4a8_mma": (Unit.GLOBAL, "fewer bytes"),
    "attention_naive": (Unit.L1, "coalescing"),
    "attention_mma": (None, "asynchronous copies"),
    "attention_cp_async": (Unit.SHARED, "register tiles"),
    "attention_decode": (Unit.GLOBAL, "fewer bytes"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("rung", LESSONS)
def test_the_verdict_on_the_stored_time_is_the_lessons(rung):
    found = measured(rung)
    assert (found.bottleneck.limit, topics(found)[0]) == LESSONS[rung]
    assert found.bound in found.verdict and "Estimated" not in repr(found)


@pytest.mark.thorough
@pytest.mark.parametrize("rung", [rung.name for rung in RACED if rung.name not in LESSONS])
def test_every_other_rung_gets_an_estimate_that_finds_a_small_problem_too_small(rung):
    found = ks.profile(rung, shape=(1, 2, 1, 70, 200, 64) if "attention" in rung else (9, 200, 256))
    assert found.seconds == found.estimate.seconds and found.time is None
    assert topics(found) in (["blocks"], ["size"])
    assert "Estimated time" in repr(found) and "Measured" not in repr(found)


def test_the_roof_is_the_peers_unless_a_rung_is_well_ahead():
    roof = stored.ceilings().roof
    assert (roof(FLOAT16).kernel, roof(INT8).kernel) == ("cuBLAS", "gemm_cluster")


def test_gemm_mma_is_blamed_for_its_conflicts_whether_or_not_it_also_waits():
    found = measured("gemm_mma")
    assert (found.bottleneck.busiest, topics(found)[0]) == (Unit.SHARED, "bank conflicts")


@pytest.mark.parametrize(("busy", "limit"), [(0.7, Unit.TENSOR_CORES), (0.4, Unit.L2)])
def test_l2_is_the_limit_only_where_no_other_unit_is_busy(busy, limit):
    assert bottleneck.of_time({Unit.L2: 0.9, Unit.TENSOR_CORES: busy}, 1.0, False).limit is limit


def test_no_kernel_is_said_to_reach_more_than_all_of_its_roofline():
    code = "__global__ void twice(float* x) { x[blockIdx.x * 256 + threadIdx.x] *= 3; }"
    found = ks.profile(ks.RawKernel(code, "twice"), (N // 256,), (256,), (np.ones(N, "f4"),))
    least = found.work.flops / (found.work.intensity * found.ceilings.bandwidth)
    for share, words in ((0.9, "90% of that"), (1.04, "all of that"), (1.5, "1.5 times that")):
        time = Timing(median=least / share, low=least / share, high=least / share)
        assert f"reaches {words}" in dataclasses.replace(found, time=time, estimate=None).markdown()


def test_a_share_above_the_whole_is_given_as_it_is():
    found = small("x[i] += 1;")
    assert "an estimated 130% of the full rate" in timed(found, 1.3).verdict
    assert "about 90% of the full rate" in timed(found, 0.9).verdict


@pytest.mark.thorough
def test_an_edit_changes_the_counts_and_the_time(edit):
    before = ks.profile("gemm_naive")
    edit(NAIVE, "kTile = 32", "kTile = 16")
    after = ks.profile("gemm_naive")
    assert after.seconds < 0.8 * before.seconds
    assert after.work.intensity > 1.5 * before.work.intensity
    assert "You have edited" in after.markdown() and "Measured on" not in after.markdown()
