// The two 8-bit floats. E4M3 has four bits of exponent and reaches 448. E5M2 has five, and 57,344.

#pragma once

#include <cuda_fp16.h>

#include <base/basics.cuh>

// The upper byte of a float16.
struct E5M2 {
  uint8_t bits;

  __device__ operator float() const { return __ushort_as_half(bits << 8); }
};

// With a zero put before its exponent, it is a float16 that is 256 times too small. It has no
// infinity, and its largest pattern is NaN.
struct E4M3 {
  uint8_t bits;

  __device__ operator float() const {
    const int size = bits & 0x7f, sign = bits & 0x80;
    return 256 * float(__ushort_as_half(sign << 8 | (size == 0x7f ? 0x7e00 : size << 7)));
  }
};

template <typename T>
constexpr bool kIsFp8 = kSameType<T, E4M3> || kSameType<T, E5M2>;

__device__ inline E4M3 __ldg(const E4M3* value) { return {__ldg(&value->bits)}; }
__device__ inline E5M2 __ldg(const E5M2* value) { return {__ldg(&value->bits)}; }
