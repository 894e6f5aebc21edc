// An outbox for a kernel whose operands are swapped, so that its accumulators hold C transposed.

#pragma once

#include <gemm/outbox.cuh>
#include <ptx/stmatrix.cuh>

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
    const int row = lane / 16 * 8 + lane % 8, chunk = 2 * own + lane / 8 % 2;
#pragma unroll
    for (int first = 0; first < kCount; first += 8) {
      turn ^= 1;
#pragma unroll
      for (int n = first; n < min(first + 8, kCount); n += 2) {  // two fragments are 16 rows of C
        uint32_t words[4];
        for (int i = 0; i < 4; ++i) {
          const float* pair = &strip[n + i / 2][i % 2 * 2];
          reinterpret_cast<OutputPair&>(words[i]) = {Output(pair[0]), Output(pair[1])};
        }
        stmatrix_x4_transposed(&boxes[n / 2 % 4][turn].at(row, chunk), words);
      }
      fence_for_tma();
      if (lane == 0) tma_store_wait<0>();  // so the other boxes are free for the next turn
      asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory");
      if (lane == 0 && first + 2 * own < kCount) {
        tma_store(&boxes[own][turn], map, batch, top + 8 * first + 16 * own, left - 16 * own);
      }
    }
  }
};
