// Repack a code book's 4-bit codes into the tiles of step 4, or back. A warp takes a tile.
//
// A byte holds two neighbours along K, and so does a register of a fragment. So whole bytes move:
// byte i of a lane's word j is what its register i of fragment j will be decoded from.

#include "quant/packed.cuh"

#ifndef BACK
#define BACK false
#endif

constexpr int kTiles = 4, kThreads = kTiles * kWarpSize;

template <typename T>
__device__ void move(T& plain, T& packed) {
  BACK ? plain = packed : packed = plain;
}

// K is a multiple of 64, and so is `block_size`: a row of a tile has one scale.
extern "C" __global__ void __launch_bounds__(kThreads)
    repack_codes(uint8_t* codes, float* scales, PackedTile* tiles, int N, int K, int block_size) {
  const int across = K / kPackedK, lane = lane_index();
  const size_t tile = static_cast<size_t>(blockIdx.x) * kTiles + threadIdx.x / kWarpSize;
  const size_t top = tile / across * kPackedRows, left = tile % across * kPackedK;
  if (top >= N) return;

  uint4 own_codes = BACK ? tiles[tile].codes[lane] : uint4{};
  uint2 own_scales = BACK ? tiles[tile].scales[lane / 4] : uint2{};
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const size_t row = top + lane / 4 + 8 * lower, first = row * K + left;
    if (row >= N) continue;
    for (int eighth = 0; eighth < 8; ++eighth) {
      move(codes[first / 2 + 4 * eighth + lane % 4],
           reinterpret_cast<uint8_t*>(&own_codes)[2 * eighth + lower]);
    }
    // On the way back, a scale that several tiles share is written by the first of them.
    if (scales && (!BACK || (lane % 4 == 0 && first % block_size == 0))) {
      move(scales[first / block_size], reinterpret_cast<float*>(&own_scales)[lower]);
    }
  }
  if (BACK) return;
  tiles[tile].codes[lane] = own_codes;
  if (lane % 4 == 0) tiles[tile].scales[lane / 4] = own_scales;
}
