// Dequantize with a code book: look each code up, and multiply by its block's scale.
//
// As for Q4_0, most of the bytes are the results, so a thread makes whole vectors of those.

#include "base/element.cuh"
#include "base/vector.cuh"
#include "quant/code_book.cuh"

#ifndef BITS
#define BITS 4
#define BLOCK_SIZE 64
#endif

constexpr int kBits = BITS, kBlock = BLOCK_SIZE;
constexpr int kThreads = 256;
constexpr int kWidth = 16 / sizeof(Element);  // values in a vector
constexpr int kVectors = 4;  // for each thread, so that several loads are in flight
constexpr int kChunk = kThreads * kVectors * kWidth;

// The codes of one vector: 16, 32 or 64 bits.
using Codes =
    Either<kWidth * kBits == 16, uint16_t, Either<kWidth * kBits == 32, uint32_t, uint64_t>>;

// Makes the `count` values from `start` on, which is a multiple of 32. Unless they are null, they
// are multiplied by `scales`, and `offset` is added.
extern "C" __global__ void __launch_bounds__(kThreads)
    dequantize_blockwise(const Codes* __restrict__ codes, const float* __restrict__ scales,
                         const float* offset, Element* __restrict__ y, size_t start, size_t count,
                         const __grid_constant__ CodeBook<kBits> argument) {
  const auto place = [&](int v) {
    return static_cast<size_t>(blockIdx.x) * kChunk + (v * kThreads + threadIdx.x) * kWidth;
  };
  Codes loaded[kVectors];
  float scale[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    const size_t index = start + min(place(v), count - 1);
    loaded[v] = codes[index / kWidth];
    scale[v] = scales ? scales[index / kBlock] : 1.0f;
  }
  __shared__ CodeBook<kBits> book;
  share(book, argument);  // while those loads are on their way
  const float centre = offset ? *offset : 0.0f;

#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    Vector<Element, kWidth> results;
    for (int i = 0; i < kWidth; ++i) {
      const int code = loaded[v] >> code_position<kBits>(i) & (1 << kBits) - 1;
      // Rounded twice, as the format defines it: the compiler may not fuse these two.
      results[i] = __fmul_rn(book.values[code], scale[v]) + centre;
    }
    if (place(v) + kWidth <= count) {
      store_vector(y + place(v), results);
    } else {
      for (int i = 0; i < kWidth; ++i) {
        if (place(v) + i < count) y[place(v) + i] = results[i];
      }
    }
  }
}
