// Sending a warp's results to global memory by TMA, so that the warp need not wait for them.

#pragma once

#include <base/swizzle.cuh>
#include <gemm/epilogue.cuh>
#include <ptx/tma.cuh>

// Two boxes of 16 rows x 128 bytes in shared memory: the warp fills one while the other leaves.
using OutputBoxes = SwizzledTile<16>[2];

struct Outbox {
  static constexpr int kRows = 16;
  static constexpr int kFragments = kRowBytes / sizeof(Output) / 8;  // in one box

  OutputBoxes& boxes;
  int turn = 0;

  // Sends the strip whose corner is C's element (top, left). TMA trims it at C's edges.
  template <typename T, int kCount>
  __device__ void send(T (&strip)[kCount][4], const TensorMap& map, int batch, int top, int left) {
    static_assert(kCount >= kFragments, "the tile must be at least 128 bytes wide");
#pragma unroll
    for (int next = 0; next < kCount; next += kFragments) {
      // If boxes do not divide the strip, the last one overlaps its neighbour.
      const int first = min(next, kCount - kFragments);
      turn ^= 1;
      SwizzledTile<16>& box = boxes[turn];
      if (lane_index() == 0) tma_store_wait<1>();  // this box's last contents have left
      __syncwarp();

      auto& part = reinterpret_cast<T(&)[kFragments][4]>(strip[first]);
      for_each_pair(part, [&](int row, int col, Output x, Output y) {
        const int byte = col * sizeof(Output);
        auto* pairs = reinterpret_cast<OutputPair*>(&box.at(row, byte / kChunkBytes));
        pairs[byte % kChunkBytes / sizeof(OutputPair)] = {x, y};
      });
      fence_for_tma();
      __syncwarp();
      if (lane_index() == 0) tma_store(&box, map, batch, top, left + 8 * first);
    }
  }

  // Shared memory ends with the block, so the boxes must have left before it does.
  __device__ void drain() {
    if (lane_index() == 0) tma_store_wait<0>();
  }
};
