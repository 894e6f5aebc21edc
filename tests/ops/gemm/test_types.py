"""Every DataType, and the limits of the sums of each."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps import DataType
from kernelsteps.measure.checker import expect
from kernelsteps.ops.gemm import tilings as gemm_tilings
from kernelsteps.ops.gemm.config import describing
from kernelsteps.runtime import dtypes
from tests.support import assert_equal, exact, normal, numpy_type, require, small_integers

INTEGERS = [DataType.I8, DataType.U8, DataType.I16, DataType.I32]
FP8 = [DataType.FP8_E4M3, DataType.FP8_E5M2]
FLOATS = [dtype for dtype in DataType if dtype not in INTEGERS]
M, N, K = 21, 24, 144


def torch_type(dtype):
    return getattr(torch, numpy_type(dtype).name)


def test_the_members_and_their_values():
    assert {dtype.name: dtype.value for dtype in DataType} == {
        "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
        "I8": "int8", "I16": "int16", "I32": "int32", "U8": "uint8",
        "FP8_E4M3": "fp8_e4m3", "FP8_E5M2": "fp8_e5m2",
    }  # fmt: skip
    assert list(ks.Layout.__members__) == ["ROW_MAJOR", "COLUMN_MAJOR", "ZN", "NZ"]
    assert list(ks.Architecture.__members__) == ["SM70", "SM75", "SM80", "SM90"]


@pytest.mark.parametrize("dtype", DataType)
def test_every_spelling_names_the_same_type(dtype):
    spellings = dtype, dtype.value, numpy_type(dtype), numpy_type(dtype).type, torch_type(dtype)
    assert {dtypes.parse("test", one).name for one in spellings} == {dtype.value}


def test_the_usual_result_holds_the_range_of_the_operands():
    largest = np.full((2, 64), 448, dtypes.FP8_E4M3.numpy)
    assert ks.matmul(largest, largest.T)[0, 0] == 64 * 448**2
    operation = ks.GemmOperation(2, 2, 32, dtype_a="bfloat16", dtype_b="bfloat16")
    large = np.full((2, 32), 1024, dtypes.BFLOAT16.numpy)
    assert operation.run(large, large.T)[0, 0] == 2**25


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_are_within_their_bound(dtype):
    a, b = (torch.tensor(normal((n, K), "float64", n)).to(torch_type(dtype)) for n in (M, N))
    result = ks.matmul(a, b, trans_b=True)
    assert result.dtype == (torch.bfloat16 if dtype in FP8 else a.dtype)
    c = result.flip(0)
    blended = expect(a, b.T, result.dtype, c, 0.3, -0.7)
    for expected, got in [
        (expect(a, b.T, result.dtype), result),
        (blended, ks.gemm(a, b, c, alpha=0.3, beta=-0.7, trans_b=True)),
    ]:
        verdict = expected.judge(got)
        assert verdict.passed, verdict.detail


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_give_int32_and_wrap_as_it_does(dtype):
    limits, rng = np.iinfo(dtype.value), np.random.default_rng(0)
    a, b = (rng.integers(limits.min, limits.max, (n, K), dtype.value, True) for n in (M, N))
    result = ks.matmul(a, b, trans_b=True)
    assert result.dtype == np.int32
    np.testing.assert_array_equal(result, a.astype(np.int32) @ b.T.astype(np.int32))
    expected = result * np.int32(3 - 2)
    ks.gemm(a, b, result, alpha=3, beta=-2, trans_b=True)
    np.testing.assert_array_equal(result, expected)


@settings(max_examples=15)
@given(st.sampled_from([DataType.F64, DataType.I16, DataType.FP8_E4M3]), *[st.integers(0, 70)] * 3)
def test_any_shape(dtype, m, n, k):
    a, b = small_integers((m, k), dtype), small_integers((n, k), dtype, 1)
    assert_equal(ks.matmul(a, b, trans_b=True), exact(a, b.T))


def test_float64_keeps_its_bits_in_sums_and_in_alpha():
    a, fine = np.zeros((2, 200)), 2.0**-50
    a[:, [0, 199]] = 1, fine
    assert (ks.matmul(a, np.ones_like(a), trans_b=True) == 1 + fine).all()
    assert (ks.gemm(np.eye(2), np.ones((2, 2)), alpha=1 + fine, trans_b=True) == 1 + fine).all()


@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize("arch", [None, ks.Architecture.SM80], ids=["best", "widened"])
def test_every_fp8_value_is_read_rightly(dtype, arch):
    a = np.zeros((256, 16), numpy_type(dtype))
    a[:, 0] = np.arange(256, dtype=np.uint8).view(a.dtype)
    result = ks.optimized_gemm(a, np.ones((8, 16), a.dtype), trans_b=True, arch=arch)
    assert_equal(result, a[:, [0] * 8].astype(np.float64))


@pytest.mark.parametrize("dtype", FP8)
def test_fp8_rows_that_tma_cannot_reach(dtype):
    a = np.ones((35, 100), numpy_type(dtype))
    assert_equal(ks.matmul(a, a[:24].T), np.full((35, 24), 100))


@pytest.mark.parametrize("place", [0, 2000, 4095])
def test_fp8_loses_at_most_the_small_terms_of_one_step(place):
    """The tensor cores keep 14 bits, so the 127 ones that share a step with 65,536 may be lost."""
    a = np.ones((8, 4096), numpy_type(DataType.FP8_E4M3))
    a[:, place] = 256
    result = ks.splitk_gemm(a, a, trans_b=True, dtype=DataType.F32)
    assert (result <= 69631).all()
    assert (result >= 69631 - 127).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", gemm_tilings.FP8, ids=str)
def test_every_fp8_tiling(tiling):
    dtype = dtypes.FP8_E4M3
    require("gemm_cluster", dtype)
    a, b = small_integers((336, 1168), dtype), small_integers((528, 1168), dtype, 1)
    config = describing(tiling, dtype)
    operation = ks.GemmOperation(336, 528, 1168, dtype_a=dtype, dtype_b=dtype, config=config)
    assert operation.kernel == "gemm_cluster"
    assert_equal(operation.run(a, b.T), exact(a, b.T))
