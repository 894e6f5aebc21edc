"""The checker passes honest rounding, and fails each of the usual faults."""

import pytest
import torch

from kernelsteps.bench import counts
from kernelsteps.bench.suites import gemm, scaled, w4a8, w4a16
from kernelsteps.measure import attention_reference, checker
from kernelsteps.measure.checker import expect, poisoned
from kernelsteps.runtime.dtypes import FLOAT16, FLOAT32, INT8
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


@pytest.mark.thorough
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
    problem = gemm.GemmProblem((64, 64, 64), dtype, "NN")
    assert problem.check(kernel).passed
    edit(file, old, new)
    assert not problem.check(kernel).passed
    measure = counts.survey if simulated() else gemm.GemmProblem.race
    (entry,) = measure(problem, [kernel]).entries
    assert (entry.status, entry.seconds, entry.counts) == ("wrong", None, None)


def expectations():
    """One of each kind, on ragged shapes."""
    generator = torch.Generator().manual_seed(0)
    a, b = operands(torch.float16, 50)
    x, w = w4a16.W4A16Problem((21, 37, 96), FLOAT16).stand_ins(generator)
    blocks, _ = w4a8.W4A8Problem((21, 37, 96), FLOAT16).stand_ins(generator)
    bias = torch.randn(40, generator=generator)
    q, k, v = (
        torch.randn(2, *size, 8, generator=generator) for size in ((4, 35), (2, 29), (2, 29))
    )
    return [
        expect(a, torch.stack([b, -b]), a.dtype, bias, 2, -3),
        w4a16.expect(x, w4a16.reference_weights(w.data), bias[:37]),
        w4a8.expect(blocks.data, w.data, torch.float32, bias[:37]),
        scaled.ScaledProblem((21, 37, 96), INT8).inputs(generator).expect(torch.float16),
        *(attention_reference.expect(q, k, v, causal) for causal in (False, True, "top_left")),
    ]


@pytest.mark.parametrize("at_once", [500, 3500])
def test_references_in_pieces_are_those_made_at_once(monkeypatch, at_once):
    whole = expectations()
    monkeypatch.setattr(checker, "ELEMENTS_AT_ONCE", at_once)
    for pieces, right in zip(expectations(), whole, strict=True):
        torch.testing.assert_close(pieces.exact, right.exact, rtol=0, atol=1e-11)
        torch.testing.assert_close(pieces.bound, right.bound, rtol=1e-11, atol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_gradients_in_pieces_are_autograds(monkeypatch, causal):
    monkeypatch.setattr(checker, "ELEMENTS_AT_ONCE", 100)
    q, k, v, d_o = torch.randn(4, 1, 23, 8, dtype=torch.float64)
    tracked = [x.requires_grad_() for x in (q, k, v)]
    o = torch.nn.functional.scaled_dot_product_attention(*tracked, is_causal=causal)
    found = attention_reference.gradients(q[0], k[0], v[0], d_o[0], causal)
    torch.testing.assert_close(found, [x[0] for x in torch.autograd.grad(o, tracked, d_o)])


@pytest.mark.parametrize("at_once", [4, 20, 80, 1000])
def test_a_result_judged_in_pieces_has_its_worst_element_named(monkeypatch, at_once):
    monkeypatch.setattr(checker, "ELEMENTS_AT_ONCE", at_once)
    result = torch.zeros(7, 5, 3).permute(2, 1, 0)
    result[0, 0, 1], result[2, 3, 5], result[2, 4, 6] = 2, 9, 3
    verdict = checker.Expectation(torch.zeros(3, 5, 7), torch.tensor(1.0)).judge(result)
    assert (verdict.wrong, verdict.worst) == (3, 9)
    assert "at (2, 3, 5) it gave 9" in verdict.detail
