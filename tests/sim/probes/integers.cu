#include <probe.cuh>

PROBE() {
  const int i = a, j = b, k = c;
  const s64 m = x, n = y;
  PUT(a + b, a - b, a * b, a * b + c, x + y, x - y, x * y + z);
  PUT(__umulhi(a, b), __mulhi(i, j), __umul64hi(x, y), __mul64hi(m, n));
  PUT(u64(a) * b + z, s64(i) * j + m);
  PUT(__mul24(i, j), __umul24(a, b));
  PUT(ASM2(u32, "mul24.hi.s32", r, r, a, b), ASM3("mad24.hi.u32", a, b, c));
  if (b && j != -1) PUT(a / b, a % b, i / j, i % j);
  if (y && n != -1) PUT(x / y, x % y, m / n, m % n);
  PUT(a / 7, i / 7, i % 5, x / 10, m / -3);
  PUT(ASM2(u32, "div.u32", r, r, a, b & 1), ASM2(int, "div.s32", r, r, i, j & 1));
  PUT(min(i, j), max(a, b), min(x, y), max(m, n), abs(i | 1), llabs(m | 1));
  PUT(__sad(i, j, c), __usad(a, b, c), __hadd(i, j), __urhadd(a, b));
  PUT(ASM2(int, "add.sat.s32", r, r, i, j), ASM2(int, "sub.sat.s32", r, r, i, j));
  PUT(short(short(a) * short(b)), u16(u16(a) / (u16(b) | 1)), int8_t(a) >> 2, short(a) < short(b));
  const unsigned __int128 wide = ((unsigned __int128)x << 64 | y) * ((unsigned __int128)z << 9) - y;
  PUT(u64(wide), u64(wide >> 64), u64((wide + x) >> 64));
  u32 low, middle, high;
  asm("mad.lo.cc.u32 %0, %3, %4, %5; madc.hi.cc.u32 %1, %3, %4, %5; addc.u32 %2, 0, 0;"
      : "=&r"(low), "=&r"(middle), "=r"(high) : "r"(a), "r"(b), "r"(c));
  PUT(low, middle, high);
  asm("sub.cc.u32 %0, %3, %4; subc.cc.u32 %1, %4, %5; subc.u32 %2, 0, 0;"
      : "=&r"(low), "=&r"(middle), "=r"(high) : "r"(a), "r"(b), "r"(c));
  PUT(low, middle, high);
  PUT(__dp4a(i, j, k), __dp4a(a, b, c), ASM3("dp4a.u32.s32", a, b, c));
  PUT(__dp2a_lo(i, j, k), __dp2a_hi(a, b, c));
  PUT(__vadd4(a, b), __vsub4(a, b), __vaddss4(a, b), __vsubus4(a, b), __vsubss4(a, b));
  PUT(__vabsdiffu4(a, b), __vabsdiffs4(a, b), __vsadu4(a, b), __vsads2(a, b), __vabs4(a));
  PUT(__vcmpeq4(a, b), __vcmpgtu4(a, b), __vsetlts2(a, b), __vmaxs4(a, b), __vminu4(a, b));
  PUT(__vavgs4(a, b), __vavgu2(a, b), __vhaddu4(a, b), __vneg4(a), __vnegss2(a));
  PUT(__vadd2(a, b), __vsub2(a, b), __vmaxs2(a, b), __vminu2(a, b), __vaddus2(a, b));
  PUT(__vimax3_s32_relu(i, j, k), __viaddmin_u16x2(a, b, c), __vimax_s16x2_relu(a, b));
  PUT(ASM3("vadd4.s32.s32.u32.sat", a, b, c), ASM3("vavrg2.s32.s32.s32", a, b, c));
  PUT(i < j, a <= b, m > n, x >= y, i == k, a < b && j > k ? a : c);
}
