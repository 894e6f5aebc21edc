// wgmma on 8-bit floats, whose sums the tensor cores keep to only about 14 bits.

#pragma once

#include <base/fp8.cuh>
#include <ptx/wgmma.cuh>

// clang-format off
#define FP8_IF_WIDTH(N, CONSTRAINT)                                                        \
  if constexpr (8 * kCount == N) {                                                         \
    if constexpr (kSameType<T, E4M3>) WGMMA(N, "k32.f32.e4m3.e4m3", CONSTRAINT, ", 1, 1"); \
    else                              WGMMA(N, "k32.f32.e5m2.e5m2", CONSTRAINT, ", 1, 1"); \
  }

#define FP8_ANY_WIDTH(C) \
  FP8_IF_WIDTH(64, C) FP8_IF_WIDTH(96, C) FP8_IF_WIDTH(128, C) \
  FP8_IF_WIDTH(160, C) FP8_IF_WIDTH(192, C)

// As `wgmma`. Without kAdd the accumulators are only written, so they need no value before.
template <typename T, bool kAdd, int kCount>
__device__ inline void wgmma_fp8(float (&acc)[kCount][4], uint64_t a, uint64_t b) {
  static_assert(kCount % 4 == 0 && 8 <= kCount && kCount <= 24, "no fp8 wgmma of this width here");
  uint32_t add = kAdd;
  if constexpr (kAdd) { FP8_ANY_WIDTH("+f") } else { FP8_ANY_WIDTH("=f") }
}
// clang-format on

// One warpgroup's product of two tiles, 128 of K. It is summed from zero, and then the lanes add it
// to the real accumulators in full float32. The other warpgroup has the tensor cores meanwhile.
template <typename T, typename Sum, int kCount, typename TileA, typename TileB>
__device__ inline void multiply_fp8(Sum (&acc)[kCount][4], const TileA& a, const TileB& b,
                                    int warpgroup) {
  constexpr int kPart = kCount > 24 ? kCount / 2 : kCount;  // what the registers have room for
#pragma unroll
  for (int n = 0; n < kCount; n += kPart) {
    float part[kPart][4];
    wgmma_begin();
    wgmma_fp8<T, false>(part, a.descriptor(warpgroup * kWgmmaM, 0), b.descriptor(8 * n, 0));
#pragma unroll
    for (int slice = 1; slice < 4; ++slice) {
      wgmma_fp8<T, true>(part, a.descriptor(warpgroup * kWgmmaM, slice),
                         b.descriptor(8 * n, slice));
    }
    wgmma_commit();
    wgmma_finish(part);
    for (int i = 0; i < 4 * kPart; ++i) acc[n + i / 4][i % 4] += part[i / 4][i % 4];
  }
}
