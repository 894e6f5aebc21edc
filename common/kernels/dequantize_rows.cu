// The reverse of quantize_rows.cu. A block takes a row.

#include "base/element.cuh"
#include "base/vector.cuh"

#ifndef WIDTH  // 4, or 1 if that does not divide K
#define WIDTH 4
#endif

constexpr int kThreads = 256, kWidth = WIDTH;
using Values = Vector<Element, kWidth>;

extern "C" __global__ void dequantize_rows(const int8_t* __restrict__ codes, const float* scales,
                                           Values* __restrict__ y, size_t K) {
  const size_t start = blockIdx.x * K;
  const float step = scales[blockIdx.x] / 127;
  for (size_t k = threadIdx.x * kWidth; k < K; k += kThreads * kWidth) {
    const auto own = load_vector<kWidth>(codes + start + k);
    Values values;
    for (int i = 0; i < kWidth; ++i) values[i] = own[i] * step;
    y[(start + k) / kWidth] = values;
  }
}
