// Round each row to 127ths of its largest magnitude. A block takes a row, and reads it twice.
//
// With a `mask`, outliers do not count towards that magnitude, and their columns become zeros.

#include "base/element.cuh"
#include "base/magnitude.cuh"
#include "base/reduce.cuh"
#include "base/vector.cuh"

#ifndef WIDTH  // 4, or 1 if that does not divide K
#define WIDTH 4
#endif

constexpr int kThreads = 256, kWidth = WIDTH;
constexpr float kSmallest = 1e-36f;  // below this, 127 / absmax could be infinite
using Codes = Vector<int8_t, kWidth>;

// Unless it is null, `first_bad` is lowered to the first row with a NaN or an infinity.
extern "C" __global__ void __launch_bounds__(kThreads)
    quantize_rows(const Element* __restrict__ x, Codes* codes, float* scales, size_t K,
                  const uint32_t* mask, float threshold, uint64_t* first_bad) {
  const size_t row = blockIdx.x;
  float absmax = 0.0f;
  for (size_t k = threadIdx.x * kWidth; k < K; k += kThreads * kWidth) {
    const auto values = load_vector<kWidth>(x + row * K + k);
    for (int i = 0; i < kWidth; ++i) {
      const float size = fabsf(values[i]);
      if (!mask || size < threshold) absmax = larger_magnitude(absmax, size);
    }
  }
  absmax = block_reduce<kThreads>(absmax, larger_magnitude);
  if (threadIdx.x == 0) {
    scales[row] = absmax;
    if (first_bad && !isfinite(absmax)) atomicMin(first_bad, row);
  }

  const float factor = absmax >= kSmallest ? 127.0f * (1.0f / absmax) : 0.0f;
  for (size_t k = threadIdx.x * kWidth; k < K; k += kThreads * kWidth) {
    const auto values = load_vector<kWidth>(x + row * K + k);
    const uint32_t outliers = mask ? mask[k / 32] >> k % 32 : 0;
    Codes own;
    for (int i = 0; i < kWidth; ++i) {
      own[i] = outliers >> i & 1 ? 0 : __float2int_rn(float(values[i]) * factor);
    }
    codes[(row * K + k) / kWidth] = own;
  }
}
