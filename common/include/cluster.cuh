// Working with other blocks (SM90): those of the same cluster, and those of the next kernel.

#pragma once

#include <basics.cuh>

// Waits for every thread of the cluster. It orders no memory, which keeps it cheap.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Dependent launch lets a kernel start while the one before it in the stream is still running. It
// must then leave global memory alone until this returns: that kernel is done, its writes visible.
__device__ inline void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The next kernel may start once every block has said this, if it was launched as a dependent.
__device__ inline void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;");
}
