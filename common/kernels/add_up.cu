// Each block adds up its share of the values, each times `factor`, always in the same order.

#include "base/reduce.cuh"

constexpr int kThreads = 256;

extern "C" __global__ void add_up(const float* __restrict__ x, float* sums, size_t count,
                                  float factor) {
  float sum = 0.0f;
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    sum += x[i] * factor;
  }
  sum = block_sum<kThreads>(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}
