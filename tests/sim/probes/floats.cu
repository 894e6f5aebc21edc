#include <probe.cuh>

PROBE() {
  PUT(__fadd_rn(f, g), __fsub_rn(f, g), __fmul_rn(f, g));
  PUT(__fadd_rz(f, g), __fadd_rd(f, g), __fadd_ru(f, g), __fsub_rd(f, g), __fsub_ru(f, g));
  PUT(__fmul_rz(f, g), __fmul_rd(f, g), __fmul_ru(f, g));
  PUT(__fmaf_rn(f, g, h), __fmaf_rn(f, g, -__fmul_rn(f, g)));
  PUT(__fmaf_rn(f, 1 + 0x1p-12f, 0x1p-70f), __fmaf_rn(1 + 0x1p-12f, 1 + 0x1p-12f, f * 0x1p-70f));
  PUT(__fmaf_rz(f, g, h), __fmaf_rd(f, g, h), __fmaf_ru(f, g, h));
  PUT(f / g, __frcp_rn(f), sqrtf(f));
  PUT(__fdiv_rz(f, g), __fdiv_rd(f, g), __frcp_ru(f), __fsqrt_rz(f), __fsqrt_ru(f));
  PUT(fminf(f, g), fmaxf(f, g), ASM2(float, "max.NaN.f32", f, f, f, g));
  PUT(fabsf(f), -f, copysignf(f, g == g ? g : 1), __saturatef(f));
  PUT(ASM2(float, "add.ftz.f32", f, f, f, g), ASM2(float, "mul.ftz.sat.f32", f, f, f, g));
  PUT(f < g, f <= g, f == g, f != g, !(f > g), !(f >= g), isnan(f), isinf(f), isfinite(g));
  PUT(floorf(f), ceilf(f), truncf(f), rintf(f), roundf(f), fmodf(f, g), ldexpf(f, int8_t(a)));
  PUT(__dadd_rn(p, q), __dmul_rn(p, q), p / q, sqrt(p), __drcp_rn(p));
  PUT(__dadd_rz(p, q), __dadd_rd(p, q), __dsub_ru(p, q));
  PUT(__dmul_rz(p, q), __dmul_rd(p, q), __dmul_ru(p, q));
  PUT(__fma_rn(p, q, r), __fma_rn(p, q, -__dmul_rn(p, q)));
  PUT(__fma_rz(p, q, r), __fma_rd(p, q, r), __fma_ru(p, q, r));
  PUT(__ddiv_rz(p, q), __ddiv_ru(p, q), __drcp_rd(p));
  PUT(__dsqrt_rz(p), __dsqrt_ru(p));
  PUT(fmin(p, q), fmax(p, q), fabs(p), p < q, p != q, floor(p), round(p), rint(p));
}
