// Convert bytes without converting (make it fast).
//
// This kernel turns codes of eight bits into the float16 weights `d * (q - 128)`. They have been
// repacked, so that bytes 0 and 2 of a word are neighbours, and so are bytes 1 and 3. It is right,
// but it picks out and converts every code by itself. Make `two_codes` work on both at once, with
// no conversion. Give any constant as its bits, since making a `__half` from a number counts as a
// conversion too.
//
// To check it: kernelsteps check bytes_to_halves

#include "quant/packed.cuh"

constexpr int kThreads = 32;  // a warp for each row

// Bytes i and i + 2 of the word, each less 128. i is 0 or 1.
__device__ __half2 two_codes(uint32_t word, int i) {
  const int low = word >> 8 * i & 0xff, high = word >> (8 * i + 16) & 0xff;
  return __half2(__half(low - 128), __half(high - 128));
}

// Each row has `groups` groups of eight codes, and one scale.
extern "C" __global__ void bytes_to_halves(const uint2* codes, const __half* scales, uint4* weights,
                                           int groups) {
  const size_t first = static_cast<size_t>(blockIdx.x) * groups;
  const __half2 d = __half2half2(scales[blockIdx.x]);  // the same in both halves
  const auto scaled = [&](uint32_t word, int i) {
    return bit_cast<uint32_t>(d * two_codes(word, i));
  };

  for (int g = threadIdx.x; g < groups; g += kThreads) {
    const uint2 own = codes[first + g];
    weights[first + g] = {scaled(own.x, 0), scaled(own.x, 1), scaled(own.y, 0), scaled(own.y, 1)};
  }
}
