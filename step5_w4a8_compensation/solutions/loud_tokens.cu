// The product of two float16s is a float16, whatever it is assigned to. So m * s can overflow when
// both are in range, and s can have overflowed already. Converting first cures the one, and a.sum()
// the other.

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
    const float compensation = float(w.m) * a.sum();
    sum += scale * sumi + compensation;
  }
  y[token * N + row] = sum;
}
