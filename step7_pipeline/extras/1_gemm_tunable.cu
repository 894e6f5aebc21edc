// A product in which everything is a macro: the type, both tiles, the stages and the order.
//
// A GemmConfig runs on it where the faster rungs cannot follow. So do the types that they lack, and
// arrays that may not be copied although their rows are not aligned.

#include "gemm/operand.cuh"
#include "gemm/tuned_order.cuh"

#ifndef ALIGNED  // whether K is contiguous, and all rows are whole chunks
#define ALIGNED true
#endif

template <bool kAlongK>
__device__ Operand operand(const Matrix<const Element>& stored) {
  const Element* data = stored.at(blockIdx.z, 0, 0);
  if (kAlongK) return {data, stored.pitch, 1, stored.rows, stored.cols};
  return {data, 1, stored.pitch, stored.cols, stored.rows};
}

extern "C" __global__ void __launch_bounds__(kThreads)
    gemm_tunable(Matrix<const Element> A, Matrix<const Element> B, Matrix<Output> C,
                 Fused epilogue) {
  const Operand a = operand<A_ALONG_K>(A), b = operand<B_ALONG_K>(B);
  const uint32_t index = blockIdx.y * gridDim.x + blockIdx.x;
  const TileCorner tile = TunedOrder<kTileM, kTileN>(1, C.rows, C.cols)[index];

  Warp own = multiply_block(a.K, [&](TileA& a_tile, TileB& b_tile, int k0) {
    const int k = shuffled<kTileK>(k0, a.K, index);
    if constexpr (ALIGNED) {
      a.copy(a_tile, tile.row, k);
      b.copy(b_tile, tile.col, k);
    } else {
      a.gather(a_tile, tile.row, k);
      b.gather(b_tile, tile.col, k);
    }
  });

  if constexpr (ALIGNED) {
#pragma unroll
    for (int m = 0; m < kWarpM / 16; ++m) {
      const int top = tile.row + own.row + 16 * m;
      store_strip(own.acc[m], C, blockIdx.z, top, tile.col + own.col, epilogue);
    }
  } else {
    for_each_sum(own, [&](int row, int col, Sum sum) {
      row += tile.row, col += tile.col;
      if (C.contains(row, col)) epilogue.store(sum, C, blockIdx.z, row, col);
    });
  }
}
