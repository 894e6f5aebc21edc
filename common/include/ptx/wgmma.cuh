// wgmma (SM90a): four warps, a warpgroup, multiply tiles that stay in shared memory.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <base/basics.cuh>

constexpr int kWarpgroupSize = 4 * kWarpSize;
constexpr int kWgmmaM = 64;  // rows of C for a warpgroup: 16 for each warp

// Tells wgmma where an operand with the 128-byte swizzle lies. Distances count in 16 bytes.
__device__ inline uint64_t wgmma_descriptor(uint32_t address, uint32_t bytes_between_boxes) {
  constexpr uint64_t kEightRows = 1024 / 16, kSwizzle128 = 1;
  const uint32_t start = address / 16 % (1 << 14);
  return (start | bytes_between_boxes / 16 << 16) | kEightRows << 32 | kSwizzle128 << 62;
}

// The same without a swizzle. Eight rows by 32 bytes of K are then two runs of 128 bytes, one after
// the other: first 16 bytes of each row, and then the other 16.
__device__ inline uint64_t wgmma_plain_descriptor(uint32_t address, uint64_t bytes_for_eight_rows) {
  return address / 16 % (1 << 14) | 128 / 16 << 16 | bytes_for_eight_rows / 16 << 32;
}

// Comes before a group of wgmmas: the accumulators are the tensor cores' from here on.
__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes the group.
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all groups but the newest kPending. Their tiles may then be overwritten.
template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The same, so that these accumulators may be read. The compiler takes them to be ready as soon as
// a wgmma is issued; the empty statements keep it from moving a read above the wait.
template <int kPending = 0, typename Sum, int kCount>
__device__ inline void wgmma_finish(Sum (&acc)[kCount][4]) {
  wgmma_wait<kPending>();
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    if constexpr (kSameType<Sum, float>) {
      asm volatile("" : "+f"(acc[i / 4][i % 4]));
    } else {
      asm volatile("" : "+r"(acc[i / 4][i % 4]));
    }
  }
}

// Every warp of a block starts with as many registers as the others. With these a warpgroup keeps
// only kCount for each thread, and another waits until it can have kCount.
template <int kCount>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ inline void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Inline PTX has no arrays, and a wgmma of width 256 names 128 registers, so macros spell the lists
// out. Operands %0 to %2 are marked as outputs only so that their numbers are the same at any
// width.
// clang-format off
#define NAMES_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define NAMES_32 NAMES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define NAMES_48 NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define NAMES_64 NAMES_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define NAMES_80 NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define NAMES_96 NAMES_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define NAMES_112 NAMES_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define NAMES_128 NAMES_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define NAMES_144 NAMES_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define NAMES_160 NAMES_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define NAMES_176 NAMES_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define NAMES_192 NAMES_176 ", %91, %92, %93, %94, %95, %96, %97, %98"
#define NAMES_208 NAMES_192 ", %99, %100, %101, %102, %103, %104, %105, %106"
#define NAMES_224 NAMES_208 ", %107, %108, %109, %110, %111, %112, %113, %114"
#define NAMES_240 NAMES_224 ", %115, %116, %117, %118, %119, %120, %121, %122"
#define NAMES_256 NAMES_240 ", %123, %124, %125, %126, %127, %128, %129, %130"

#define FRAGMENT(C, n) C(acc[n][0]), C(acc[n][1]), C(acc[n][2]), C(acc[n][3])
#define TWO_FRAGMENTS(C, n) FRAGMENT(C, n), FRAGMENT(C, n + 1)
#define SUMS_16(C) TWO_FRAGMENTS(C, 0)
#define SUMS_32(C) SUMS_16(C), TWO_FRAGMENTS(C, 2)
#define SUMS_48(C) SUMS_32(C), TWO_FRAGMENTS(C, 4)
#define SUMS_64(C) SUMS_48(C), TWO_FRAGMENTS(C, 6)
#define SUMS_80(C) SUMS_64(C), TWO_FRAGMENTS(C, 8)
#define SUMS_96(C) SUMS_80(C), TWO_FRAGMENTS(C, 10)
#define SUMS_112(C) SUMS_96(C), TWO_FRAGMENTS(C, 12)
#define SUMS_128(C) SUMS_112(C), TWO_FRAGMENTS(C, 14)
#define SUMS_144(C) SUMS_128(C), TWO_FRAGMENTS(C, 16)
#define SUMS_160(C) SUMS_144(C), TWO_FRAGMENTS(C, 18)
#define SUMS_176(C) SUMS_160(C), TWO_FRAGMENTS(C, 20)
#define SUMS_192(C) SUMS_176(C), TWO_FRAGMENTS(C, 22)
#define SUMS_208(C) SUMS_192(C), TWO_FRAGMENTS(C, 24)
#define SUMS_224(C) SUMS_208(C), TWO_FRAGMENTS(C, 26)
#define SUMS_240(C) SUMS_224(C), TWO_FRAGMENTS(C, 28)
#define SUMS_256(C) SUMS_240(C), TWO_FRAGMENTS(C, 30)

#define FOR_EACH_WIDTH(F) F(16) F(32) F(48) F(64) F(80) F(96) F(112) F(128) \
  F(144) F(160) F(176) F(192) F(208) F(224) F(240) F(256)

#define WGMMA(N, K_AND_TYPES, CONSTRAINT, FLAGS)                            \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, %2, 0;"                  \
               "  wgmma.mma_async.sync.aligned.m64n" #N K_AND_TYPES         \
               "  {" NAMES_##N "}, %0, %1, add" FLAGS "; }"                 \
               : "+l"(a), "+l"(b), "+r"(add), SUMS_##N(CONSTRAINT))

// The flags of a 16-bit wgmma: the signs of A and of B, then whether each is to be transposed.
#define WGMMA_16_BIT(N, K_AND_TYPES)                                                    \
  if constexpr (kAAlongK && kBAlongK) WGMMA(N, K_AND_TYPES, "+f", ", 1, 1, 0, 0");      \
  else if constexpr (kAAlongK)        WGMMA(N, K_AND_TYPES, "+f", ", 1, 1, 0, 1");      \
  else if constexpr (kBAlongK)        WGMMA(N, K_AND_TYPES, "+f", ", 1, 1, 1, 0");      \
  else                                WGMMA(N, K_AND_TYPES, "+f", ", 1, 1, 1, 1")

#define WGMMA_IF_WIDTH(N)                                                               \
  if constexpr (8 * kCount == N) {                                                      \
    if constexpr (kSameType<T, __half>)        { WGMMA_16_BIT(N, "k16.f32.f16.f16"); }   \
    if constexpr (kSameType<T, __nv_bfloat16>) { WGMMA_16_BIT(N, "k16.f32.bf16.bf16"); } \
    if constexpr (kSameType<T, int8_t>)        { WGMMA(N, "k32.s32.s8.s8", "+r", ""); }  \
  }

// Starts acc = A * B, or acc += A * B if `add`, over 32 bytes of K. `a` and `b` are descriptors.
// Each warp's accumulators are a strip of kCount fragments, laid out as mma's are. Initialize them
// even if they are to be replaced, or CUDA 12.8's assembler makes each wgmma wait for the last.
template <typename T, bool kAAlongK, bool kBAlongK, typename Sum, int kCount>
__device__ inline void wgmma(Sum (&acc)[kCount][4], uint64_t a, uint64_t b, uint32_t add) {
  static_assert(kCount % 2 == 0 && kCount <= 32, "the width must be a multiple of 16, up to 256");
  static_assert(sizeof(T) == 2 || (kAAlongK && kBAlongK), "only 16-bit operands can be transposed");
  FOR_EACH_WIDTH(WGMMA_IF_WIDTH)
}

#define WGMMA_FROM_REGISTERS(N, K_AND_TYPES, CONSTRAINT, FLAGS)                              \
  asm volatile("{ .reg .b32 a0, a1, a2, a3; mov.b64 {a0, a1}, %0; mov.b64 {a2, a3}, %1;"     \
               "  wgmma.mma_async.sync.aligned.m64n" #N K_AND_TYPES                          \
               "  {" NAMES_##N "}, {a0, a1, a2, a3}, %2, " FLAGS "; }"                       \
               : "+l"(front), "+l"(back), "+l"(b), SUMS_##N(CONSTRAINT))

#define REGISTERS_16_BIT(N, TYPES)                                                           \
  if constexpr (kBAlongK) WGMMA_FROM_REGISTERS(N, "k16.f32." TYPES, "+f", "1, 1, 1, 0");     \
  else                    WGMMA_FROM_REGISTERS(N, "k16.f32." TYPES, "+f", "1, 1, 1, 1")

#define REGISTERS_IF_WIDTH(N)                                                                \
  if constexpr (8 * kCount == N) {                                                           \
    if constexpr (kSameType<T, __half>)             { REGISTERS_16_BIT(N, "f16.f16"); }      \
    else if constexpr (kSameType<T, __nv_bfloat16>) { REGISTERS_16_BIT(N, "bf16.bf16"); }    \
    else if constexpr (kAdd) WGMMA_FROM_REGISTERS(N, "k32.s32.s8.s8", "+r", "1");            \
    else                     WGMMA_FROM_REGISTERS(N, "k32.s32.s8.s8", "=r", "0");            \
  }

// Starts acc += A * B over 32 bytes of K. Each warp holds its 16 rows of A as mma's fragment. Like
// acc, those registers are the tensor cores' until the wait. Without kAdd, acc = A * B.
template <typename T, bool kAdd = true, bool kBAlongK = true, typename Sum, int kCount>
__device__ inline void wgmma_from_registers(Sum (&acc)[kCount][4], const uint32_t (&a)[4],
                                            uint64_t b) {
  static_assert(kCount % 2 == 0 && kCount <= 32, "the width must be a multiple of 16, up to 256");
  static_assert(kAdd || kSameType<T, int8_t>, "only int8 sums can be replaced here");
  uint64_t front, back;
  asm("mov.b64 %0, {%2, %3}; mov.b64 %1, {%4, %5};"
      : "=l"(front), "=l"(back) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  FOR_EACH_WIDTH(REGISTERS_IF_WIDTH)
}
// clang-format on
