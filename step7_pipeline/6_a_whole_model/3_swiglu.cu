// SwiGLU: one half of a product's result, through SiLU, gates the other half.
//
// The two matrices are stacked, so that one product gives both halves. This kernel then reads each
// half once, and the activation's own result never goes to memory.

#include "base/element.cuh"
#include "base/vector.cuh"
#include "ptx/dependent.cuh"

constexpr int kThreads = 256;
constexpr int kWidth = 16 / sizeof(Element);  // elements in a vector

// A token's row of gate_up has 2n elements, and its row of y has n, a multiple of kWidth.
extern "C" __global__ void __launch_bounds__(kThreads)
    swiglu(const Element* gate_up, Element* y, int n) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const size_t token = blockIdx.y, col = (blockIdx.x * kThreads + threadIdx.x) * kWidth;
  if (col >= n) return;

  const Element* row = gate_up + token * 2 * n;
  const auto gates = load_vector<kWidth>(row + col);
  auto values = load_vector<kWidth>(row + n + col);
  for (int i = 0; i < kWidth; ++i) {
    const float gate = gates[i];
    values[i] = __fdividef(gate, 1.0f + __expf(-gate)) * float(values[i]);
  }
  store_vector(y + token * n + col, values);
}
