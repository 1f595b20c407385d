// The fused kernels see a collective as a span to each rank and a span from each, cut into chunks.
#pragma once

#include "words.cuh"

INLINE bool selects(u8 ranks, u32 rank) { return ranks == EVERY_RANK || ranks == rank; }

// One chunk of all spans of a call. Only an uneven call has `ends`. Offsets fit in Size.
template <class Size>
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
    Size longest = Size(work.longest), end = buffer ? Size(work.end) : 0;
    Size start = rank * (is_divided ? longest : 0), bytes = min(longest, end - min(start, end));
    if (ends && is_divided && buffer) start = rank ? Size(ends[rank - 1]) : 0, bytes = Size(ends[rank]) - start;
    return {buffer + start, selects(ranks, rank) ? bytes : 0};
  }
};

// The chunks of a launch with one call.
struct OneCall {
  const Fused& p;

  template <class Size>
  INLINE Chunk<Size> chunk(u32 number) const {
    const char* ends = p.ends.uploaded ? p.ends.uploaded : p.ends.bytes;
    return {p.work, p.ends.length ? reinterpret_cast<const u64*>(ends) : nullptr, number};
  }
};

// The same where the host has worked the spans out, which halves an LL thread's instructions.
struct TabledCall {
  const Ll& p;

  struct TabledChunk {
    const Ll& p;
    const Work& work;
    u32 number;

    INLINE Span send(u32 rank) const { return p.send[rank]; }
    INLINE Span receive(u32 rank) const { return p.receive[rank]; }
  };

  template <class Size>
  INLINE TabledChunk chunk(u32 number) const {
    return {p, p.fused.work, number};
  }
};

// The chunks of several calls, one call after another. It is kept in shared memory.
struct CallList {
  Work works[GROUP_CALLS];
  // Each call's first chunk. Unused entries are above all chunks.
  u32 starts[GROUP_CALLS];

  // The whole warp must call this.
  template <class Size>
  INLINE Chunk<Size> chunk(u32 number) const {
    u32 found = 0;
#pragma unroll
    for (u32 first = 0; first < GROUP_CALLS; first += WARP) found += __popc(__ballot_sync(~0u, starts[first + threadIdx.x % WARP] <= number));
    return {works[found - 1], nullptr, number - starts[found - 1]};
  }
};
