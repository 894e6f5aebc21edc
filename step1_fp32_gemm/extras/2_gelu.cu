// GELU: x times the chance that a standard normal variable is below x. BERT and GPT-2 use it.
//
// That chance has no closed form. The exact GELU takes it from the error function, and the other
// from a tanh that has nearly the same shape. A model needs the one that it was trained with.

#include "rows/pointwise.cuh"

#ifndef TANH
#define TANH false
#endif

__device__ float exact_gelu(float x) {
  constexpr float kRootOfHalf = 0.70710678f;
  return 0.5f * x * (1.0f + erff(x * kRootOfHalf));
}

// x (1 + tanh u) / 2 is x sigmoid(2u), which is shorter, and does not cancel when tanh u nears -1.
__device__ float tanh_gelu(float x) {
  constexpr float kRootOfTwoOverPi = 0.79788456f;
  const float u = kRootOfTwoOverPi * x * (1.0f + 0.044715f * x * x);
  return __fdividef(x, 1.0f + __expf(-2.0f * u));
}

extern "C" __global__ void __launch_bounds__(kThreads)
    gelu(const Element* x, Element* y, size_t n) {
  pointwise(x, y, n, [](float value) { return TANH ? tanh_gelu(value) : exact_gelu(value); });
}
