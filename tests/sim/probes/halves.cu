#include <probe.cuh>

PROBE() {
  const __half2 s = __floats2half2_rn(f, g), t = __floats2half2_rn(g, h);
  const __half2 u = __halves2half2(__ushort_as_half(a), __ushort_as_half(b));
  PUT(__hadd_rn(s.x, u.x), __hsub_rn(s.x, t.x), __hmul_rn(u.x, u.y), __hfma(s.x, t.x, u.x));
  PUT(__hadd2_rn(s, u), __hmul2_rn(s, t), __hfma2(s, t, u), __hneg2(s), __habs2(u));
  PUT(__hadd2_sat(s, t), __hfma2_sat(s, t, u), __hfma2_relu(s, t, u));
  PUT(__hmax2(s, t), __hmin2(s, t), __hmax2_nan(s, u), __hmin(u.x, u.y));
  PUT(__hlt2(s, t), __hgeu2(s, t), __heq2_mask(s, t), __hbne2(s, t), __hgt(s.x, t.x));
  PUT(hfloor(u.x), hrint(u.x), htrunc(u.y), __hisnan(u.x), __lowhigh2highlow(u));
  const __nv_bfloat162 k = __floats2bfloat162_rn(f, g), l = __floats2bfloat162_rn(g, h);
  const __nv_bfloat162 m = __halves2bfloat162(__ushort_as_bfloat16(a), __ushort_as_bfloat16(b));
  PUT(__hadd_rn(k.x, m.x), __hsub_rn(k.x, l.x), __hmul_rn(m.x, m.y), __hfma(k.x, l.x, m.x));
  PUT(__hadd2_rn(k, m), __hmul2_rn(k, l), __hfma2(k, l, m), __hneg2(k), __habs2(m));
  PUT(__hmax2(k, l), __hmin2(k, l), __hfma2_relu(k, l, m));
  PUT(__hlt2(k, l), __hne2_mask(k, l), __hle(k.x, l.x), hceil(m.x));
}
