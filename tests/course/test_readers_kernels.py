"""A reader's kernel in the place of a rung's name."""

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps.course import lesson, traced

CODE = """#include <cstdio>
template <int kWidth>
__global__ void mine(const float* A, const float* B, float* C, int N, int K) {
  const uint row = blockIdx.y, col = blockIdx.x * kWidth + threadIdx.x;
  float sum = 0;
  for (int k = 0; k < K; ++k) sum += A[row * K + k] * B[k * N + col];
  C[row * N + col] = sum;
}
int main() {}"""
MINE = ks.RawKernel(CODE, "mine<32>")
SHAPE = (32, 32, 32)


def launch(A, B, C):
    MINE((C.shape[1] // 32, len(C)), (32,), (A, B, C, C.shape[1], len(B)))


def simulate(kernel):
    x = np.ones((32, 32), np.float32)
    return kernel.simulate((1, 32), (32,), (x, x.copy(), x.copy(), 32, 32), shared_mem=2048)


def test_counts_in_each_form():
    report = simulate(MINE)
    table = lesson.counts("gemm_naive", launch, MINE, report, shape=SHAPE)
    assert [row[0] for row in table.rows] == ["gemm_naive", *["mine<32> (yours)"] * 3]
    assert table.rows[1] == table.rows[2] == table.rows[3]
    assert table.rows[1][2:4] == ["5,120", "128"]
    assert table.notes == ["mine<32> is counted as you launched it, and is not checked."]
    assert lesson.counts(MINE).title == "Counted on PTX in the simulator"
    assert lesson.counts(launch, shape=SHAPE).rows == table.rows[1:2]


def test_a_wrong_function_is_not_counted():
    with pytest.raises(AssertionError, match="Your kernel is wrong"):
        lesson.counts(lambda A, B, C: launch(B, A, C), shape=SHAPE)


def test_resources():
    kernel = ks.RawKernel(CODE, "mine<32>")
    before = lesson.resources("gemm_naive", kernel)
    assert (before.rows[1][:2], len(before.notes)) == (["mine<32> (yours)", "?"], 1)
    simulate(kernel)
    (row,) = lesson.resources(kernel).rows
    assert (row[1], int(row[2]) > 0, row[3]) == ("32", True, "2.0")
    with pytest.raises(TypeError, match="got a function, but needs a GEMM rung's name or a RawK"):
        lesson.resources(lambda A, B, C: None)


def test_pictures():
    report = simulate(MINE)
    assert repr(traced.source(MINE)) == repr(traced.source(report))
    assert traced.run(launch, shape=SHAPE).counters == report.counters
    assert traced.sectors(MINE, "sum +=")


@pytest.mark.parametrize("function", [lesson.counts, traced.banks, traced.run])
def test_refusals(function):
    with pytest.raises(ValueError, match="mine<8> has not been simulated yet"):
        function(ks.RawKernel(CODE, "mine<8>"))
    with pytest.raises(TypeError, match="got a float, but needs a rung's name"):
        function(3.0)
