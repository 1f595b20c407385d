// Warps of one block that work together. While one team waits, the block's others move data.
#pragma once

#include "memory.cuh"

struct Team {
  u32 threads;
  u32 index;
  // The number within the team of this warp's first thread.
  u32 first_thread;

  // At most 15 teams, unless each is one warp.
  INLINE static Team of(u32 threads) { return {threads, threadIdx.x / threads, threadIdx.x % threads / WARP * WARP}; }

  // `bounds` has a bit for each team's first warp, and one for the warp after the last team.
  INLINE static Team between(u32 bounds) {
    u32 warp = opaque(threadIdx.x) / WARP, begun = bounds & (2u << warp) - 1, first = 31 - __clz(begun);
    return {(warp + __ffs(bounds >> warp + 1) - first) * WARP, u32(__popc(begun)) - 1, (warp - first) * WARP};
  }

  INLINE u32 thread() const { return first_thread + opaque(threadIdx.x) % WARP; }
  INLINE u32 warp() const { return first_thread / WARP; }
  INLINE u32 warps() const { return threads / WARP; }

  // A barrier that also says whether `ok` holds on every thread.
  INLINE bool all(bool ok) const {
    if (threads > WARP) return barrier_all(index + 1, threads, ok);
    __syncwarp();
    return __all_sync(~0u, ok);
  }

  INLINE void sync() const { all(true); }
};
