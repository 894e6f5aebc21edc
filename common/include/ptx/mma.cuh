// ldmatrix and mma, the warp-wide tensor-core instructions of SM75 and later.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <base/basics.cuh>

// Loads four matrices of 8 rows x 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8,
// and receives from each matrix the four bytes at row l / 4, word l % 4.
__device__ inline void ldmatrix_x4(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// c (16 x 8) += a (16 rows x 32 bytes of K) * b (8 columns x 32 bytes of K).
template <typename T, typename Sum>
__device__ void mma(Sum (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

#define MMA_SM80(SHAPE_AND_TYPES, SUM)                                   \
  asm("mma.sync.aligned." SHAPE_AND_TYPES                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : SUM(c[0]), SUM(c[1]), SUM(c[2]), SUM(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <>
__device__ inline void mma<__half>(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                   uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  MMA_SM80("m16n8k16.row.col.f32.f16.f16.f32", "+f");
#else  // SM75 takes half of K at a time
  for (int k = 0; k < 2; ++k) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k == 0 ? b0 : b1));
  }
#endif
}

template <>
__device__ inline void mma<int8_t>(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  MMA_SM80("m16n8k32.row.col.s32.s8.s8.s32", "+r");
#else  // SM75 takes half of K, and half of the rows, at a time
  for (int k = 0; k < 2; ++k) {
    for (int m = 0; m < 2; ++m) {
      asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+r"(c[2 * m]), "+r"(c[2 * m + 1])
          : "r"(a[2 * k + m]), "r"(k == 0 ? b0 : b1));
    }
  }
#endif
}

#if __CUDA_ARCH__ >= 800
template <>
__device__ inline void mma<__nv_bfloat16>(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                          uint32_t b1) {
  MMA_SM80("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}
#endif

#undef MMA_SM80

// As ldmatrix_x4, but each lane receives two elements of a column: rows 2 * (l % 4) and the next,
// of column l / 4.
__device__ inline void ldmatrix_x4_transposed(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}
