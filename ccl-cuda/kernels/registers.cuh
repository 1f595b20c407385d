// Frees registers for the data loop, which needs most of them.
//
// What does not fit goes to local memory. That is slow while data streams through the L1 cache:
// a few such registers measured a tenth of a large call's time.
#pragma once

#include <cstring>

#include "memory.cuh"

// Runs `work` while `values` are in shared memory. The whole warp must call this with the same values.
// What derives from them is worked out again afterwards.
template <class Work, class... Values>
INLINE void with_saved(Work work, Values&... values) {
  constexpr u32 WORDS = (((sizeof(Values) + 3) / 4) + ...);
  alignas(16) __shared__ u32 saved[MAX_THREADS / WARP][(WORDS + 3) / 4 * 4];
  u32* words = saved[opaque(threadIdx.x) / WARP];
  auto save = [&](const auto& value) {
    u32 copy[(sizeof value + 3) / 4] = {};
    memcpy(copy, &value, sizeof value);
#pragma unroll
    for (u32 word : copy) *words++ = word;
  };
  if (opaque(threadIdx.x) % WARP == 0) (save(values), ...);
  work();
  __syncwarp();
  words = saved[opaque(threadIdx.x) / WARP];
  auto restore = [&](auto& value) {
    u32 copy[(sizeof value + 3) / 4];
#pragma unroll
    for (u32& word : copy) word = *words++;
    memcpy(&value, copy, sizeof value);
  };
  (restore(values), ...);
  __syncwarp();
}
