// The end of a kernel whose warps have divided K, as w4a16_mma writes it out.

#pragma once

#include <base/basics.cuh>

// Each warp holds fragments of 16 rows by 8 tokens. This adds them up across the block's warps, and
// calls store(token, row, sum) once for each sum that lies within M tokens and N rows.
template <int kWarps, typename Sum, int kDown, int kAcross, typename Store>
__device__ inline void add_partial_sums(const Sum (&acc)[kDown][kAcross][4], int first_token,
                                        int top, int M, int N, Store store) {
  constexpr int kRows = 16 * kDown, kTokens = 8 * kAcross;
  __shared__ Sum partial[kWarps][kTokens][kRows + 4];
  const int warp = threadIdx.x / kWarpSize, lane = lane_index();
  for (int r = 0; r < kDown; ++r) {
    for (int n = 0; n < kAcross; ++n) {
      for (int i = 0; i < 4; ++i) {
        partial[warp][8 * n + lane % 4 * 2 + i % 2][16 * r + lane / 4 + i / 2 * 8] = acc[r][n][i];
      }
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kTokens * kRows; i += kWarps * kWarpSize) {
    const int token = first_token + i / kRows, row = top + i % kRows;
    if (token >= M || row >= N) continue;
    Sum sum = 0;
    for (int w = 0; w < kWarps; ++w) sum += partial[w][i / kRows][i % kRows];
    store(token, row, sum);
  }
}
