// Each offset brings in the sum of the other operand's codes. Between them, those two terms take
// the product of the offsets off twice for every k, so it is put back once. The terms are large and
// nearly cancel, so they are added as integers: a float would round away what is left.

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
  if (m >= M || n >= N) return;

  const Row a = tokens[m], w = weights[n];
  const int compensation = K * a.zero * w.zero - w.zero * a.sum - a.zero * w.sum;
  y[m * N + n] = a.d * w.d * (sumi[m * N + n] + compensation);
}
