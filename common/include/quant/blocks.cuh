// ggml's block formats, byte for byte. A block is 32 neighbouring values of one row.

#pragma once

#include <cuda_fp16.h>

#include <base/basics.cuh>

constexpr int kBlockSize = 32;

// 32 codes of four bits. Byte j has code j in its low half, and code j + 16 in its high half.
struct Nibbles {
  uint8_t bytes[16];

  __device__ int operator[](int i) const { return bytes[i % 16] >> (i / 16 * 4) & 15; }
};

struct Q4_0 {  // 18 bytes
  __half d;
  Nibbles codes;

  __device__ float weight(int i) const { return float(d) * (codes[i] - 8); }
};

struct Q4_1 {  // 20 bytes
  __half d, m;
  Nibbles codes;

  __device__ float weight(int i) const { return float(d) * codes[i] + float(m); }
};

struct Q8_0 {  // 34 bytes
  __half d;
  int8_t codes[32];

  __device__ float weight(int i) const { return float(d) * codes[i]; }
};

struct __align__(4) Q8_1 {  // 36 bytes, for activations
  __half d, s;
  int8_t codes[32];

  __device__ float weight(int i) const { return float(d) * codes[i]; }

  // Codes 4i to 4i + 3.
  __device__ int word(int i) const { return reinterpret_cast<const int*>(codes)[i]; }

  __device__ int sum_of_codes() const {
    int total = 0;
    for (int i = 0; i < 8; ++i) total = __dp4a(word(i), 0x01010101, total);
    return total;
  }

  // The sum of the 32 values. That is s, unless it was too large for a float16.
  __device__ float sum() const { return __hisinf(s) ? float(d) * sum_of_codes() : float(s); }
};

#ifndef BLOCK
#define BLOCK Q4_0
#endif
using Block = BLOCK;
