#include <cuda_fp8.h>
#include <mma.h>

#include <probe.cuh>

using namespace nvcuda;

// A register full of small integers of type T.
template <typename T>
__device__ u32 small(u32 seed, int salt) {
  T values[4 / sizeof(T)];
  for (T& value : values) value = T(float((seed = seed * 69069 + salt) >> 29) - 3);
  u32 word;
  memcpy(&word, values, 4);
  return word;
}

#define MMA(T, SUM, TEXT, D, A, B)                                                             \
  [&] {                                                                                        \
    u32 d[4] = {small<SUM>(a, 7), small<SUM>(a, 8), small<SUM>(a, 9), small<SUM>(a, 10)};      \
    const u32 s = id * 2654435761u + a;                                                        \
    asm("mma.sync.aligned." TEXT " {" D "}, {" A "}, {" B "}, {" D "};"                        \
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                                       \
        : "r"(small<T>(s, 1 << 28)), "r"(small<T>(s, 2 << 28)), "r"(small<T>(s, 5 << 28)),     \
          "r"(small<T>(s, 9 << 28)), "r"(small<T>(s * 3, 5)), "r"(small<T>(s * 5, 6)));        \
    return ((d[0] * 31ull + d[1]) * 31 + d[2]) * 31 + d[3];                                    \
  }()
#define D4 "%0, %1, %2, %3"
#define A4 "%4, %5, %6, %7"

template <int M, int N, int K, typename Tag, typename T, typename Sum, typename LayoutA, typename LayoutB>
__device__ u64 through_wmma(u32 seed, wmma::layout_t layout) {
  __shared__ __align__(32) u8 memory[2][32 * 48 * 4];
  T* in = reinterpret_cast<T*>(memory[0]);
  Sum* sums = reinterpret_cast<Sum*>(memory[1]);
  __syncthreads();
  for (int i = threadIdx.x; i < sizeof(memory[0]) / sizeof(T); i += 256) in[i] = T(float((seed = seed * 69069 + i) >> 30));
  for (int i = threadIdx.x; i < sizeof(memory[0]) / sizeof(Sum); i += 256) sums[i] = Sum(float(i % 7));
  __syncthreads();
  if (threadIdx.x < 32) {
    wmma::fragment<wmma::matrix_a, M, N, K, Tag, LayoutA> left;
    wmma::fragment<wmma::matrix_b, M, N, K, Tag, LayoutB> right;
    wmma::fragment<wmma::accumulator, M, N, K, Sum> sum;
    wmma::load_matrix_sync(left, in, 48);
    wmma::load_matrix_sync(right, in + 32, 32);
    wmma::load_matrix_sync(sum, sums, 48, layout);
    wmma::mma_sync(sum, left, right, sum);
    for (int i = 0; i < sum.num_elements; ++i) sum.x[i] += sum.x[i];
    wmma::store_matrix_sync(sums, sum, 32, layout);
  }
  __syncthreads();
  return bits(sums[threadIdx.x]) * 31 + bits(sums[threadIdx.x + 256]) + 7 * bits(sums[threadIdx.x + 512]);
}

PROBE() {
  PUT(MMA(__half, float, "m16n8k16.row.col.f32.f16.f16.f32", D4, A4, "%8, %9"));
  PUT(MMA(__half, float, "m16n8k8.row.col.f32.f16.f16.f32", D4, "%4, %5", "%8"));
  PUT(MMA(__half, __half, "m16n8k16.row.col.f16.f16.f16.f16", "%0, %1", A4, "%8, %9"));
  PUT(MMA(__nv_bfloat16, float, "m16n8k16.row.col.f32.bf16.bf16.f32", D4, A4, "%8, %9"));
  PUT(MMA(float, float, "m16n8k8.row.col.f32.tf32.tf32.f32", D4, A4, "%8, %9"));
  PUT(MMA(float, float, "m16n8k4.row.col.f32.tf32.tf32.f32", D4, "%4, %5", "%8"));
  PUT(MMA(int8_t, int, "m16n8k32.row.col.s32.s8.u8.s32", D4, A4, "%8, %9"));
  PUT(MMA(int8_t, int, "m16n8k16.row.col.satfinite.s32.u8.s8.s32", D4, "%4, %5", "%8"));
  PUT(MMA(int8_t, int, "m8n8k16.row.col.s32.s8.s8.s32", "%0, %1", "%4", "%8"));
  PUT(MMA(__nv_fp8_e4m3, float, "m16n8k32.row.col.f32.e4m3.e4m3.f32", D4, A4, "%8, %9"));
  double d0 = c % 5, d1 = c % 7;
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(d0), "+d"(d1) : "d"(double(a % 100)), "d"(double(b % 100)));
  PUT(d0, d1);

  __shared__ uint4 rows[256];
  rows[threadIdx.x] = {a, b, c, a + b};
  __syncthreads();
  const u32 row = shared_address(rows + threadIdx.x * 5 % 256);
  u32 w[4];
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(w[0]) : "r"(row));
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];" : "=r"(w[1]), "=r"(w[2]) : "r"(row));
  PUT(w[0], w[1], w[2]);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {" D4 "}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(row));
  PUT(w[0], w[1], w[2], w[3]);
  __syncthreads();
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {" D4 "};" ::"r"(a), "r"(b), "r"(c), "r"(id), "r"(row) : "memory");
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%2], {%0, %1};" ::"r"(c), "r"(a), "r"(row) : "memory");
  __syncthreads();
  PUT(rows[threadIdx.x].x, rows[threadIdx.x].y, rows[threadIdx.x].z, rows[threadIdx.x].w);

  using Row = wmma::row_major;
  using Col = wmma::col_major;
  PUT(through_wmma<16, 16, 16, __half, __half, float, Row, Row>(a, wmma::mem_row_major));
  PUT(through_wmma<32, 8, 16, __half, __half, __half, Col, Col>(a, wmma::mem_col_major));
  PUT(through_wmma<8, 32, 16, __nv_bfloat16, __nv_bfloat16, float, Col, Row>(a, wmma::mem_col_major));
  PUT(through_wmma<32, 8, 16, int8_t, int8_t, int, Col, Row>(a, wmma::mem_row_major));
  PUT(through_wmma<16, 16, 8, wmma::precision::tf32, float, float, Row, Col>(a, wmma::mem_row_major));
  PUT(through_wmma<8, 8, 4, double, double, double, Row, Col>(a, wmma::mem_row_major));
}
