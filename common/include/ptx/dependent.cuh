// Dependent launch (SM90) lets a kernel start while the one before it in the stream is still
// running. On older cards a kernel starts only after that, and these do nothing.

#pragma once

// Returns once the kernel before is done, and its writes are visible. Until then this one may
// write nothing to global memory, and read only what no running kernel writes.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has said this, if it was launched as a dependent.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Has L2 fetch `count` items, for a kernel that has nowhere to put them yet.
template <typename T>
__device__ inline void prefetch_to_l2(const T* first, int count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first),
               "r"(count * int{sizeof(T)}));
#endif
}
