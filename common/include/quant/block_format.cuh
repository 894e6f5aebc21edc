// What the traits of ggml's further formats share. Each trait has a header of its own.
//
// A trait is a struct with the bytes of one block. It derives from BlockFormat, and has
//   float weight(int i) const          value i of the block
//   bool encode(const Values& x)       fills the block from finite values, or says that it cannot
//   void spoil()                       makes every value a NaN or infinite
// The last two are only for `quantize`. A kernel gets the header by --pre-include, and the struct's
// name as BLOCK, so no kernel names a format. A trait includes nothing but this header, so that
// it clashes with nothing in the kernel's own.

#pragma once

#include <cuda_fp16.h>

#include <base/integers.cuh>

template <typename Format, int kCount>
struct BlockFormat {
  static constexpr int kValues = kCount;
  using Values = float[kCount];

  // Value i of a run of blocks. In embed, this takes the place of the version for blocks of 32.
  friend __device__ float value(const Format* blocks, size_t i) {
    return blocks[i / kCount].weight(i % kCount);
  }
};

// 32 codes of four bits. Byte j has code j in its low half, and code j + 16 in its high half.
struct FourBitCodes {
  uint8_t bytes[16];

  __device__ int operator[](int i) const { return bytes[i % 16] >> (i / 16 * 4) & 15; }

  __device__ void set(const int (&codes)[32]) {
    for (int j = 0; j < 16; ++j) bytes[j] = (codes[j] & 15) | (codes[j + 16] & 15) << 4;
  }
};

// 32 codes of five bits.
struct FiveBitCodes {
  uint8_t high[4];  // the top bit of code i is bit i % 8 of byte i / 8
  FourBitCodes low;

  __device__ int operator[](int i) const { return (high[i / 8] >> (i % 8) & 1) << 4 | low[i]; }

  // Each code is (x - origin) / d + offset, cut down to a whole number, with ggml's roundings: the
  // steps must not be fused. If d is so small that its reciprocal overflows, it is stored as zero.
  __device__ void set(const float (&x)[32], float origin, float d, float offset) {
    const float r = d == 0 ? 0 : 1 / d;
    int codes[32];
    uint32_t top_bits = 0;
    for (int i = 0; i < 32; ++i) {
      codes[i] = isinf(r) ? 0 : min(31, int(__fadd_rn(__fmul_rn(x[i] - origin, r), offset)));
      top_bits |= uint32_t(codes[i] >> 4 & 1) << i;
    }
    low.set(codes);
    for (int j = 0; j < 4; ++j) high[j] = top_bits >> (8 * j);
  }
};
