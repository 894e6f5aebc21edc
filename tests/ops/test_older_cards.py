"""Run the code of older cards here: the simulator and the driver both take their PTX."""

import contextvars
import dataclasses

import pytest

import kernelsteps as ks
from kernelsteps.measure import attention, scaled, w4a8, w4a16
from kernelsteps.ops.gemm_ladder import LADDER
from kernelsteps.runtime import call, cards, dtypes, simulator
from kernelsteps.runtime.kernel import from_course
from tests.ops.test_attention import inputs
from tests.ops.test_attention_backward import assert_right as assert_gradients_are_right
from tests.support import A100, T4, assert_equal, card, exact, small_integers


@pytest.fixture(params=[T4, A100], ids=lambda older: older.name)
def older(request, monkeypatch):
    if card().sm <= request.param.sm:
        pytest.skip(f"{card().name} is no newer")
    shared_bytes = min(card().shared_bytes, request.param.shared_bytes)
    older = dataclasses.replace(request.param, shared_bytes=shared_bytes)

    def as_ptx(*arguments):
        kernel = from_course(*arguments)
        assert f".target {older.architecture}" in kernel.ptx
        return dataclasses.replace(kernel, cubin=kernel.ptx.encode() + b"\0")

    monkeypatch.setattr(cards, "card", lambda index: older)
    monkeypatch.setattr(simulator, "_card", contextvars.ContextVar("card", default=older))
    monkeypatch.setattr(call, "from_course", as_ptx)
    return older


def test_every_rung_that_it_has(older):
    for rung in LADDER:
        for dtype in (dtype.name for dtype in rung.types if not rung.refuses(dtype, older)):
            a, b = small_integers((2, 150, 100), dtype), small_integers((100, 141), dtype, 1)
            assert_equal(ks.matmul(a, b, kernel=rung.name), exact(a, b))


@pytest.mark.parametrize(
    ("ladder", "kernel", "dtype"),
    [
        (w4a16, "w4a16_mma", dtypes.FLOAT16),
        (w4a8, "w4a8_mma", dtypes.FLOAT16),
        (attention, "attention_mma", dtypes.FLOAT16),
        (attention, "attention_decode", dtypes.FLOAT16),
        (scaled, "gemm_few_rows", dtypes.INT8),
    ],
)
def test_the_quantized_rungs_that_it_has(older, ladder, kernel, dtype):
    assert ladder.Problem((1, 1, 32), dtype).check(kernel).passed


@pytest.mark.parametrize("quant_type", ["w4a8", "w8a16"])
def test_scales_in_the_epilogue_of_its_own_gemm(older, quant_type):
    dtype = dtypes.INT8 if quant_type == "w4a8" else dtypes.FLOAT16
    assert scaled.Problem((150, 141, 100), dtype, quant_type).attempt(None).passed


def test_the_backward_pass_of_the_largest_head(older):
    assert_gradients_are_right(inputs(1, 1, 1, 9, 20, 256), causal=True)


def test_a_rung_that_it_lacks_writes_nothing(older):
    a, c = small_integers((8, 8), "float16"), small_integers((8, 8), "float16", 1)
    before = c.copy()
    with pytest.raises(ValueError, match=f"needs a Hopper card .*{older.name}"):
        ks.gemm(a, a, c, kernel="gemm_cluster")
    assert_equal(c, before)
