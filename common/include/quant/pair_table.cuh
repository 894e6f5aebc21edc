// A faster way to look NF4 and FP4 up: a table in shared memory that turns a byte into two values.
//
// The code book in registers takes five instructions for each pair, all on the integer pipe. This
// takes two. Every lane has its own copy of the table, in its own bank, so no two lanes conflict.

#pragma once

#include <quant/decoders.cuh>

// The shared memory that a decoder's table takes, and how a block fills it. Most have none.
template <typename Weights>
constexpr int kTableBytes = 0;

template <typename Weights>
__device__ inline void fill_table() {}

#ifdef CODE_BOOK
__shared__ uint4 pair_table[256][kWarpSize / 4];

struct TableWeights : PackedWeights {
  __device__ static TableWeights of(const Tile& tile, int lane) {
    return {PackedWeights::of(tile, lane)};
  }
  // One dot product picks byte i of the word, multiplies it by a row's length and adds the lane's.
  __device__ Pair pair(int slice, int i) const {
    const uint32_t offset =
        __dp4a(word(slice), uint32_t{sizeof(pair_table[0])} << 8 * i, 4u * lane_index());
    return *reinterpret_cast<const Pair*>(reinterpret_cast<const uint8_t*>(pair_table) + offset);
  }
};

__device__ inline Pair scaled_pair(const TableWeights& weights, int slice, int i) {
  return times_scale(weights.pair(slice, i), weights.scale(slice / 2), i);
}

template <>
constexpr int kTableBytes<TableWeights> = sizeof(pair_table);

// The block's first 256 threads must call this, and a barrier must come before the table's use.
template <>
__device__ inline void fill_table<TableWeights>() {
  const unsigned byte = threadIdx.x;
  if (byte >= 256) return;
  const uint32_t pair = bit_cast<uint32_t>(decode(byte, 0));
  for (int i = 0; i < kWarpSize / 4; ++i) {  // neighbouring lanes start in different banks
    pair_table[byte][(byte + i) % (kWarpSize / 4)] = {pair, pair, pair, pair};
  }
}
#endif
