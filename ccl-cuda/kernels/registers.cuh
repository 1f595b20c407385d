// Frees registers for the data loop, which needs most of them.
//
// What does not fit goes to local memory. While data streams through the L1 cache, each access to that
// takes as long as a load of data, and a few of them in a round measured a fifth of a large call's time.
#pragma once

#include <cstring>

#include "memory.cuh"

// Runs `work` with all `values` packed in one register, a word in each thread. The whole warp must
// call this with the same values. What derives from them is worked out again afterwards.
template <class Work, class... Values>
INLINE void with_packed(Work work, Values&... values) {
  static_assert((((sizeof(Values) + 3) / 4) + ...) <= WARP);
  u32 packed = 0, lane = opaque(threadIdx.x) % WARP, index = 0;
  auto pack = [&](const auto& value) {
    u32 words[(sizeof value + 3) / 4] = {};
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (u32 word : words) packed = lane == index++ ? word : packed;
  };
  (pack(values), ...);
  packed = opaque(packed), index = 0;
  work();
  auto unpack = [&](auto& value) {
    u32 words[(sizeof value + 3) / 4];
#pragma unroll
    for (u32& word : words) word = __shfl_sync(~0u, packed, index++);
    memcpy(&value, words, sizeof value);
  };
  (unpack(values), ...);
}
