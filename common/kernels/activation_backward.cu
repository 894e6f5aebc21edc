// The backward pass of SiLU and GELU: dx = dy f'(x), element by element.

#include "rows/pointwise.cuh"

#ifndef SLOPE
#define SLOPE silu_slope
#endif

// The slope of x sigmoid(u), where u is a function of x whose own slope is du.
__device__ inline float gated_slope(float x, float u, float du) {
  // From exp(-|u|), which cannot overflow, come both sigmoid(|u|) and 1 - sigmoid(|u|).
  const float e = __expf(-fabsf(u)), large = __fdividef(1.0f, 1.0f + e), small = e * large;
  const float gate = u < 0.0f ? small : large;
  return e == 0.0f ? gate : gate + x * du * large * small;  // x du may be infinite where e is 0
}

__device__ inline float silu_slope(float x) { return gated_slope(x, x, 1.0f); }

// See 2_gelu.cu for this form of it.
__device__ inline float tanh_gelu_slope(float x) {
  constexpr float kScale = 2 * 0.79788456f, kCubic = 0.044715f;
  return gated_slope(x, kScale * x * (1.0f + kCubic * x * x), kScale * (1.0f + 3 * kCubic * x * x));
}

// The normal distribution function, plus x times its density.
__device__ inline float gelu_slope(float x) {
  constexpr float kRootOfHalf = 0.70710678f, kPeakDensity = 0.39894228f;
  return 0.5f * (1.0f + erff(x * kRootOfHalf)) + x * kPeakDensity * __expf(-0.5f * x * x);
}

// A thread takes one vector, so all three arrays must start on 16-byte boundaries.
extern "C" __global__ void __launch_bounds__(kThreads)
    activation_backward(const Element* x, const Element* dy, Element* dx, size_t n) {
  const size_t first = (static_cast<size_t>(blockIdx.x) * kThreads + threadIdx.x) * kWidth;
  if (first + kWidth <= n) {
    const Vector<Element, kWidth> inputs = load_vector<kWidth>(x + first);
    Vector<Element, kWidth> values = load_vector<kWidth>(dy + first);
    for (int i = 0; i < kWidth; ++i) values[i] = float(values[i]) * SLOPE(inputs[i]);
    store_vector(dx + first, values);
  } else {  // the array may end inside a vector
    for (size_t i = first; i < n; ++i) dx[i] = float(dy[i]) * SLOPE(x[i]);
  }
}
