// The rate of mma: each warp multiplies the same fragments again and again, from its registers.

#include <ptx/mma.cuh>

constexpr int kThreads = 512, kRows = 2, kCols = 4, kUnroll = 8;  // a warp's tile, in fragments
constexpr int kWords = kThreads * (4 * kRows + 2 * kCols);        // that it reads

#if __CUDA_ARCH__ >= 750
constexpr int kSums = 4, kFlops = 2 * 16 * 8 * 16;

__device__ inline void multiply(float (&c)[kSums], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  mma<__half>(c, a, b[0], b[1]);
}
#else  // Volta's instruction makes four small products
constexpr int kSums = 8, kFlops = 4 * 2 * 8 * 8 * 4;

__device__ inline void multiply(float (&c)[kSums], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7},"
      " {%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]),
        "+f"(c[7])
      : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]));
}
#endif

constexpr int kRoundFlops = kThreads / kWarpSize * kUnroll * kRows * kCols * kFlops;  // of a block

extern "C" __global__ void __launch_bounds__(kThreads)
    probe_mma(int rounds, const uint32_t* halves, float* sums) {
  const uint32_t* own = halves + threadIdx.x * (kWords / kThreads);
  uint32_t a[kRows][4], b[kCols][2];
#pragma unroll
  for (int i = 0; i < 4 * kRows; ++i) a[i / 4][i % 4] = own[i];
#pragma unroll
  for (int i = 0; i < 2 * kCols; ++i) b[i / 2][i % 2] = own[4 * kRows + i];

  float acc[kRows * kCols][kSums] = {};
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int i = 0; i < kUnroll * kRows * kCols; ++i) {
      const int tile = i % (kRows * kCols);
      multiply(acc[tile], a[tile / kCols], b[tile % kCols]);
    }
  }
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kRows * kCols * kSums; ++i) sum += acc[i / kSums][i % kSums];
  sums[blockIdx.x * kThreads + threadIdx.x] = sum;
}
