#include <cooperative_groups.h>
#include <cuda_pipeline_primitives.h>

#include <cuda/barrier>
#include <ptx/mbarrier.cuh>
#include <probe.cuh>

namespace cg = cooperative_groups;

PROBE(__cluster_dims__(2)) {
  __shared__ __align__(128) uint4 tile[256];
  __shared__ Mbarrier landed;
  const int t = threadIdx.x;
  uint4* global = reinterpret_cast<uint4*>(zeros) + 256 * blockIdx.x;
  global[t] = {a, b, c, a ^ b};
  if (t == 0) landed.init(1);
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();

  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(tile + t)), "l"(global + 255 - t), "r"(t % 17) : "memory");
  asm volatile("cp.async.wait_all;" ::: "memory");
  PUT(tile[t].x, tile[t].y, tile[t].z, tile[t].w);
  __pipeline_memcpy_async(&tile[t].z, global + t / 2, 8);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
  PUT(tile[t ^ 99].z, tile[t ^ 99].w);
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();

  if (t == 0) {
    landed.arrive_expecting(2048);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 2048, [%2];" ::"r"(shared_address(tile + 64)), "l"(global + 3), "r"(shared_address(&landed)) : "memory");
  }
  landed.wait(0);
  PUT(tile[t].x, tile[t].w);
  __syncthreads();
  if (t == 5) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 1024;" ::"l"(global + 8), "r"(shared_address(tile + 100)) : "memory");
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
  }
  __syncthreads();
  PUT(__ldcg(global + t).y);

#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  if (t == 0) init(&barrier, 256);
  __syncthreads();
  for (int turn = 0; turn < 3; ++turn) {
    cuda::memcpy_async(&tile[t].x, &global[200 + (t + turn) % 50].y, cuda::aligned_size_t<4>(4), barrier);
    barrier.arrive_and_wait();
    PUT(tile[255 - t].x);
    barrier.wait(barrier.arrive());
  }

  const cg::cluster_group cluster = cg::this_cluster();
  cluster.sync();
  uint4* other = cluster.map_shared_rank(tile, cluster.block_rank() ^ 1);
  PUT(other[t].y, cluster.block_rank(), cluster.num_blocks(), cluster.block_index().x);
  other[t].z = id;
  atomicAdd(&other[t % 4].w, b);
  cluster.sync();
  PUT(tile[t].z, tile[t].w);
}
