// An operand made on the spot (fill in).
//
// The weights are int8 codes, `rows` × 64, with a scale for each row. Compute `y = W @ x.T` without
// ever storing W. A warp has the 16 rows from `top` on. For each slice of 16 of K, decode this
// lane's part of A, and multiply it by the tile that `b` describes, with
// `wgmma_from_registers<__half>`.
//
// To check it: kernelsteps check wgmma_decode

#include "base/swizzle.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

constexpr int kK = 64, kTokens = 16;  // x is one box, with zeros past its last token

extern "C" __global__ void wgmma_decode(const int8_t* codes, const float* scales,
                                        const __grid_constant__ TensorMap x, float* y, int rows,
                                        int tokens) {
  __shared__ SwizzledTile<kTokens> box;
  __shared__ Mbarrier full;
  if (threadIdx.x == 0) {
    full.init(1);
    publish_mbarriers();
    full.arrive_expecting(sizeof(box));
    tma_load(&box, x, 0, 0, 0, full);
  }
  __syncthreads();
  full.wait(0);

  // Weights k and k + 1 of a row, as two float16s in one register.
  const auto decode = [&](int row, int k) -> uint32_t {
    if (row >= rows) return 0;
    const int8_t* pair = codes + row * kK + k;
    const __half2 weights = __floats2half2_rn(scales[row] * pair[0], scales[row] * pair[1]);
    return reinterpret_cast<const uint32_t&>(weights);
  };

  const int top = blockIdx.x * kWgmmaM + 16 * warp_index(), lane = lane_index();
  float sums[kTokens / 8][4] = {};
  for (int slice = 0; slice < kK / 16; ++slice) {
    const uint64_t b = wgmma_descriptor(shared_address(&box), sizeof(box)) + 2 * slice;
    // TODO: about seven lines.
  }

#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) {
    const int row = top + lane / 4 + i / 2 % 2 * 8, token = i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (row < rows && token < tokens) y[row * tokens + token] = sums[i / 4][i % 4];
  }
}
