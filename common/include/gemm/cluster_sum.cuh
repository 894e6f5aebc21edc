// Split-K inside a cluster: its blocks add their sums up through each other's shared memory.

#pragma once

#include <base/vector.cuh>
#include <gemm/fused.cuh>
#include <ptx/cluster.cuh>

// One block's sums for kRows x kCols of C. Its accumulators hold them transposed.
template <int kRows, int kCols>
struct ClusterSum {
  static constexpr int kThreads = kCols / 16 * kWarpSize;
  static constexpr int kAtOnce = 4;  // loads from other blocks, which are slow to answer

  Sum sums[kRows][kCols + 4];  // the padding keeps the transposing stores out of each other's banks

  // By every consumer of the cluster. Each block adds up a share of the tile, and writes it.
  __device__ void add_and_store(Sum (&acc)[kRows / 8][4], int parts, const Matrix<Output>& C,
                                int batch, int top, int left, const Fused& epilogue) {
    const int first_col = 16 * warp_index();
    for_each_pair(acc, [&](int col, int row, Sum upper, Sum lower) {
      sums[row][first_col + col] = upper;
      sums[row + 1][first_col + col] = lower;
    });
    cluster_sync_memory();

    const int vectors = min(kRows, C.rows - top) * (kCols / 4);
#pragma unroll 1
    for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i < vectors; i += parts * kThreads) {
      const int down = i / (kCols / 4), across = i % (kCols / 4) * 4;
      const int row = top + down, col = left + across;
      if (col >= C.cols) continue;
      const Vector<Sum, 4> total = over_blocks(sums[down][across], parts);
      Vector<Output, 4> four = {};
      if (epilogue.blend.beta != 0) four = load_vector<4>(C.at(batch, row, col));
      for (int j = 0; j < 4; ++j) {
        const Sum blended = epilogue.blend.alpha * total[j] + epilogue.blend.beta * Sum(four[j]);
        four[j] = Output(epilogue.finish(blended, C, batch, row, col + j));
      }
      store_vector(C.at(batch, row, col), four);
    }
    cluster_sync();  // a block may not leave while another reads its sums
  }

  // Four neighbouring sums, added up in the order of the blocks' ranks.
  __device__ static Vector<Sum, 4> over_blocks(const Sum& own, int parts) {
    Vector<Sum, 4> total = {};
#pragma unroll 1
    for (int first = 0; first < parts; first += kAtOnce) {
      Vector<Sum, 4> theirs[kAtOnce] = {};
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < parts) theirs[i] = load_vector<4>(&in_block(own, first + i));
      }
      for (const auto& four : theirs) {
        for (int j = 0; j < 4; ++j) total[j] += four[j];
      }
    }
    return total;
  }
};
