// Working with the other blocks of a cluster (SM90).

#pragma once

#include <base/basics.cuh>
#include <ptx/dependent.cuh>

// Waits for every thread of the cluster. It orders no memory, which keeps it cheap.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same, and then every thread sees what the others have written.
__device__ inline void cluster_sync_memory() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// This shared variable's twin in one block of the cluster.
template <typename T>
__device__ inline const T& in_block(const T& own, int rank) {
  return *static_cast<const T*>(__cluster_map_shared_rank(&own, rank));
}
