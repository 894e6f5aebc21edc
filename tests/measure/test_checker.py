"""The checker passes honest rounding, and fails each of the usual faults."""

import pytest
import torch

from kernelsteps.measure import counts, gemm
from kernelsteps.measure.checker import expect, poisoned
from kernelsteps.runtime.dtypes import FLOAT16, FLOAT32
from tests.support import simulated


def operands(dtype, k=512):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size, generator=generator).to(dtype) for size in ((48, k), (k, 40))]


def running_sum(a, b, dtype, step=1):
    total = torch.zeros(len(a), b.shape[1], dtype=dtype)
    for k in range(0, len(b), step):
        total += (a[:, k : k + step].float() @ b[k : k + step].float()).to(dtype)
    return total


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("k", [1, 19, 4096])
def test_float32_sums_pass(dtype, k):
    for a, b in (operands(dtype, k), map(torch.abs, operands(dtype, k))):
        assert expect(a, b, dtype).judge(running_sum(a, b, torch.float32).to(dtype)).passed


@pytest.mark.parametrize("k", [19, 512, 4096])
def test_tf32_is_not_float32(k):
    a, b = operands(torch.float32, k)
    tf32 = [((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for x in (a, b)]
    assert not expect(a, b, torch.float32).judge(tf32[0] @ tf32[1]).passed


def test_float16_sums_fail():
    a, b = operands(torch.float16)
    assert not expect(a, b, torch.float16).judge(running_sum(a, b, torch.float16, 16)).passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_dropped_term_fails(dtype):
    a, b = operands(dtype, 4096)
    assert not expect(a, b, dtype).judge((a[:, 1:].float() @ b[1:].float()).to(dtype)).passed


@pytest.mark.parametrize("wrong", [float("nan"), float("inf"), 0.0])
def test_one_bad_element_fails_and_is_found(wrong):
    a, b = operands(torch.float32)
    result = a @ b
    result[7, 9] = wrong
    verdict = expect(a, b, torch.float32).judge(result)
    assert verdict.wrong == 1
    assert "at (7, 9)" in verdict.detail


def test_integers_are_exact():
    a, b = (x.mul(30).clamp(-128, 127).to(torch.int8) for x in operands(torch.float32))
    expected, result = expect(a, b, torch.int32), a.int() @ b.int()
    assert expected.judge(result).passed
    result[0, 0] += 1
    assert expected.judge(result).wrong == 1
    assert expected.judge(poisoned((48, 40), torch.int32, "cpu")).wrong == 48 * 40
    assert "the shape is" in expected.judge(result.T).detail


def test_beta_zero_ignores_a_poisoned_c():
    a, b = operands(torch.float32)
    assert expect(a, b, a.dtype, poisoned((48, 40), a.dtype, "cpu"), 2, 0).judge(2 * a @ b).passed


@pytest.mark.parametrize(
    ("kernel", "dtype", "file", "old", "new"),
    [
        ("gemm_naive", FLOAT32, "step1_fp32_gemm/4_gemm_naive.cu", "k < K;", "k < K / 2 * 2;"),
        ("gemm_naive", FLOAT32, "step1_fp32_gemm/4_gemm_naive.cu", "row >= M", "row >= M - 1"),
        ("gemm_naive", FLOAT32, "step1_fp32_gemm/4_gemm_naive.cu", "beta == 0.0f", "false"),
        ("gemm_naive", FLOAT32, "step1_fp32_gemm/4_gemm_naive.cu", "beta * c;", "c;"),
        ("gemm_wmma", FLOAT16, "step3_tensor_core/1_gemm_wmma.cu", "row_major);", "col_major);"),
    ],
)
def test_a_broken_kernel_fails(edit, kernel, dtype, file, old, new):
    assert gemm.check(kernel, dtype).passed
    edit(file, old, new)
    assert not gemm.check(kernel, dtype).passed
    measure = counts.survey if simulated() else gemm.race
    (entry,) = measure(gemm.Problem((64, 64, 64), dtype, "NN"), [kernel]).entries
    assert (entry.status, entry.seconds, entry.counts) == ("wrong", None, None)
