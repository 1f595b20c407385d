// Warps of one block that work together. While one team waits, the block's others move data.
#pragma once

#include "memory.cuh"

struct Team {
  u32 threads;
  u32 index;
  u32 thread;

  // At most 15 teams, unless each is one warp.
  INLINE explicit Team(u32 threads)
      : threads(threads), index(threadIdx.x / threads), thread(threadIdx.x % threads) {}

  INLINE u32 warp() const { return thread / WARP; }
  INLINE u32 warps() const { return threads / WARP; }

  // A barrier that also says whether `ok` holds on every thread.
  INLINE bool all(bool ok) const {
    if (threads > WARP) return barrier_all(index + 1, threads, ok);
    __syncwarp();
    return __all_sync(~0u, ok);
  }

  INLINE void sync() const { all(true); }
};
