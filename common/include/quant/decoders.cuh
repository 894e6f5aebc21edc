// The decoders with which the fast W4A16 rungs read ggml's other formats.
//
// Every format's weight is scale * code + offset, where the code is a small number that a 16-bit
// float holds exactly. A decoder is a lane's share of a tile, and has
//   Pair pair(slice, i)           two codes, as register i of mma's A
//   float2 float_pair(slice, i)   the same as floats. LaneShare has it, for a decoder with a kZero
//   float2 slice_scale(slice)     the scales of the lane's two rows
//   float2 slice_offset(slice)    their offsets, if kHasOffsets
//   kGroupSlices                  how many neighbouring slices share those
// For repacking it names its ggml Block, and copies codes and scales from it and back. `run` counts
// the runs of 32 weights in that block, and `half` says which half of the tile a run fills.
//
// A kernel gets this header by --pre-include, and a decoder's name as WEIGHTS.

#pragma once

#include <quant/decoded.cuh>
#include <quant/mxfp4.cuh>
#include <quant/q4_k.cuh>
#include <quant/q5_0.cuh>
#include <quant/q5_1.cuh>
#include <quant/q5_k.cuh>
#include <quant/q6_k.cuh>

// Q4_0, NF4 and FP4, in the tiles of packed.cuh.
struct PackedWeights : LaneWeights {
  static constexpr int kGroupSlices = 2;
  static constexpr bool kHasOffsets = false;

  __device__ static PackedWeights of(const Tile& tile, int lane) {
    return {LaneWeights::of(tile, lane)};
  }
  __device__ static PackedWeights streamed(const Tile& tile, int lane) {
    return {LaneWeights::streamed(tile, lane)};
  }
  __device__ Pair pair(int slice, int i) const {
    return kSameType<Decoder, Q4_0Decoder> ? codes_less<4, 8>(word(slice), 4 * i)
                                           : decode(word(slice), i);
  }
  __device__ float2 float_pair(int slice, int i) const {
    return {pair(slice, i).x, pair(slice, i).y};
  }
  __device__ float2 slice_scale(int slice) const {
    return as_floats(slice < 2 ? scale(0) : scale(1));
  }
};

// One of a pair, which has a value for each of a lane's two rows, in both halves of a register.
template <typename Both>
__device__ inline Both of_row(Both rows, int i) {
  return i % 2 ? Both(rows.y, rows.y) : Both(rows.x, rows.x);
}

// Pair i of a slice times its row's scale, as w4a16_wgmma works it out. In bfloat16, a float32
// scale goes in two parts.
__device__ inline Pair times_scale(Pair codes, float2 scales, int i) {
  const Pair most = rounded(scales);
  if constexpr (kSameType<Element, __half>) return codes * of_row(most, i);
  const Pair rest = rounded({scales.x - float(most.x), scales.y - float(most.y)});
  return __hfma2(codes, of_row(most, i), codes * of_row(rest, i));
}

// So does a float16 scale. Its first eight bits and its last three each fit a bfloat16 exactly.
__device__ inline Pair times_scale(Pair codes, __half2 scales, int i) {
  if constexpr (kSameType<Element, __half>) return codes * bit_cast<Pair>(of_row(scales, i));
  const __half2 most = bit_cast<__half2>(bit_cast<uint32_t>(scales) & twice(0xfff8));
  const auto converted = [&](__half2 rows) {
    return of_row(bit_cast<Pair>(float(i % 2 ? rows.y : rows.x)), 1);  // a float's upper half
  };
  return __hfma2(codes, converted(most), codes * converted(scales - most));
}

__device__ inline Pair scaled_pair(const PackedWeights& weights, int slice, int i) {
  return times_scale(weights.pair(slice, i), weights.scale(slice / 2), i);
}

// How the formats with blocks of 32 get their codes back. The block must start as zeros.
__device__ inline void put_nibble(uint8_t (&bytes)[16], int i, int code) {
  bytes[i % 16] |= (code & 15) << i / 16 * 4;
}
__device__ inline void put_code(Nibbles& codes, int i, int code) {
  put_nibble(codes.bytes, i, code);
}
__device__ inline void put_code(FiveBitCodes& codes, int i, int code) {
  put_nibble(codes.low.bytes, i, code);
  codes.high[i / 8] |= code >> 4 << i % 8;
}
__device__ inline void put_code(int8_t (&codes)[32], int i, int code) { codes[i] = code - 128; }

// Q4_1, Q5_0, Q5_1 and Q8_0. Words 0 and 1 of the scales have d for each half, and 2 and 3 have m.
template <typename Format, int kBits, bool kOffsets>
struct Float16Scales : LaneShare<Float16Scales<Format, kBits, kOffsets>, kBits, kOffsets ? 4 : 2> {
  using Block = Format;
  static constexpr int kBlockValues = 32, kGroupSlices = 2;
  static constexpr int kZero = kOffsets ? 0 : 1 << (kBits - 1);  // the code that stands for 0
  static constexpr bool kHasOffsets = kOffsets, kFloat16Scales = true;

  __device__ Pair pair(int slice, int i) const {
    if constexpr (kBits < 8 || kSameType<Element, __half>) {
      return this->template whole_numbers<kZero>(slice, i);
    } else {
      // bfloat16 has room for only seven bits under the magic number, 128. So the eighth chooses
      // what is subtracted: 128 if it is set, or else 256.
      const uint32_t bytes = this->codes[2 * slice + i / 2] >> i % 2 * 8;
      return bit_cast<Pair>(masked_into(bytes, twice(0x7f), PairOf<Element>::kMagic)) -
             bit_cast<Pair>(masked_and_flipped(bytes, twice(0x80), twice(0x4380)));
    }
  }
  __device__ float2 slice_scale(int slice) const {
    return floats_in(slice < 2 ? this->scales[0] : this->scales[1]);
  }
  __device__ float2 slice_offset(int slice) const {
    return floats_in(slice < 2 ? this->scales[2] : this->scales[3]);
  }

  __device__ static int code(const Block& block, int i) {
    return block.codes[i] + (kBits == 8 ? kZero : 0);
  }
  __device__ static void set_code(Block& block, int i, int code) { put_code(block.codes, i, code); }
  __device__ void take_scales(const Block& block, int, int half, int lower) {
    set_half(this->scales[half], lower, block.d);
    if constexpr (kOffsets) set_half(this->scales[2 + half], lower, block.m);
  }
  __device__ void give_scales(Block& block, int, int half, int lower) const {
    block.d = half_in(this->scales[half], lower);
    if constexpr (kOffsets) block.m = half_in(this->scales[2 + half], lower);
  }
};
using Q4_1Weights = Float16Scales<Q4_1, 4, true>;
using Q5_0Weights = Float16Scales<Q5_0, 5, false>;
using Q5_1Weights = Float16Scales<Q5_1, 5, true>;
using Q8_0Weights = Float16Scales<Q8_0, 8, false>;

// Q4_K and Q5_K. Repacking widens the six-bit scales and minimums to bytes, and repeats d and dmin
// in each tile. That costs half a bit a weight, and lets a warp decode any tile on its own.
template <typename Format, int kBits>
struct SixBitScales : LaneShare<SixBitScales<Format, kBits>, kBits, 4> {
  using Block = Format;
  static constexpr int kBlockValues = 256, kGroupSlices = 2;
  static constexpr bool kHasOffsets = true;
  enum { kD, kDmin, kScales, kMinimums };  // the words of the scales

  __device__ Pair pair(int slice, int i) const { return this->template whole_numbers<0>(slice, i); }
  __device__ float2 slice_scale(int slice) const { return times(kD, kScales, slice); }
  __device__ float2 slice_offset(int slice) const {
    const float2 minimum = times(kDmin, kMinimums, slice);
    return {-minimum.x, -minimum.y};
  }

  __device__ static int code(const Block& block, int i) { return block.code(i); }
  __device__ static void set_code(Block& block, int i, int code) { block.set_code(i, code); }
  __device__ void take_scales(const Block& block, int run, int half, int lower) {
    set_half(this->scales[kD], lower, block.scales.d);
    set_half(this->scales[kDmin], lower, block.scales.dmin);
    set_byte(this->scales[kScales], 2 * half + lower, block.scales.scale(run));
    set_byte(this->scales[kMinimums], 2 * half + lower, block.scales.minimum(run));
  }
  __device__ void give_scales(Block& block, int run, int half, int lower) const {
    block.scales.d = half_in(this->scales[kD], lower);
    block.scales.dmin = half_in(this->scales[kDmin], lower);
    block.scales.set(run, byte_in(this->scales[kScales], 2 * half + lower),
                     byte_in(this->scales[kMinimums], 2 * half + lower));
  }

 private:
  // A float32 holds these products exactly: they have 11 bits times 6.
  __device__ float2 times(int factors, int bytes, int slice) const {
    const float2 factor = floats_in(this->scales[factors]);
    const uint32_t word = this->scales[bytes];
    return {factor.x * byte_as_float(word, slice & 2), factor.y * byte_as_float(word, slice | 1)};
  }
};
using Q4_KWeights = SixBitScales<Q4_K, 4>;
using Q5_KWeights = SixBitScales<Q5_K, 5>;

// Q6_K has a scale for every slice. Words 0 and 1 have those of each half, plus 128, and word 2
// has d.
struct Q6_KWeights : LaneShare<Q6_KWeights, 6, 3> {
  using Block = Q6_K;
  static constexpr int kBlockValues = 256, kGroupSlices = 1, kZero = 32;
  static constexpr bool kHasOffsets = false;

  __device__ Pair pair(int slice, int i) const { return whole_numbers<kZero>(slice, i); }
  __device__ float2 slice_scale(int slice) const {
    const float2 d = floats_in(scales[2]);
    const float2 own = as_floats(small_scales(slice));
    return {d.x * own.x, d.y * own.y};
  }
  // The 8-bit scales of the two rows. Their bytes go under the magic number, as codes do.
  __device__ __half2 small_scales(int slice) const {
    const uint32_t word = slice < 2 ? scales[0] : scales[1];
    return codes_less<8, 128, __half>(word >> slice % 2 * 8, 0);
  }

  __device__ static int code(const Block& block, int i) { return block.code(i); }
  __device__ static void set_code(Block& block, int i, int code) { block.set_code(i, code); }
  __device__ void take_scales(const Block& block, int run, int half, int lower) {
    for (int s = 0; s < 2; ++s)
      set_byte(scales[half], s + 2 * lower, block.scales[2 * run + s] + 128);
    set_half(scales[2], lower, block.d);
  }
  __device__ void give_scales(Block& block, int run, int half, int lower) const {
    for (int s = 0; s < 2; ++s)
      block.scales[2 * run + s] = byte_in(scales[half], s + 2 * lower) - 128;
    block.d = half_in(scales[2], lower);
  }
};

// In float16, a scale of 18 bits is the sum of two parts. The smaller times a code is exact, so the
// weight is rounded only once.
__device__ inline Pair scaled_pair(const Q6_KWeights& weights, int slice, int i) {
  if constexpr (!kSameType<Element, __half>) return rounded_pair(weights, slice, i);
  const __half2 d = bit_cast<__half2>(weights.scales[2]), own = weights.small_scales(slice);
  const __half2 most = __hmul2_rn(d, own), rest = __hfma2(d, own, -most);
  const __half2 codes = bit_cast<__half2>(weights.pair(slice, i));
  return bit_cast<Pair>(__hfma2(codes, of_row(most, i), codes * of_row(rest, i)));
}

// MXFP4's codes are floats already. Their sign moves to the top of a 16-bit float, and their other
// three bits to the end of its exponent and the start of its fraction. That gives the value times a
// tiny power of two, and one multiplication puts it right.
struct MXFP4Weights : LaneShare<MXFP4Weights, 4, 1> {
  using Block = MXFP4;
  static constexpr int kBlockValues = 32, kGroupSlices = 2;
  static constexpr bool kHasOffsets = false;

  // Each byte has two codes. The bits of pairs 0 and 1 are as far apart as a float16 needs them, so
  // one mask takes them all. Pairs 2 and 3 fill the gaps.
  __device__ static int sign_at(int i) { return (i % 2 ? 0 : 8) + (i < 2 ? 7 : 0); }
  __device__ static int magnitude_at(int i) { return (i % 2 ? 0 : 8) + (i < 2 ? 1 : 4); }

  __device__ Pair tiny_pair(int slice, int i) const {
    constexpr int kLowestBit = kSameType<Element, __half> ? 9 : 6;  // the top bit of the fraction
    const uint32_t sign = shifted_left(codes[slice], 15 - sign_at(i)) & twice(0x8000);
    const uint32_t magnitude = shifted_left(codes[slice], kLowestBit - magnitude_at(i));
    if (sign_at(i) - magnitude_at(i) == 15 - kLowestBit) {
      return bit_cast<Pair>(magnitude & twice(0x8000 | 7 << kLowestBit));
    }
    return bit_cast<Pair>(masked_into(magnitude, twice(7 << kLowestBit), sign));
  }
  __device__ Pair pair(int slice, int i) const {
    constexpr uint32_t kPower = twice(kSameType<Element, __half> ? 0x7800 : 0x7f00);  // 2^15, 2^127
    // Adding 0 turns -0 into 0.
    return __hfma2(tiny_pair(slice, i), bit_cast<Pair>(kPower), bit_cast<Pair>(0u));
  }
  __device__ float2 float_pair(int slice, int i) const {
    return {pair(slice, i).x, pair(slice, i).y};
  }
  // As in mxfp4.cuh, the codes are doubled and the scales halved.
  __device__ float2 slice_scale(int slice) const {
    const uint32_t own = scales[0] >> slice / 2 * 16;
    return {MXFP4::half_scale(byte_in(own, 0)), MXFP4::half_scale(byte_in(own, 1))};
  }

  __device__ uint32_t bits(int slice, int i) const {
    const uint32_t word = codes[slice];
    return (word >> sign_at(i) & twice(1)) << 3 | (word >> magnitude_at(i) & twice(7));
  }
  __device__ void set_bits(int slice, int i, uint32_t both) {
    codes[slice] |= (both >> 3 & twice(1)) << sign_at(i) | (both & twice(7)) << magnitude_at(i);
  }
  __device__ static int code(const Block& block, int i) { return block.codes[i]; }
  __device__ static void set_code(Block& block, int i, int code) {
    put_nibble(block.codes.bytes, i, code);
  }
  __device__ void take_scales(const Block& block, int, int half, int lower) {
    set_byte(scales[0], 2 * half + lower, block.exponent);
  }
  __device__ void give_scales(Block& block, int, int half, int lower) const {
    block.exponent = byte_in(scales[0], 2 * half + lower);
  }
};

// A scale is a power of two, which a bfloat16 always holds. A float16 holds none below 2^-24, so a
// small scale is taken 16 times, and its codes a sixteenth. Any smaller still makes weights of 0.
// A huge scale stays finite, since ggml gives one to a block of zeros.
__device__ inline Pair scaled_pair(const MXFP4Weights& weights, int slice, int i) {
  const float2 scales = weights.slice_scale(slice);
  const float scale = i % 2 ? scales.y : scales.x;
  if constexpr (kSameType<Element, __half>) {
    const bool small = scale < 1;
    const Pair codes = weights.tiny_pair(slice, i) * bit_cast<Pair>(twice(small ? 0x6800 : 0x7800));
    return codes * bit_cast<Pair>(__float2half2_rn(small ? 16 * scale : fminf(scale, 65504)));
  } else {
    return weights.pair(slice, i) * bit_cast<Pair>(permute(bit_cast<uint32_t>(scale), 0, 0x3232));
  }
}
