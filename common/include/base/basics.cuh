// Names that nearly every kernel needs.

#pragma once

#include <base/integers.cuh>

constexpr int kWarpSize = 32;

template <typename T, typename U>
constexpr bool kSameType = false;
template <typename T>
constexpr bool kSameType<T, T> = true;

template <bool kFirst, typename T, typename U>
struct Choice {
  using Type = T;
};
template <typename T, typename U>
struct Choice<false, T, U> {
  using Type = U;
};
// The type T if kFirst, or else U.
template <bool kFirst, typename T, typename U>
using Either = typename Choice<kFirst, T, U>::Type;

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// This thread's place in its warp, in a block of one dimension.
__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }

// This warp's place in the block. Taking lane 0's answer tells the compiler that all lanes agree,
// so whatever follows from it is computed once for the warp.
__device__ inline int warp_index() { return __shfl_sync(0xffffffff, threadIdx.x / kWarpSize, 0); }

// PTX instructions name shared memory by a 32-bit offset, not by a C++ pointer.
__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The block's dynamic shared memory, whose size the launch gives, as one object of type T.
template <typename T>
__device__ inline T& dynamic_shared() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared_bytes[];
  return *reinterpret_cast<T*>(dynamic_shared_bytes);
}
