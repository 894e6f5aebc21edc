// Repack Q4_0 blocks into tiles, once, when the weights are loaded. A warp makes a tile.

#include "base/vector.cuh"
#include "quant/packed.cuh"

constexpr int kTiles = 4, kThreads = kTiles * kWarpSize;

extern "C" __global__ void repack(const Q4_0* __restrict__ W, PackedTile* tiles, int N, int K) {
  const int across = ceil_div(K, kPackedK), lane = lane_index();
  const size_t tile = static_cast<size_t>(blockIdx.x) * kTiles + threadIdx.x / kWarpSize;
  const size_t top = tile / across * kPackedRows, left = tile % across * kPackedK;
  if (top >= N) return;

  uint32_t words[4] = {};
  Vector<__half, 4> scales = {};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    // The eight elements that this lane holds of a fragment, in the order of its registers.
    for (int element = 0; element < 8; ++element) {
      const int lower = element / 2 % 2, row = lane / 4 + 8 * lower;
      const int k = 16 * j + 2 * (lane % 4) + element % 2 + 8 * (element / 4);
      if (top + row >= N || left + k >= K) continue;
      const Q4_0& block = W[((top + row) * K + left + k) / kBlockSize];
      words[j] |= block.codes[k % kBlockSize] << CodePlace(row, k).shift;
      scales[j / 2 * 2 + lower] = block.d;
    }
  }
  tiles[tile].codes[lane] = {words[0], words[1], words[2], words[3]};
  if (lane % 4 == 0) tiles[tile].scales[lane / 4] = bit_cast<uint2>(scales);
}
