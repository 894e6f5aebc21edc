// The largest magnitude of some values, in a way that cannot overlook a NaN.

#pragma once

// As integers, the bits of magnitudes keep their order, and a NaN is above all. fmaxf would drop
// it.
__device__ inline float larger_magnitude(float a, float b) {
  return __int_as_float(max(__float_as_int(a), __float_as_int(b)));
}
