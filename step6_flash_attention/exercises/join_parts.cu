// Join the parts of split-KV (fill in).
//
// Each query's keys were divided into `parts`, and each part has left its own result and its
// log-sum-exp. Make the result `o` and the log-sum-exp `lse` of the whole. A part that had no keys
// has zeros and -inf, but every query has some part that is not empty.
//
// To check it: kernelsteps check join_parts

constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

// part_o is queries x parts x dim, part_lse is queries x parts, and o is queries x dim.
extern "C" __global__ void join_parts(const float* part_o, const float* part_lse, float* o,
                                      float* lse, int parts, int dim) {
  const int query = blockIdx.x, d = threadIdx.x;  // a block has dim threads
  part_o += query * parts * dim;
  part_lse += query * parts;

  // TODO: about nine lines.
}
