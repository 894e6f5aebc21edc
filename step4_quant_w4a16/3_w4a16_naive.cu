// W4A16, naive: one thread per element of y = x * W^T + bias, decoding weights as it goes.
//
// x is M x K, with a row for each token. W is N x K, in blocks. The weights are never stored as
// floats, so memory delivers 4.5 bits for each in place of 16.

#include "base/element.cuh"
#include "quant/blocks.cuh"

constexpr int kThreads = 32;
constexpr int kRows = kThreads, kTokens = 1;  // of W and of x, for one block of threads

extern "C" __global__ void w4a16_naive(const Element* x, const Block* W, const Element* bias,
                                       Element* y, int M, int N, int K) {
  const size_t row = blockIdx.x * kRows + threadIdx.x, token = blockIdx.y;
  if (row >= N) return;

  float sum = bias ? float(bias[row]) : 0.0f;
  for (int k0 = 0; k0 < K; k0 += kBlockSize) {
    const Block block = W[(row * K + k0) / kBlockSize];
#pragma unroll
    for (int i = 0; i < kBlockSize; ++i) sum += block.weight(i) * float(x[token * K + k0 + i]);
  }
  y[token * N + row] = sum;
}
