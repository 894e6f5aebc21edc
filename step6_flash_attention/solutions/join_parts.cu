// A part's keys weigh exp(lse) in all, so joining is a softmax with the log-sum-exps as scores.
// Like any softmax it subtracts the largest first, and the whole's log-sum-exp adds that back.
// An empty part gets the weight exp(-inf) = 0.

constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

// part_o is queries x parts x dim, part_lse is queries x parts, and o is queries x dim.
extern "C" __global__ void join_parts(const float* part_o, const float* part_lse, float* o,
                                      float* lse, int parts, int dim) {
  const int query = blockIdx.x, d = threadIdx.x;  // a block has dim threads
  part_o += query * parts * dim;
  part_lse += query * parts;

  float row_max = -kInfinity, row_sum = 0, weighted = 0;
  for (int part = 0; part < parts; ++part) row_max = fmaxf(row_max, part_lse[part]);
  for (int part = 0; part < parts; ++part) {
    const float weight = expf(part_lse[part] - row_max);
    row_sum += weight;
    weighted += weight * part_o[part * dim + d];
  }
  o[query * dim + d] = weighted / row_sum;
  if (d == 0) lse[query] = row_max + logf(row_sum);
}
