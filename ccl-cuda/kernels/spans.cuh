// The fused kernels see a collective as a span to each rank and a span from each, cut into chunks.
#pragma once

#include "words.cuh"

INLINE bool selects(u8 ranks, u32 rank) { return ranks == EVERY_RANK || ranks == rank; }

// The spans in one of a call's buffers, with all that describes them in registers. Offsets fit in Size.
template <class Size>
class Spans {
  char* buffer;
  const u64* ends;
  Size stride, longest, end;
  u32 first, count;

 public:
  // Only an uneven call has `ends`.
  INLINE Spans(const Work& work, const u64* ends, Location side) : buffer(side == INPUT ? work.input : work.output) {
    bool is_divided = work.routing.divided_sides >> side & 1;
    u8 ranks = side == INPUT ? work.routing.sends_to : work.routing.receives_from;
    this->ends = is_divided ? ends : nullptr;
    longest = Size(work.longest), end = Size(work.end), stride = is_divided ? longest : 0;
    first = ranks == EVERY_RANK ? 0 : ranks, count = !buffer ? 0 : ranks == EVERY_RANK ? EVERY_RANK : 1;
  }

  INLINE Span of(u32 rank) const {
    Size start = rank * stride, bytes = min(longest, end - min(start, end));
    if (ends) start = rank ? Size(ends[rank - 1]) : 0, bytes = Size(ends[rank]) - start;
    return {buffer + start, rank - first < count ? bytes : 0};
  }
};

// One chunk of all spans of a call.
template <class Size>
struct Chunk {
  const Work& work;
  const u64* ends;
  // Its number within the call.
  u32 number;

  // What this rank contributes to each rank.
  INLINE Spans<Size> sends() const { return {work, ends, INPUT}; }
  // Where each rank's contribution or result goes.
  INLINE Spans<Size> receives() const { return {work, ends, OUTPUT}; }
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

  struct Table {
    const Span* spans;

    INLINE Span of(u32 rank) const { return spans[rank]; }
  };

  struct TabledChunk {
    const Ll& p;
    const Work& work;
    u32 number;

    INLINE Table sends() const { return {p.send}; }
    INLINE Table receives() const { return {p.receive}; }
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
    for (u32 first = 0; first < GROUP_CALLS; first += WARP) found += __popc(__ballot_sync(~0u, starts[first + opaque(threadIdx.x) % WARP] <= number));
    return {works[found - 1], nullptr, number - starts[found - 1]};
  }
};
