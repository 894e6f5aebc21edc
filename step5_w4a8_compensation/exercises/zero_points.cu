// An offset on both sides (fill in).
//
// Many int8 formats have unsigned codes, and give each row a scale and a zero point: the code that
// stands for 0, as 8 does in Q4_0. Here the M tokens and the N rows of weights both do. An integer
// GEMM has multiplied the codes as they are, over all of K, into the M × N matrix `sumi`. Derive
// the compensation, and make `y` the true product, with a thread for each element.
//
// To check it: kernelsteps check zero_points

constexpr int kTile = 16;  // a block is kTile x kTile threads, and x counts along N

// One row of either operand, whose code q stands for d * (q - zero).
struct Row {
  float d;
  int zero;
  int sum;  // of its K codes
};

extern "C" __global__ void zero_points(const int* sumi, const Row* tokens, const Row* weights,
                                       float* y, int M, int N, int K) {
  const size_t m = blockIdx.y * kTile + threadIdx.y, n = blockIdx.x * kTile + threadIdx.x;
  // TODO: about four lines.
}
