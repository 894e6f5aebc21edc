#include <cuda_fp8.h>

#include <probe.cuh>

template <typename T>
__device__ u32 filled(u32 seed) {
  __shared__ __align__(1024) T memory[8192 / sizeof(T)];
  for (int i = threadIdx.x; i < 8192 / sizeof(T); i += 256) memory[i] = T(float((seed = seed * 69069 + i) >> 29) - 3);
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  return shared_address(memory);
}

__device__ u64 descriptor(u32 start, u64 leading, u64 stride, u64 swizzle) {
  return start / 16 % (1 << 14) | leading / 16 << 16 | stride / 16 << 32 | swizzle << 62;
}

#define D8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WGMMA(TEXT, OPERANDS, LEFT, RIGHT)                                                      \
  [&] {                                                                                         \
    u32 d[8] = {};                                                                              \
    for (int turn = 0; turn < 2; ++turn) {                                                      \
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %12, 0; wgmma.fence.sync.aligned;"           \
                   "wgmma.mma_async.sync.aligned." TEXT " " OPERANDS ";"                        \
                   "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"        \
                   : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]), "+r"(d[4]), "+r"(d[5]),    \
                     "+r"(d[6]), "+r"(d[7])                                                     \
                   : "l"(LEFT), "l"(RIGHT), "r"(a & 0xc400c400), "r"(b & 0xc000c000), "r"(turn) \
                   : "memory");                                                                 \
    }                                                                                           \
    u64 mixed = 0;                                                                              \
    for (u32 word : d) mixed = mixed * 31 + (word == 0x80000000 ? 0 : word);                    \
    return mixed;                                                                               \
  }()
#define F16(FLAGS, LEFT, RIGHT) WGMMA("m64n16k16.f32.f16.f16", "{" D8 "}, %8, %9, p, " FLAGS, LEFT, RIGHT)

PROBE() {
  const u32 halves = filled<__half>(a), bytes = filled<int8_t>(b);
  const u32 floats = filled<float>(c), eighths = filled<__nv_fp8_e4m3>(a);
  PUT(F16("1, 1, 0, 0", descriptor(halves, 128, 256, 0), descriptor(halves + 64, 512, 1024, 0)));
  PUT(F16("1, -1, 0, 0", descriptor(halves + 32, 16, 1024, 1), descriptor(halves + 96, 16, 2048, 1)));
  PUT(F16("1, 1, 0, 0", descriptor(halves + 32, 16, 512, 2), descriptor(halves + 1024, 16, 1024, 2)));
  PUT(F16("-1, 1, 0, 0", descriptor(halves, 16, 256, 3), descriptor(halves + 512, 16, 768, 3)));
  PUT(F16("1, 1, 1, 1", descriptor(halves, 128, 256, 0), descriptor(halves + 64, 512, 1024, 0)));
  PUT(F16("1, 1, 1, 1", descriptor(halves, 4096, 1024, 1), descriptor(halves + 1024, 4096, 2048, 1)));
  PUT(F16("1, 1, 1, 0", descriptor(halves, 2048, 512, 2), descriptor(halves, 16, 512, 2)));
  PUT(F16("1, 1, 1, 1", descriptor(halves, 1024, 256, 3), descriptor(halves, 256, 512, 3)));
  PUT(WGMMA("m64n16k16.f32.f16.f16", "{" D8 "}, {%10, %11, %11, %10}, %9, p, 1, 1, 1", 0ull, descriptor(halves, 128, 256, 0)));
  PUT(WGMMA("m64n16k32.s32.s8.u8", "{" D8 "}, %8, %9, p", descriptor(bytes, 16, 1024, 1), descriptor(bytes, 128, 256, 0)));
  PUT(WGMMA("m64n16k8.f32.tf32.tf32", "{" D8 "}, %8, %9, p, 1, 1", descriptor(floats, 16, 512, 2), descriptor(floats, 128, 256, 0)));
  PUT(WGMMA("m64n16k32.f32.e4m3.e4m3", "{" D8 "}, %8, %9, p, 1, 1", descriptor(eighths, 16, 1024, 1), descriptor(eighths, 16, 256, 3)));
}
