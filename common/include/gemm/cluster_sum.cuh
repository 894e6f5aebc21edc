// Split-K inside a cluster: its blocks add their sums up through each other's shared memory.

#pragma once

#include <base/vector.cuh>
#include <gemm/fused.cuh>
#include <ptx/cluster.cuh>

using FourSums = Vector<Sum, 4>;  // neighbours in a row of C

// Partial sums for kRows x kCols of C, in shared memory. The accumulators hold them transposed.
template <int kRows, int kCols>
struct ClusterSum {
  static constexpr int kThreads = kCols / 16 * kWarpSize;
  static constexpr int kAtOnce = 4;  // blocks whose loads overlap, since they are slow to answer

  Sum sums[kRows][kCols + 4];  // the padding keeps the transposing stores out of each other's banks

  // Stores a warp's accumulators, which are 16 of the columns.
  __device__ void put(const Sum (&acc)[kRows / 8][4], int first_col) {
    for_each_pair(acc, [&](int col, int row, Sum upper, Sum lower) {
      sums[row][first_col + col] = upper;
      sums[row + 1][first_col + col] = lower;
    });
  }

  // total += the sums at (row, col) in one block, of a cluster that has kBlocks.
  template <int kBlocks>
  __device__ void add_to(FourSums& total, int row, int col, int rank) const {
    const Sum& own = sums[row][col];
    const FourSums four = load_vector<4>(kBlocks > 1 ? &in_block(own, rank) : &own);
    for (int j = 0; j < 4; ++j) total[j] += four[j];
  }

  // The same over all blocks in the order of their ranks, if only the launch knows their number.
  // With several totals, each takes its columns from one of so many equal parts of the row.
  template <int kTotals>
  __device__ void add_over_blocks(FourSums (&totals)[kTotals], int row, int col, int blocks) const {
#pragma unroll 1
    for (int first = 0; first < blocks; first += kAtOnce) {
      FourSums theirs[kAtOnce * kTotals] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce * kTotals; ++i) {
        const int rank = first + i / kTotals;
        const Sum& own = sums[row][col + i % kTotals * (kCols / kTotals)];
        if (rank < blocks) theirs[i] = load_vector<4>(&in_block(own, rank));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kTotals; ++i) {
        for (int j = 0; j < 4; ++j) totals[i % kTotals][j] += theirs[i][j];
      }
    }
  }

  // A GEMM's whole epilogue, by every consumer of the cluster. Each block adds up a share of the
  // tile, and writes it.
  __device__ void add_and_store(Sum (&acc)[kRows / 8][4], int parts, const Matrix<Output>& C,
                                int batch, int top, int left, const Fused& epilogue) {
    put(acc, 16 * warp_index());
    cluster_sync_memory();

    const int vectors = min(kRows, C.rows - top) * (kCols / 4);
#pragma unroll 1
    for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i < vectors; i += parts * kThreads) {
      const int down = i / (kCols / 4), across = i % (kCols / 4) * 4;
      const int row = top + down, col = left + across;
      if (col >= C.cols) continue;
      FourSums total[1] = {};
      add_over_blocks(total, down, across, parts);
      Vector<Output, 4> four = {};
      if (epilogue.blend.beta != 0) four = load_vector<4>(C.at(batch, row, col));
      for (int j = 0; j < 4; ++j) {
        const Sum blended = epilogue.blend.alpha * total[0][j] + epilogue.blend.beta * Sum(four[j]);
        four[j] = Output(epilogue.finish(blended, C, batch, row, col + j));
      }
      store_vector(C.at(batch, row, col), four);
    }
    cluster_sync();  // a block may not leave while another reads its sums
  }
};

// Rounds four sums and writes them to a matrix of `cols` columns, whose rows have no gaps between
// them. From `out` on, the row has `left` more elements, which may be fewer than four, or none.
template <typename T>
__device__ inline void store_four(T* out, const FourSums& four, int cols, int left) {
  if (cols % 4 == 0 && left > 0) {
    store_vector<4, T>(out, {four[0], four[1], four[2], four[3]});
  } else {
    for (int j = 0; j < 4; ++j) {
      if (j < left) out[j] = four[j];
    }
  }
}
