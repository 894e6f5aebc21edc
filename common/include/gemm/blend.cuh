// The last step of a GEMM: c = alpha * sum + beta * c.

#pragma once

// With beta = 0, c may hold anything, and 0 * NaN is NaN: it must not be read.
template <typename Output, typename Sum>
__device__ inline void blend(Output& c, Sum sum, Sum alpha, Sum beta) {
  c = static_cast<Output>(beta == 0 ? alpha * sum : alpha * sum + beta * static_cast<Sum>(c));
}

// The same for four floats, with one 16-byte store.
__device__ inline void blend(float4& c, float4 sums, float alpha, float beta) {
  const float4 old = beta == 0.0f ? float4{} : c;
  c = {alpha * sums.x + beta * old.x, alpha * sums.y + beta * old.y, alpha * sums.z + beta * old.z,
       alpha * sums.w + beta * old.w};
}
