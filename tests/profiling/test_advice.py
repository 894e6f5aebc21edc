"""Each mistake in a kernel gets its advice, and a kernel without that mistake does not."""

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps.profiling.bottleneck import Unit
from tests.accuracy import edits
from tests.course import kernels
from tests.profiling.profiles import N, small, timed, topics

pytestmark = pytest.mark.usefixtures("in_simulator")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kernel", "variant", "topic"),
    [
        ("gemm_cp_async", "no overlap", "pipeline"),
        ("gemm_wgmma", "no overlap", "pipeline"),
        ("gemm_cp_async", "no swizzle", "bank conflicts"),
        ("gemm_cp_async", "spills for 4 blocks", "spills"),
        ("gemm_warp_tiles", "spills for 3 blocks", "spills"),
    ],
)
def test_a_broken_rung_is_told_what_broke_and_gets_no_stored_time(kernel, variant, topic):
    every = (*edits.FLOAT16_GEMM, *edits.FLOAT32_GEMM)
    before = ks.profile(kernel)
    with next(one for one in every if (one.kernel, one.variant) == (kernel, variant)).in_use():
        after = ks.profile(kernel)
    assert topics(after) == [topic] and topic not in topics(before)
    assert after.seconds > 1.1 * before.seconds
    assert "Measured on" in before.markdown() and "Measured on" not in after.markdown()


def test_too_few_blocks_are_named():
    found = ks.profile("gemm_warp_tiles", shape=(512, 512, 512))
    assert found.bound == "latency-bound" and "16 for 132 SMs" in found.advice[0].text


def test_conflicts_are_traced_to_their_line_and_padding_cures_them():
    def transposing(code):
        args = np.ones((2048, 2048), "f4"), np.zeros((2048, 2048), "f4"), 2048
        found = ks.profile(ks.RawKernel(code, "transpose"), (64, 64), (32, 32), args)
        assert not args[1].any()
        return found

    plain, padded = map(transposing, (kernels.TRANSPOSE, kernels.TRANSPOSE.replace("2];", "3];")))
    assert [number for number, _ in plain.advice[0].lines] == [6]
    assert "32 times" in plain.advice[0].text
    assert plain.bottleneck.limit is Unit.SHARED and padded.seconds < 0.8 * plain.seconds
    assert padded.bottleneck.busiest is Unit.GLOBAL and "bank conflicts" not in topics(padded)
    with pytest.raises(ValueError, match="no place on the roofline"):
        plain.plot()


@pytest.mark.parametrize("scale", ["", " * n + 1"])
def test_a_kernel_with_one_tile_is_not_told_to_load_ahead(scale):
    code = kernels.TRANSPOSE.replace("2];", "3];").replace("y];", f"y]{scale};")
    args = np.ones((2048, 2048), "f4"), np.zeros((2048, 2048), "f4"), 2048
    found = timed(ks.profile(ks.RawKernel(code, "transpose"), (64, 64), (32, 32), args), 0.4)
    assert (found.bound, topics(found)) == ("latency-bound", ["wide loads"])


def test_wide_loads_are_not_taken_for_scattered_ones():
    wide = small("x[i].x += x[i].w; x[i] = x[i];", threads=N // 4, head="float4* x")
    whole = small("float4 v = x[i]; x[i] = {v.w, v.z, v.y, v.x};", threads=N // 4, head="float4* x")
    assert "coalescing" in topics(timed(wide, 0.9)) and topics(whole) == ["fewer bytes"]
    assert whole.work.array_bytes == 2 * 4 * N  # read, and written back


@pytest.mark.parametrize(
    ("body", "topic"),
    [
        ("atomicAdd(x, 1.0f);", "atomics"),
        ("if (i % 32 == 0) for (int k = 0; k < 200; ++k) x[i] = x[i] * x[i] - 1;", "divergence"),
        (
            "float a[64]{}; for (int k = 0; k < 64; ++k) a[i * k % 64] += x[i]; x[i] = a[i % 7];",
            "local memory",
        ),
    ],
)
def test_a_mistake_gets_its_advice(body, topic):
    found = small(body)
    assert topic in topics(found) and topic in topics(timed(found, 1))
    assert topic not in topics(small("x[i] += 1;"))


def test_spills_are_named():
    body = """float a[64];
      _Pragma("unroll") for (int k = 0; k < 64; ++k) a[k] = ((volatile float*)x)[i];
      _Pragma("unroll") for (int k = 0; k < 64; ++k) ((volatile float*)x)[i] = a[63 - k];"""
    found = small(body, options=["--maxrregcount=24"])
    assert "spills" in topics(found) and "bytes spilled" in repr(found)
