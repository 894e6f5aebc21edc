// Look 4-bit codes up in a code book that lies in registers.

#pragma once

#include <base/basics.cuh>

// Four of the eight bytes of a and b, each chosen by one of the four lowest nibbles of `selector`.
// The top bit of those nibbles must be 0.
__device__ inline uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
  return result;
}

// The values of four codes, the lower four of the word or the `upper`, in a table of 16 bytes.
// Three bits of a code choose a byte in each half of the table, and the fourth chooses between the
// two.
__device__ inline uint32_t look_up(const uint4& table, uint32_t word, int upper) {
  const uint32_t within = (word & 0x77777777) >> 16 * upper;
  const uint32_t between = ((word >> 1 & 0x44444444) | 0x32103210) >> 16 * upper;
  return permute(permute(table.x, table.y, within), permute(table.z, table.w, within), between);
}

// Sixteen 16-bit floats, as a table of their low bytes and a table of their high bytes.
struct RegisterBook {
  uint4 low, high;

  // The two values of the word's byte i, that of its high nibble first. Bytes 0 and 1 need the same
  // two look-ups, as do 2 and 3, and the compiler makes them once.
  __device__ uint32_t pair(uint32_t word, int i) const {
    return permute(look_up(low, word, i / 2), look_up(high, word, i / 2), i % 2 ? 0x6273 : 0x4051);
  }
};
