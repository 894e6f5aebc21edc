// An outbox for a kernel whose operands are swapped, so that its accumulators hold C transposed.

#pragma once

#include <base/vector.cuh>
#include <gemm/consumers.cuh>
#include <gemm/outbox.cuh>
#include <ptx/stmatrix.cuh>

// Rounds fragments n and n + 1 of a strip to the 16-bit type T, and stores them transposed in 16
// rows of a box, from `first_row` on. A warpgroup's warps 0 to 3 each fill a quarter of those rows.
template <typename T, int kRows, int kCount>
__device__ inline void store_transposed(SwizzledTile<kRows>& box, int first_row,
                                        const float (&strip)[kCount][4], int n, int warp) {
  const int lane = lane_index();
  uint32_t words[4];
  for (int i = 0; i < 4; ++i) {
    const float* pair = &strip[n + i / 2][i % 2 * 2];
    reinterpret_cast<Vector<T, 2>&>(words[i]) = {T(pair[0]), T(pair[1])};
  }
  const int row = first_row + lane / 16 * 8 + lane % 8, chunk = 2 * warp + lane / 8 % 2;
  stmatrix_x4_transposed(&box.at(row, chunk), words);
}

// A warp's strip is only 16 columns of C, and a box of 16-bit values is 64 wide. So the four warps
// of a warpgroup fill their boxes together, 64 rows of C at a time, and then each sends its own.
struct TransposingOutbox {
  OutputBoxes* boxes;  // those of the warpgroup's four warps
  int warp;            // in the block
  int turn = 0;

  // Sends the strip whose corner is C's element (top, left). It uses barriers 1 to 3.
  template <int kCount>
  __device__ void send(float (&strip)[kCount][4], const TensorMap& map, int batch, int top,
                       int left) {
    const int lane = lane_index(), own = warp % 4;
#pragma unroll
    for (int first = 0; first < kCount; first += 8) {
      turn ^= 1;
#pragma unroll
      for (int n = first; n < min(first + 8, kCount); n += 2) {  // two fragments are 16 rows of C
        store_transposed<Output>(boxes[n / 2 % 4][turn], 0, strip, n, own);
      }
      fence_for_tma();
      if (lane == 0) tma_store_wait<0>();  // so the other boxes are free for the next turn
      sync_threads(1 + warp / 4, kWarpgroupSize);
      if (lane == 0 && first + 2 * own < kCount) {
        tma_store(&boxes[own][turn], map, batch, top + 8 * first + 16 * own, left - 16 * own);
      }
    }
  }
};
