#include <cuda_fp8.h>

#include <probe.cuh>

PROBE() {
  const __half s = __ushort_as_half(a);
  const __nv_bfloat16 t = __ushort_as_bfloat16(a);
  PUT(__float2int_rn(f), __float2int_rz(f), __float2int_rd(f), __float2uint_ru(f));
  PUT(__float2ll_rn(f), __float2ull_rz(f));
  PUT(__double2int_rn(p), __double2uint_rd(p));
  PUT(__double2ll_rz(p), __double2ull_ru(p));
  PUT(__half2int_rn(s), __half2ushort_rz(s), __half2short_rd(s), __half2char_rz(s));
  PUT(__half2ll_rn(s), __bfloat162int_rn(t), __bfloat162ull_rz(t));
  PUT(ASM1(int, "cvt.rni.sat.s8.f32", r, f, f), ASM1(u32, "cvt.rzi.u8.f32", r, f, f));
  PUT(float(int(a)), float(a), __int2float_rz(a), __uint2float_ru(a), __int2float_rd(a));
  PUT(float(x), float(s64(x)), __ll2float_rz(x), __ull2float_ru(x), __ll2float_rd(x));
  PUT(double(x), double(s64(x)), __ll2double_rd(x), __ull2double_rz(x), double(int(a)));
  PUT(__int2half_rn(int(a) >> b % 32), __short2half_rz(a), __ull2half_rd(x), __int2bfloat16_rn(a));
  PUT(float(p), __double2float_rz(p), __double2float_rd(p), __double2float_ru(p), double(f));
  PUT(__float2half_rn(f), __float2half_rz(f), __float2half_rd(f), __float2half_ru(f));
  PUT(__float2bfloat16_rn(f), __float2bfloat16_rz(f), __float2bfloat16_ru(f));
  PUT(__double2half(p), __double2bfloat16(p), float(s), float(t), __half(t), __nv_bfloat16(s));
  PUT(ASM1(u32, "cvt.rna.tf32.f32", r, f, f == f ? f : 0));
  PUT(ASM1(u32, "cvt.rn.tf32.f32", r, f, f == f ? f : 0));
  if (f == f && g == g) {
    PUT(ASM2(u32, "cvt.rn.relu.f16x2.f32", r, f, f, g));
    PUT(ASM2(u32, "cvt.rn.satfinite.bf16x2.f32", r, f, f, g));
    PUT(__nv_fp8_e4m3(f).__x, __nv_fp8_e5m2(f).__x, __nv_fp8x2_e4m3(float2{f, g}).__x);
  }
  if (s == s) PUT(__nv_fp8_e4m3(s).__x, ASM1(u16, "cvt.rn.satfinite.e5m2x2.f16x2", h, r, a & 0xffff));
  PUT(__half(__nv_cvt_fp8_to_halfraw(a, __NV_E4M3)), __half(__nv_cvt_fp8_to_halfraw(a, __NV_E5M2)));
  PUT(__half2(__nv_cvt_fp8x2_to_halfraw2(a, __NV_E4M3)));
  PUT(s64(int(a)), int(short(a)), int(int8_t(a)), u64(u8(a)), short(x));
  PUT(ASM1(int, "cvt.sat.s8.s32", r, r, a), ASM1(u32, "cvt.sat.u16.s32", r, r, a));
  PUT(ASM3("cvt.pack.sat.s8.s32.b32", a, b, c), ASM2(u32, "cvt.pack.sat.u16.s32", r, r, a, b));
}
