// stmatrix (SM90), the reverse of ldmatrix.

#pragma once

#include <base/basics.cuh>

// Stores four matrices of 8 rows x 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8,
// and for each matrix the four bytes at row l / 4, word l % 4.
__device__ inline void stmatrix_x4(void* row, const uint32_t (&words)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

// The same, but each matrix is stored transposed.
__device__ inline void stmatrix_x4_transposed(void* row, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}
