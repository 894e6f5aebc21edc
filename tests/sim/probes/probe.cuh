// What every probe starts with. PUT(x) records a value for this thread and this source line.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <base/basics.cuh>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = unsigned long long;
using s64 = long long;

constexpr int kAll = 1024;  // threads: four blocks of 256

// All NaNs count as one.
template <typename T>
__device__ u64 bits(T x) {
  u64 word = 0;
  memcpy(&word, &x, sizeof(T));
  return x == x ? word : 1;
}
__device__ inline u64 bits(__half2 x) { return bits(x.x) << 16 | bits(x.y); }
__device__ inline u64 bits(__nv_bfloat162 x) { return bits(x.x) << 16 | bits(x.y); }

template <typename... T>
__device__ void put(u64& slot, T... values) {
  ((slot = slot * 0x9e3779b97f4a7c15 + bits(values)), ...);
}
#define PUT(...) put(out[__LINE__ * kAll + id], __VA_ARGS__)

// One instruction. The letters are the constraints of its result and its operands.
#define ASM1(T, text, r, p, a) [&] { T v; asm(text " %0, %1;" : "=" #r(v) : #p(a)); return v; }()
#define ASM2(T, text, r, p, a, b) \
  [&] { T v; asm(text " %0, %1, %2;" : "=" #r(v) : #p(a), #p(b)); return v; }()
#define ASM3(text, a, b, c) \
  [&] { u32 v; asm(text " %0, %1, %2, %3;" : "=r"(v) : "r"(a), "r"(b), "r"(c)); return v; }()

#define PROBE(...)                                                                      \
  __device__ __forceinline__ void body(int, u64*, u32*, u64, u64, u64, u32, u32, u32,   \
                                       float, float, float, double, double, double);    \
  extern "C" __global__ void __launch_bounds__(256) __VA_ARGS__                         \
  probe(const u64* n, const float* f, const double* d, u32* zeros, u64* out) {          \
    const int i = blockIdx.x * blockDim.x + threadIdx.x, j = i + kAll, k = j + kAll;    \
    body(i, out, zeros, n[i], n[j], n[k], n[i], n[j], n[k], f[i], f[j], f[k], d[i], d[j], d[k]); \
  }                                                                                     \
  __device__ __forceinline__ void body(int id, u64* out, u32* zeros, u64 x, u64 y, u64 z, \
                                       u32 a, u32 b, u32 c, float f, float g, float h,  \
                                       double p, double q, double r)
