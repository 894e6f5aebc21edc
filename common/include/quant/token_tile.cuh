// Q8_1 activations, repacked to meet step 4's tiles of weights in the int8 tensor cores.

#pragma once

#include <base/vector.cuh>
#include <quant/packed.cuh>

// One block of a tile of weights as mma's A: its codes, 0 to 15, a byte each. A word's even nibbles
// are the upper row's, so lane 4g + t gets them in the order k = 2t, 2t + 8, 2t + 1, 2t + 9.
__device__ inline void codes_as_bytes(uint32_t (&a)[4], const LaneWeights& weights, int block) {
  for (int i = 0; i < 4; ++i) a[i] = weights.word(2 * block + i / 2) >> i % 2 * 4 & 0x0f0f0f0f;
}

constexpr int kTileTokens = 8;

struct TokenScale {
  float d, compensation;  // the latter is -8 s
};
using LaneScales = Vector<TokenScale, 2>;  // a lane accumulates for two neighbouring tokens

// One block from each of 8 tokens, in 320 bytes. All the tiles of one block of K lie side by side.
struct TokenTile {
  uint32_t codes[2][kWarpSize];  // mma's B: two registers for each lane, with k in A's order
  TokenScale scales[kTileTokens];

  __device__ LaneScales own_scales() const { return load_vector<2>(&scales[lane_index() % 4 * 2]); }
};

// The formula, for the four accumulators that a lane holds of a fragment: two rows by two tokens.
__device__ inline void add_block(float (&acc)[4], const int (&sumi)[4], __half2 d_w,
                                 const LaneScales& scales) {
  for (int i = 0; i < 4; ++i) {
    const auto [d_a, compensation] = scales[i % 2];
    acc[i] += float(i < 2 ? d_w.x : d_w.y) * (d_a * sumi[i] + compensation);
  }
}
