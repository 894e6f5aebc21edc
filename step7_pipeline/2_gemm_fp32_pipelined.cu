// The pipeline in fp32: nearly every instruction that is issued is a multiply-add.
//
// cp.async frees the registers that carried tiles in gemm_warp_tiles, and a larger thread tile
// takes them. The same idea then repeats one level down: while a thread multiplies the values for
// one k, those for the next are on their way from shared memory.

#ifndef ELEMENT
#define ELEMENT float
#endif

#include "gemm/fused.cuh"
#include "gemm/thread_tile.cuh"
#include "ptx/cp_async.cuh"

#ifndef TILE_M  // the library picks these to suit the shape
#define TILE_M 128
#define TILE_N 256
#define THREAD_M 16
#define THREAD_N 8
#endif
#ifndef STAGES
#define STAGES 4
#endif

constexpr int kStages = STAGES;
constexpr int kTileM = TILE_M, kTileN = TILE_N;
// Found by timing: a step should unroll to at most 1024 multiply-adds, and large thread tiles do
// better to get some of them going before they ask for more data.
constexpr bool kLarge = THREAD_M * THREAD_N > 64;
constexpr int kTileK = kLarge ? 8 : 16, kRequestAt = kLarge ? 2 : 0;
using Thread = ThreadTile<THREAD_M, THREAD_N>;
constexpr int kWarpsAcross = kTileN / Thread::kWarpN;
constexpr int kThreads = kTileM / Thread::kWarpM * kWarpsAcross * kWarpSize;
constexpr int kPad = 4;
static_assert(kTileM % Thread::kWarpM == 0 && kTileN % Thread::kWarpN == 0,
              "warps must cover the tile");
static_assert(kStages >= 2, "one stage is multiplied while another is filled");

struct Shared {
  float a[kStages][kTileK][kTileM + kPad];
  float b[kStages][kTileK][kTileN + kPad];
};

// Starts copying kWidth rows of A, or columns of B, by kTileK, into a tile with a row for each k.
template <int kWidth, bool kAlongK>
__device__ void start_copy(float (&tile)[kTileK][kWidth + kPad], const Matrix<const float>& matrix,
                           int first, int k0) {
  if constexpr (kAlongK) {
    // Single floats, transposed in flight. A warp reads 4 rows x 8 floats, into 32 different banks.
    constexpr int kRowsAtOnce = kThreads / 8;
    static_assert(kWidth % kRowsAtOnce == 0, "the threads must share the tile evenly");
    const int row = threadIdx.x / 8, col = threadIdx.x % 8;
    const float* source = matrix.at(blockIdx.z, first + row, k0 + col);
#pragma unroll
    for (int i = 0; i < kWidth; i += kRowsAtOnce, source += kRowsAtOnce * matrix.pitch) {
#pragma unroll
      for (int k = 0; k < kTileK; k += 8) {
        cp_async(&tile[col + k][row + i], source + k,
                 matrix.contains(first + row + i, k0 + col + k));
      }
    }
  } else {
    // The matrix already has a row for each k, so whole vectors will do.
    constexpr int kRowsAtOnce = kThreads / (kWidth / 4);
    static_assert(kTileK % kRowsAtOnce == 0, "the threads must share the tile evenly");
    const int row = threadIdx.x / (kWidth / 4), col = threadIdx.x % (kWidth / 4) * 4;
    const float* source = matrix.at(blockIdx.z, k0 + row, first + col);
#pragma unroll
    for (int k = 0; k < kTileK; k += kRowsAtOnce, source += kRowsAtOnce * matrix.pitch) {
      cp_async(&as_float4(tile[row + k][col]), reinterpret_cast<const float4*>(source),
               matrix.contains(k0 + row + k, first + col));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    gemm_fp32_pipelined(Matrix<const float> A, Matrix<const float> B, Matrix<float> C,
                        Fused epilogue) {
  Shared& shared = dynamic_shared<Shared>();

  const int K = A_ALONG_K ? A.cols : A.rows;
  const int tile_row = blockIdx.y * kTileM, tile_col = blockIdx.x * kTileN;
  const int warp = threadIdx.x / kWarpSize;
  Thread thread(warp / kWarpsAcross * Thread::kWarpM, warp % kWarpsAcross * Thread::kWarpN);

  const auto request = [&](int stage, int k0) {
    start_copy<kTileM, A_ALONG_K>(shared.a[stage], A, tile_row, k0);
    start_copy<kTileN, B_ALONG_K>(shared.b[stage], B, tile_col, k0);
    cp_async_commit();
  };

  for (int stage = 0; stage < kStages - 1; ++stage) request(stage, stage * kTileK);
  cp_async_wait<kStages - 2>();
  __syncthreads();

  int stage = 0, free_stage = kStages - 1;
  Thread::Values next = thread.read(shared.a[0][0], shared.b[0][0]);
  for (int k0 = 0; k0 < K; k0 += kTileK) {
#pragma unroll
    for (int k = 0; k < kTileK; ++k) {
      if (k == kRequestAt) request(free_stage, k0 + (kStages - 1) * kTileK);
      const Thread::Values current = next;
      if (k == kTileK - 1) {  // this stage's last values are in registers: move on to the next
        cp_async_wait<kStages - 2>();
        __syncthreads();
        free_stage = stage;
        stage = stage == kStages - 1 ? 0 : stage + 1;
      }
      next = thread.read(shared.a[stage][(k + 1) % kTileK], shared.b[stage][(k + 1) % kTileK]);
      thread.multiply(current);
    }
  }
  cp_async_wait<0>();

  thread.for_each_vector(C.rows, C.cols, tile_row, tile_col, [&](int row, int col, float4 acc) {
    epilogue.store_four(acc, C, blockIdx.z, row, col);
  });
}
