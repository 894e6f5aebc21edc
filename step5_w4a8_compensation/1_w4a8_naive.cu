// W4A8, naive: one thread per element of y, with the formula spelled out.
//
// Both operands are codes, so a block's 32 products are summed as integers. But each weight's code
// is 8 too large, which adds 8 times the sum of the activations. That is taken off again.

#include "gemm/tensor_types.cuh"
#include "quant/blocks.cuh"

constexpr int kThreads = 32;
constexpr int kRows = kThreads, kTokens = 1;  // of W and of x, for one block of threads

extern "C" __global__ void w4a8_naive(const Q8_1* x, const Q4_0* W, const Output* bias, Output* y,
                                      int M, int N, int K) {
  const size_t row = blockIdx.x * kRows + threadIdx.x, token = blockIdx.y;
  if (row >= N) return;

  const int blocks = K / kBlockSize;
  float sum = bias ? float(bias[row]) : 0.0f;
  for (int b = 0; b < blocks; ++b) {
    const Q4_0 w = W[row * blocks + b];
    const Q8_1 a = x[token * blocks + b];
    int sumi = 0;
#pragma unroll
    for (int i = 0; i < kBlockSize; ++i) sumi += w.codes[i] * a.codes[i];
    sum += float(w.d) * (float(a.d) * sumi - 8 * a.sum());
  }
  y[token * N + row] = sum;
}
