// float16 has ten fraction bits, so a whole byte fits under the 1024. That gives 1024 + q, and
// taking off 1024 + 128, whose bits are 0x6480, leaves q - 128 exactly. The scale must come after
// that: 1024 + q times d would be rounded, and the subtraction would leave mostly the error.

#include "quant/packed.cuh"

constexpr int kThreads = 32;  // a warp for each row

// Bytes i and i + 2 of the word, each less 128. i is 0 or 1.
__device__ __half2 two_codes(uint32_t word, int i) {
  const uint32_t both = (word >> 8 * i & 0x00ff00ff) | 0x64006400;
  return bit_cast<__half2>(both) - bit_cast<__half2>(0x64806480);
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
