// mbarrier (SM90): a barrier in shared memory at which arriving and waiting are separate acts.

#pragma once

#include <base/basics.cuh>

// A phase ends when the set number of threads has arrived and every announced byte has landed.
// The next phase then begins by itself, so phases are told apart by their parity: 0, 1, 0, ...
struct Mbarrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives, and holds the phase open until copies have delivered this many bytes.
  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Arrives at this barrier's twin in one block of the cluster, which may be this block.
  __device__ void arrive_in_block(int rank) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }

  // Waits for the end of the phase with this parity. On a new barrier, wait(1) returns at once.
  __device__ void wait(uint32_t parity) {
    uint32_t ended;
    do {
      asm volatile(
          "{ .reg .pred ended; mbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2;"
          "  selp.u32 %0, 1, 0, ended; }"
          : "=r"(ended)
          : "r"(shared_address(this)), "r"(parity)
          : "memory");
    } while (!ended);
  }
};

// Makes new barriers visible to the copy engine and the cluster. A barrier for all must follow.
__device__ inline void publish_mbarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A place in a ring of kStages buffers, and the parity of the phase that its barriers are in.
template <int kStages>
struct RingPosition {
  int slot = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++slot == kStages) {
      slot = 0;
      phase ^= 1;
    }
  }
};
