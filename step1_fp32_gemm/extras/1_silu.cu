// SiLU: x times sigmoid(x), the activation of Llama and its relatives.
//
// Memory sets the speed only while the arithmetic stays short. __expf and __fdividef are the
// hardware's own approximations: a few instructions each, and good to the last few bits of a float.

#include "rows/pointwise.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    silu(const Element* x, Element* y, size_t n) {
  // Far to the left the exponential overflows, and dividing by infinity gives the right answer, 0.
  pointwise(x, y, n, [](float value) { return __fdividef(value, 1.0f + __expf(-value)); });
}
