// A lane's four registers of A are those of mma: its upper and its lower row, and then both again
// 8 further along K. They are decoded before the fence, and belong to the tensor cores until the
// wait. Waiting after every slice is the simplest way to leave them alone.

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
    const int row = top + lane / 4, k = 16 * slice + lane % 4 * 2;
    const uint32_t a[4] = {decode(row, k), decode(row + 8, k), decode(row, k + 8),
                           decode(row + 8, k + 8)};
    wgmma_begin();
    wgmma_from_registers<__half>(sums, a, b);
    wgmma_commit();
    wgmma_finish(sums);
  }

#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) {
    const int row = top + lane / 4 + i / 2 % 2 * 8, token = i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (row < rows && token < tokens) y[row * tokens + token] = sums[i / 4][i % 4];
  }
}
