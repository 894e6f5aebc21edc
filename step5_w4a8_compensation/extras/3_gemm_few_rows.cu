// Narrow weights with a scale for each row, times a few tokens: nothing but mma inside the loop.
//
// No scale changes along K, so the sums stay in the tensor cores to the end, and the order of their
// terms is free. A lane loads any 16 bytes of a row, and the activations that go with those. So
// the weights need no tiles. As in w4a16_mma they are mma's A, and the block's warps divide K.

#include "base/vector.cuh"
#include "gemm/epilogue.cuh"
#include "ptx/dependent.cuh"
#include "ptx/mma.cuh"
#include "quant/narrow.cuh"
#include "quant/partial_sums.cuh"

#ifndef TOKENS  // the library picks these to suit the shape
#define TOKENS 8
#define ROWS 32
#define WARPS 8
#define BLOCKS 2  // that share an SM
#endif

constexpr int kTokens = TOKENS, kRows = ROWS, kWarps = WARPS, kThreads = kWarps * kWarpSize;
using Chunk = Vector<uint32_t, 4>;

// Rows of x are x_chunks long. Those of W are w_chunks, a multiple of four.
extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
    gemm_few_rows(const Chunk* x, const Chunk* W, Output* y, int M, int N, int x_chunks,
                  int w_chunks, Scales scales) {
  const int lane = lane_index(), top = blockIdx.x * kRows, first_token = blockIdx.y * kTokens;
  let_next_kernel_start();
  wait_for_previous_kernel();

  Sum acc[kRows / 16][kTokens / 8][4] = {};
#pragma unroll(kTokens < 32 ? 2 : 1)
  for (int first = 4 * warp_index(); first < w_chunks; first += 4 * kWarps) {
    const int chunk = first + lane % 4;
    Chunk weights[kRows / 8];
    for (int r = 0; r < kRows / 8; ++r) {
      const size_t row = min(top + 8 * r + lane / 4, N - 1);  // past the last one, that one again
      weights[r] = W[row * w_chunks + chunk];
    }

#pragma unroll
    for (int part = 0; part < kWidening; ++part) {  // of the weights: 16 bytes, once widened
      Chunk b[kTokens / 8];
      for (int n = 0; n < kTokens / 8; ++n) {
        const size_t token = min(first_token + 8 * n + lane / 4, M - 1);
        const int column = kWidening * chunk + part;
        b[n] = column < x_chunks ? x[token * x_chunks + column] : Chunk{};
      }
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        for (int r = 0; r < kRows / 16; ++r) {
          uint32_t a[4];
          for (int i = 0; i < 4; ++i) {
            a[i] = widened(weights[2 * r + i % 2].values, 4 * part + j + i / 2);
          }
          for (int n = 0; n < kTokens / 8; ++n) mma<Element>(acc[r][n], a, b[n][j], b[n][j + 1]);
        }
      }
    }
  }

  add_partial_sums<kWarps>(acc, first_token, top, M, N, [&](size_t token, int row, Sum sum) {
    y[token * N + row] = float(sum) * scales.rows[token] * scales.cols[row];
  });
}
