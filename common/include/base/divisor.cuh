// Division by a number that the host knows, as a multiplication by its reciprocal.
//
// A GPU has no instruction that divides integers, and the usual routine takes some twenty in a row.

#pragma once

#include <base/basics.cuh>

struct Divisor {
  uint32_t value;
  uint32_t reciprocal;  // 2^shift / value, rounded up
  uint32_t shift;

  // This is exact for any n below 2^31.
  __device__ uint32_t quotient(uint32_t n) const { return uint64_t(n) * reciprocal >> shift; }
  __device__ uint32_t remainder(uint32_t n) const { return n - quotient(n) * value; }
};
