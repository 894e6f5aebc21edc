// One thread's share of an fp32 product: the patches of gemm_vector_loads, laid out by warp.

#pragma once

#include <base/basics.cuh>
#include <gemm/blend.cuh>

// Four floats of a rows x cols matrix, from (row, col) rightwards; zeros past its edges.
__device__ inline float4 load4(const float* matrix, int rows, int cols, int row, int col) {
  if (row >= rows || col >= cols) return {};
  return *reinterpret_cast<const float4*>(matrix + static_cast<size_t>(row) * cols + col);
}

__device__ inline float4& as_float4(float& first) { return reinterpret_cast<float4&>(first); }

// kM x kN accumulators, in patches of 4 x 4. A warp's lanes form a grid of 4 x 8, so their patches
// cover 16 x 32 elements together, and a thread's next patch lies that far down or across.
template <int kM, int kN>
struct ThreadTile {
  static_assert(kM % 4 == 0 && kN % 4 == 0, "a thread owns whole patches of 4 x 4");
  static constexpr int kLanesDown = 4, kLanesAcross = 8;
  static constexpr int kWarpM = kLanesDown * kM, kWarpN = kLanesAcross * kN;

  // What the thread needs for one k: part of a column of A, and part of a row of B.
  struct __align__(16) Values {
    float a[kM], b[kN];
  };

  __align__(16) float acc[kM][kN] = {};
  int row, col;  // of the first patch, within the block's tile

  // Four neighbouring lanes form a square, and so want only two different vectors of A and two of
  // B. Shared memory serves such a request sixteen lanes at a time, not eight.
  __device__ ThreadTile(int warp_row, int warp_col)
      : row(warp_row + (lane_index() / 16 * 2 + lane_index() % 2) * 4),
        col(warp_col + lane_index() / 2 % kLanesAcross * 4) {}

  __device__ Values read(float* a_column, float* b_row) const {
    Values values;
    for (int m = 0; m < kM; m += 4) {
      as_float4(values.a[m]) = as_float4(a_column[row + m * kLanesDown]);
    }
    for (int n = 0; n < kN; n += 4) {
      as_float4(values.b[n]) = as_float4(b_row[col + n * kLanesAcross]);
    }
    return values;
  }

  // Odd rows run backwards, so that every multiply-add shares an operand with the one before it.
  // The hardware keeps that operand at hand and saves a read of the register file.
  __device__ void multiply(const Values& values) {
#pragma unroll
    for (int m = 0; m < kM; ++m) {
#pragma unroll
      for (int i = 0; i < kN; ++i) {
        const int n = m % 2 ? kN - 1 - i : i;
        acc[m][n] += values.a[m] * values.b[n];
      }
    }
  }

  // C is M x N. Calls visit(row, col, acc) for each of the thread's vectors that lie within it.
  template <typename Visit>
  __device__ void for_each_vector(int M, int N, int tile_row, int tile_col, Visit visit) {
#pragma unroll
    for (int m = 0; m < kM; ++m) {
#pragma unroll
      for (int n = 0; n < kN; n += 4) {
        const int i = tile_row + row + m / 4 * 4 * kLanesDown + m % 4;
        const int j = tile_col + col + n * kLanesAcross;
        if (i < M && j < N) visit(i, j, as_float4(acc[m][n]));
      }
    }
  }

  // C's rows start `pitch` floats apart.
  __device__ void store(float* C, int M, int N, size_t pitch, int tile_row, int tile_col,
                        float alpha, float beta) {
    for_each_vector(M, N, tile_row, tile_col, [&](int i, int j, float4 four) {
      blend(as_float4(C[i * pitch + j]), four, alpha, beta);
    });
  }
};
