// Scale integer sums by their row's factor, round halves to even, and keep them in Output's range.

#include "base/basics.cuh"

#ifndef OUTPUT
#define OUTPUT int8_t
#endif

constexpr int kThreads = 256;
constexpr double kMost = sizeof(OUTPUT) == 1 ? 127 : 2147483647;

// Matrices of M x N share the M factors. A double holds every sum exactly.
extern "C" __global__ void saturate(const int* sums, const float* factors, OUTPUT* y, size_t count,
                                    int M, int N) {
  const size_t i = static_cast<size_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (i >= count) return;
  const double value = rint(sums[i] * double(factors ? factors[i / N % M] : 1.0f));
  y[i] = isnan(value) ? 0 : int(fmin(fmax(value, -kMost - 1), kMost));
}
