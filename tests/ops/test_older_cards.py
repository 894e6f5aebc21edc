"""Run the code of older cards here: the simulator and the driver both take their PTX."""

import contextlib
import dataclasses

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps.bench.suites import attention, scaled, w4a8, w4a16
from kernelsteps.ops.gemm.ladder import LADDER
from kernelsteps.runtime import call, cards, dtypes, simulator
from kernelsteps.runtime.kernel import from_course
from tests.ops.attention.test_attention import inputs
from tests.ops.attention.test_backward import assert_right as assert_gradients_are_right
from tests.support import A100, T4, assert_equal, card, exact, kernel_names, small_integers


@pytest.fixture(params=[T4, A100], ids=lambda older: older.name)
def older(request):
    if card().sm <= request.param.sm:
        pytest.skip(f"{card().name} is no newer")
    shared_bytes = min(card().shared_bytes, request.param.shared_bytes)
    older = dataclasses.replace(request.param, shared_bytes=shared_bytes)
    dispatching_as = simulator.dispatching_as if ks.backend() == "sim" else driver_posing_as
    with dispatching_as(older), call.watching() as launches:
        yield older
    assert all(f".target {older.architecture}" in launch.kernel.ptx for launch in launches)


@contextlib.contextmanager
def driver_posing_as(older):
    """A stand-in for an older card's driver. The real one is given PTX, and compiles that."""

    def as_ptx(*arguments):
        kernel = from_course(*arguments)
        return dataclasses.replace(kernel, cubin=kernel.ptx.encode() + b"\0")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cards, "card", lambda index: older)
        patch.setattr(call, "from_course", as_ptx)
        yield


@pytest.mark.thorough
def test_every_rung_that_it_has(older):
    for rung in LADDER:
        for dtype in (dtype.name for dtype in rung.types if not rung.refuses(dtype, older)):
            a, b = small_integers((2, 150, 100), dtype), small_integers((100, 141), dtype, 1)
            assert_equal(ks.matmul(a, b, kernel=rung.name), exact(a, b))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("problem", "kernel", "dtype"),
    [
        (w4a16.W4A16Problem, "w4a16_mma", dtypes.FLOAT16),
        (w4a8.W4A8Problem, "w4a8_mma", dtypes.FLOAT16),
        (attention.AttentionProblem, "attention_mma", dtypes.FLOAT16),
        (attention.AttentionProblem, "attention_decode", dtypes.FLOAT16),
        (scaled.ScaledProblem, "gemm_few_rows", dtypes.INT8),
    ],
)
def test_the_quantized_rungs_that_it_has(older, problem, kernel, dtype):
    assert problem((1, 1, 32), dtype).check(kernel).passed


@pytest.mark.thorough
@pytest.mark.parametrize("quant_type", ["w4a8", "w8a16"])
def test_scales_in_the_epilogue_of_its_own_gemm(older, quant_type):
    dtype = dtypes.INT8 if quant_type == "w4a8" else dtypes.FLOAT16
    assert scaled.ScaledProblem((150, 141, 100), dtype, quant_type).attempt(None).passed


@pytest.mark.thorough
def test_the_operator_interface(older):
    a, b = small_integers((19, 24), "float16"), small_integers((24, 24), "float16", 1)
    with call.watching() as launches:
        fused = ks.gemm_with_bias(a, b, b[0], activation="relu")
        assert_equal(fused, np.maximum(exact(a, b) + b[0], 0))
        assert_equal(ks.grouped_gemm([(19, 24, 24)], [a], [b])[0], exact(a, b))
        assert_equal(ks.conv2d(a[..., None, None], b.T[..., None, None])[..., 0, 0], exact(a, b))
        assert_equal(ks.gemv(a, b[0], kernel="gemv_rows"), exact(a, b[0]))
    assert {"grouped_gemm", "conv2d", "gemv_rows"} <= set(kernel_names(launches))


def test_a_type_that_its_tensor_cores_lack(older):
    a = small_integers((24, 32), "bfloat16" if older.sm < 80 else "fp8_e4m3")
    assert_equal(ks.matmul(a, a.T), exact(a, a.T))


def test_a_config_that_needs_a_newer_card_is_refused(older):
    for config in (ks.GemmConfig(cluster_size=2), ks.GemmConfig((128, 256), stages=4)):
        assert older.name in ks.GemmOperation(64, 64, 64, config=config).refusal


@pytest.mark.thorough
def test_the_backward_pass_of_the_largest_head(older):
    assert_gradients_are_right(inputs(1, 1, 1, 9, 20, 256), causal=True)


def test_a_rung_that_it_lacks_writes_nothing(older):
    a, c = small_integers((8, 8), "float16"), small_integers((8, 8), "float16", 1)
    before = c.copy()
    with pytest.raises(ValueError, match=f"needs a Hopper card .*{older.name}"):
        ks.gemm(a, a, c, kernel="gemm_cluster")
    assert_equal(c, before)
