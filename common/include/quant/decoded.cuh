// What the kernels do with any decoder of decoders.cuh. The rungs write this out for Q4_0.

#pragma once

#include <ptx/mma.cuh>
#include <quant/lane_share.cuh>

// c += one slice's codes times B.
template <typename Weights>
__device__ inline void multiply_slice(float (&c)[4], const Weights& weights, int slice, uint32_t b0,
                                      uint32_t b1) {
  uint32_t a[4];
  for (int i = 0; i < 4; ++i) a[i] = bit_cast<uint32_t>(weights.pair(slice, i));
  mma<Element>(c, a, b0, b1);
}

constexpr uint32_t kOnes = kSameType<Element, __half> ? 0x3c003c00 : 0x3f803f80;

// Adds the sum of each column of B to c. An offset that is common to a run of weights contributes
// itself times the sum of that run of x, which is step 5's compensation term again.
__device__ inline void add_columns(float (&c)[4], uint32_t b0, uint32_t b1) {
  mma<Element>(c, {kOnes, kOnes, kOnes, kOnes}, b0, b1);
}

// acc += the codes of one half of a tile times x. Their scales are applied to the sums.
template <typename Weights, int kFragments>
__device__ inline void multiply_codes(float (&acc)[kFragments][4], const Weights& weights,
                                      int block, const uint32_t (&b)[kFragments][4]) {
#pragma unroll
  for (int first = 0; first < 2; first += Weights::kGroupSlices) {
    const float2 scale = weights.slice_scale(2 * block + first);
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      float unscaled[4] = {};
      for (int s = first; s < first + Weights::kGroupSlices; ++s) {
        multiply_slice(unscaled, weights, 2 * block + s, b[n][2 * s], b[n][2 * s + 1]);
      }
      for (int i = 0; i < 4; ++i) acc[n][i] += (i < 2 ? scale.x : scale.y) * unscaled[i];
    }
  }
}

// For w4a16_mma: acc += one half of a tile times x.
template <typename Weights, int kFragments>
__device__ inline void multiply_block(float (&acc)[kFragments][4], const Weights& weights,
                                      int block, const uint32_t (&b)[kFragments][4]) {
  multiply_codes(acc, weights, block, b);
  if constexpr (Weights::kHasOffsets) {
    const float2 offset = weights.slice_offset(2 * block);
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      float x_sums[4] = {};
      for (int s = 0; s < 2; ++s) add_columns(x_sums, b[n][2 * s], b[n][2 * s + 1]);
      for (int i = 0; i < 4; ++i) acc[n][i] += (i < 2 ? offset.x : offset.y) * x_sums[i % 2];
    }
  }
}

// The two weights of pair i of a slice, exactly as ggml works them out in float32.
template <typename Weights>
__device__ inline float2 weights_of(const Weights& weights, int slice, int i) {
  const float2 scales = weights.slice_scale(slice);
  const float scale = i % 2 ? scales.y : scales.x;
  if constexpr (Weights::kHasOffsets) {
    // These codes count from 0. As they stand, their bits are a float16 that is 2^-24 times as
    // much.
    const float2 tiny = floats_in(weights.bits(slice, i)), offsets = weights.slice_offset(slice);
    const float offset = i % 2 ? offsets.y : offsets.x, factor = 0x1p24f * scale;
    return {fmaf(tiny.x, factor, offset), fmaf(tiny.y, factor, offset)};
  } else {
    const float2 codes = weights.float_pair(slice, i);
    return {codes.x * scale, codes.y * scale};
  }
}

__device__ inline Pair rounded(float2 both) {
  if constexpr (kSameType<Element, __half>) {
    return bit_cast<Pair>(__float22half2_rn(both));
  } else {
    return bit_cast<Pair>(__float22bfloat162_rn(both));
  }
}

// The weights of pair i of a slice, rounded to Element.
template <typename Weights>
__device__ inline Pair rounded_pair(const Weights& weights, int slice, int i) {
  return rounded(weights_of(weights, slice, i));
}

// For w4a16_wgmma: the values of rounded_pair. One instruction gives both, if the scales are of
// Element's type too. Q6_K and MXFP4 have short cuts of their own, in decoders.cuh.
template <typename Weights>
__device__ inline Pair scaled_pair(const Weights& weights, int slice, int i) {
  if constexpr (kSameType<Element, __half> && Weights::kFloat16Scales) {
    const auto own = [&](float2 rows) { return __float2half2_rn(i % 2 ? rows.y : rows.x); };
    const __half2 codes = bit_cast<__half2>(weights.pair(slice, i)),
                  scale = own(weights.slice_scale(slice));
    if constexpr (Weights::kHasOffsets)
      return bit_cast<Pair>(__hfma2(codes, scale, own(weights.slice_offset(slice))));
    return bit_cast<Pair>(codes * scale);
  }
  return rounded_pair(weights, slice, i);
}

// One of the four threads that decode a row of a tile writes its 16 weights of that row. `to` is
// the place of the tile's first, and the row has `left` weights from there on.
template <typename Weights, typename T>
__device__ inline void store_row(const typename Weights::Tile& tile, int row, T* to, int left) {
  const int lane = row % 8 * 4 + threadIdx.x % 4;
  const Weights weights = Weights::streamed(tile, lane);
#pragma unroll
  for (int slice = 0; slice < kTileSlices; ++slice) {
    for (int i = 0; i < 4; i += 2) {
      const int k = kSliceK * slice + k_in_slice(lane, i);
      const float2 both =
          row < 8 ? weights_of(weights, slice, i) : weights_of(weights, slice, i + 1);
      if (k < left) reinterpret_cast<Vector<T, 2>&>(to[k]) = {T(both.x), T(both.y)};
    }
  }
}
