// cp.async (SM80 and later): copies from global to shared memory that nobody has to stand by for.

#pragma once

#include <base/basics.cuh>

// Starts copying one T, of 4 or 16 bytes. Unless `inside`, it reads nothing and writes zeros.
template <typename T>
__device__ inline void cp_async(T* destination, const T* source, bool inside) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 16, "copy one word or one vector");
  const uint32_t address = shared_address(destination);
  if constexpr (sizeof(T) == 16) {  // .cg skips the L1 cache, and exists for this size alone
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;"
        "  cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(address),
        "l"(source), "r"(static_cast<uint32_t>(inside))
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;"
        "  cp.async.ca.shared.global [%0], [%1], 4, skip; }" ::"r"(address),
        "l"(source), "r"(static_cast<uint32_t>(inside))
        : "memory");
  }
}

// Closes a group: all the copies that this thread has started since the last one.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the newest kPending. Other threads' copies are safe to
// read only after they have waited too, so a barrier usually follows.
template <int kPending>
__device__ inline void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}
