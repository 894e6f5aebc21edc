// A kernel that does nothing, so that its time is that of starting it and its blocks.

#include <ptx/dependent.cuh>

constexpr int kThreads = THREADS;

extern "C" __global__ void probe_launch(const float*) {
#if DEPENDENT
  let_next_kernel_start();
  wait_for_previous_kernel();
#endif
}
