// Warp tiles with double buffering: keep the arithmetic going while the next tiles arrive.
//
// Each warp owns a compact 32 x 64 part of the block's tile, so it reads less shared memory. And
// the block keeps two sets of tiles: it asks for the next set, multiplies the current one while
// those loads travel, and only then stores what arrived. One barrier a step is enough.
//
// K and N must be multiples of 4, and the matrices must start on 16-byte boundaries.

#include "gemm/thread_tile.cuh"

constexpr int kTileM = 128, kTileN = 128, kTileK = 8;
using Thread = ThreadTile<8, 8>;  // the last rung's patches, spread over a warp's 4 x 8 lanes
constexpr int kWarpsAcross = kTileN / Thread::kWarpN;
constexpr int kThreads = kTileM / Thread::kWarpM * kWarpsAcross * kWarpSize;
constexpr int kPad = 4;

// How many vectors of each tile one thread carries.
constexpr int kVectorsA = kTileM * kTileK / (4 * kThreads);
constexpr int kVectorsB = kTileK * kTileN / (4 * kThreads);
static_assert(kTileM % Thread::kWarpM == 0 && kTileN % Thread::kWarpN == 0,
              "warps must cover the tile");
static_assert(kTileK % 4 == 0, "vectors hold 4 floats");
static_assert(kTileM * kTileK % (4 * kThreads) == 0 && kTileK * kTileN % (4 * kThreads) == 0,
              "the threads must share each tile's vectors evenly");

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    gemm_warp_tiles(const float* A, const float* B, float* C, int M, int N, int K, float alpha,
                    float beta) {
  __shared__ __align__(16) float a_tiles[2][kTileK][kTileM + kPad];
  __shared__ __align__(16) float b_tiles[2][kTileK][kTileN];

  const int tile_row = blockIdx.y * kTileM, tile_col = blockIdx.x * kTileN;
  const int warp = threadIdx.x / kWarpSize;
  Thread thread(warp / kWarpsAcross * Thread::kWarpM, warp % kWarpsAcross * Thread::kWarpN);

  // The copy comes in two halves: from global memory to registers, and from there to shared.
  float4 next_a[kVectorsA], next_b[kVectorsB];
  const auto fetch = [&](int k0) {
    for (int v = 0; v < kVectorsA; ++v) {
      const int i = 4 * (v * kThreads + threadIdx.x);
      next_a[v] = load4(A, M, K, tile_row + i / kTileK, k0 + i % kTileK);
    }
    for (int v = 0; v < kVectorsB; ++v) {
      const int i = 4 * (v * kThreads + threadIdx.x);
      next_b[v] = load4(B, K, N, k0 + i / kTileN, tile_col + i % kTileN);
    }
  };
  const auto stash = [&](int buffer) {
    for (int v = 0; v < kVectorsA; ++v) {
      const int i = 4 * (v * kThreads + threadIdx.x), m = i / kTileK, k = i % kTileK;
      a_tiles[buffer][k + 0][m] = next_a[v].x;
      a_tiles[buffer][k + 1][m] = next_a[v].y;
      a_tiles[buffer][k + 2][m] = next_a[v].z;
      a_tiles[buffer][k + 3][m] = next_a[v].w;
    }
    for (int v = 0; v < kVectorsB; ++v) {
      const int i = 4 * (v * kThreads + threadIdx.x);
      as_float4(b_tiles[buffer][i / kTileN][i % kTileN]) = next_b[v];
    }
  };

  fetch(0);
  for (int k0 = 0; k0 < K; k0 += kTileK) {
    const int buffer = k0 / kTileK % 2;
    stash(buffer);  // slower warps may still be reading, but from the other buffer
    __syncthreads();
    fetch(k0 + kTileK);  // a thread waits for a load only when it first uses the value

#pragma unroll
    for (int k = 0; k < kTileK; ++k) {
      thread.multiply(thread.read(a_tiles[buffer][k], b_tiles[buffer][k]));
    }
  }

  thread.store(C, M, N, N, tile_row, tile_col, alpha, beta);
}
