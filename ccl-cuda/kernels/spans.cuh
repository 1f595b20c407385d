// The fused kernels see a collective as a span to each rank and a span from each, cut into chunks.
#pragma once

#include "words.cuh"

INLINE bool selects(u8 ranks, u32 rank) { return ranks == EVERY_RANK || ranks == rank; }

// One chunk of all spans of a call. Only an UNEVEN call may have `ends`.
template <bool UNEVEN>
struct Chunk {
  const Work& work;
  const u64* ends;
  // Its number within the call.
  u32 number;

  // What this rank contributes to `rank`.
  INLINE Span send(u32 rank) const { return span(work.input, work.routing.sends_to, INPUT, rank); }
  // Where the contribution or the result of `rank` goes.
  INLINE Span receive(u32 rank) const { return span(work.output, work.routing.receives_from, OUTPUT, rank); }

 private:
  INLINE Span span(char* buffer, u8 ranks, Location side, u32 rank) const {
    bool is_divided = work.routing.divided_sides >> side & 1;
    u64 start = is_divided ? rank * work.longest : 0, bytes = start < work.end ? min(work.longest, work.end - start) : 0;
    if (UNEVEN && ends && is_divided) start = rank ? ends[rank - 1] : 0, bytes = ends[rank] - start;
    return {buffer + start, buffer && selects(ranks, rank) ? bytes : 0};
  }
};

// The chunks of a launch with one call.
template <bool UNEVEN>
struct OneCall {
  const Fused& p;

  INLINE Chunk<UNEVEN> chunk(u32 number) const {
    const char* ends = p.ends.uploaded ? p.ends.uploaded : p.ends.bytes;
    return {p.work, p.ends.length ? reinterpret_cast<const u64*>(ends) : nullptr, number};
  }
};

// The chunks of several calls, one call after another. It is kept in shared memory.
struct CallList {
  Work works[GROUP_CALLS];
  // Each call's first chunk. Unused entries are above all chunks.
  u32 starts[GROUP_CALLS];

  // The whole warp must call this.
  INLINE Chunk<false> chunk(u32 number) const {
    u32 found = 0;
#pragma unroll
    for (u32 first = 0; first < GROUP_CALLS; first += WARP) found += __popc(__ballot_sync(~0u, starts[first + threadIdx.x % WARP] <= number));
    return {works[found - 1], nullptr, number - starts[found - 1]};
  }
};
