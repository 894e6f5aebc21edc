#include <probe.cuh>

PROBE() {
  const u32 s = b % 70, t = c % 70;
  PUT(a & b, a | b, a ^ ~b, x & ~y | z);
  PUT(ASM2(u32, "shl.b32", r, r, a, s), ASM2(u32, "shr.u32", r, r, a, b));
  PUT(ASM2(int, "shr.s32", r, r, a, s), x << s % 64, x >> s % 64, s64(x) >> s % 64);
  PUT(__funnelshift_l(a, b, t), __funnelshift_lc(a, b, t));
  PUT(__funnelshift_r(a, b, t), __funnelshift_rc(a, b, t));
  PUT(__byte_perm(a, b, c), __byte_perm(a, b, 0x5140), ASM3("prmt.b32", a, b, c));
  PUT(__popc(a), __popcll(x), __clz(a), __clzll(x), __ffs(a), __ffsll(x));
  PUT(__brev(a), __brevll(x));
  PUT(ASM1(u32, "bfind.u32", r, r, a), ASM1(u32, "bfind.s32", r, r, a));
  PUT(ASM1(u32, "bfind.shiftamt.u32", r, r, a), ASM1(u32, "bfind.s64", r, l, x));
  PUT(ASM3("bfe.u32", a, s, t), ASM3("bfe.u32", a, 4, 8));
  PUT(ASM3("bfe.s32", a, s, t));
  PUT(ASM2(u32, "bmsk.clamp.b32", r, r, s, t), ASM2(u32, "bmsk.wrap.b32", r, r, s, t));
  PUT(ASM2(u32, "szext.clamp.s32", r, r, a, s), ASM2(u32, "szext.wrap.u32", r, r, a, s));
  PUT(__fns(a, s % 32, int(t % 9) - 4));
  PUT(ASM1(u32, "cnot.b32", r, r, a), ASM3("slct.b32.s32", a, b, c));
  u32 inserted, looked_up;
  asm("bfi.b32 %0, %1, %2, %3, %4;" : "=r"(inserted) : "r"(a), "r"(b), "r"(s), "r"(t));
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(looked_up) : "r"(a), "r"(b), "r"(c));
  PUT(inserted, looked_up);
}
