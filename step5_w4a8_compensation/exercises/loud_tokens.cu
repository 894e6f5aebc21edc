// An infinity from nowhere (find the bug).
//
// This kernel multiplies tokens in Q8_1 by weights in Q4_1, whose code q stands for `d * q + m`.
// The formula is right, and so are most of the results. But a few tokens have large activations.
// One line is to blame.
//
// To check it: kernelsteps check loud_tokens

#include "quant/blocks.cuh"

constexpr int kThreads = 32;  // a thread for each row, and the grid's y counts tokens

extern "C" __global__ void loud_tokens(const Q8_1* x, const Q4_1* W, float* y, int N, int K) {
  const size_t row = blockIdx.x * kThreads + threadIdx.x, token = blockIdx.y;
  if (row >= N) return;

  const int blocks = K / kBlockSize;
  float sum = 0.0f;
  for (int b = 0; b < blocks; ++b) {
    const Q4_1& w = W[row * blocks + b];
    const Q8_1& a = x[token * blocks + b];
    int sumi = 0;
    for (int i = 0; i < kBlockSize; ++i) sumi += w.codes[i] * a.codes[i];
    const float scale = float(w.d) * float(a.d);
    const float compensation = w.m * a.s;
    sum += scale * sumi + compensation;
  }
  y[token * N + row] = sum;
}
