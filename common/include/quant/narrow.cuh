// Whole-number weights of BITS bits, and how they become the activations' type, Element.
//
// Eight bits are plain int8. Four are stored plus 8, eight to a word: the first four in its low
// nibbles, and the next four in its high ones.

#pragma once

#include <quant/packed.cuh>

#ifndef BITS
#define BITS 4
#endif

constexpr int kWidening = 8 * sizeof(Element) / BITS;  // how many times as much room Elements take

// Weights 4i to 4i + 3, as int8. A code plus 120 is the weight plus 128, and carries nothing over.
__device__ inline uint32_t four_weights(const uint32_t* words, int i) {
  if constexpr (BITS == 8) return words[i];
  return ((words[i / 2] >> i % 2 * 4 & 0x0f0f0f0f) + 0x78787878) ^ 0x80808080;
}

// Register i of the weights as Elements, exactly. 0x64 in front of a byte is the float 1024 + byte.
__device__ inline uint32_t widened(const uint32_t* words, int i) {
  if constexpr (kSameType<Element, int8_t>) return four_weights(words, i);
  const uint32_t plus_128 = four_weights(words, i / 2) ^ 0x80808080;
  const uint32_t plus_1152 = __byte_perm(plus_128, 0x64, i % 2 ? 0x4342 : 0x4140);
  const __half2 pair = bit_cast<__half2>(plus_1152) - __half2(1152, 1152);
  if constexpr (kSameType<Element, __half>) return bit_cast<uint32_t>(pair);
  return bit_cast<uint32_t>(__float22bfloat162_rn(__half22float2(pair)));
}
