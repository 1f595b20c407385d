// Small helpers for memory that other ranks use too.
#pragma once

#include "abi.cuh"
#include "ptx.cuh"

// For a long lambda, whose captures would otherwise be put in local memory.
#define INLINE_LAMBDA __attribute__((always_inline))

// Eight bytes of payload in sixteen. Each half carries the flag, since only eight bytes are sure
// to arrive together, so the reader needs no fence and no separate flag.
struct Line {
  u64 low, high;

  INLINE static Line read(const char* at) {
    Line line;
    load_relaxed_pair(at, line.low, line.high);
    return line;
  }

  // Later loads see what the writer had stored before its fence.
  INLINE static Line read_and_acquire(const char* at) {
    Line line;
    load_acquire_pair(at, line.low, line.high);
    return line;
  }

  INLINE static Line of(u64 payload, u32 flag) {
    return {u64(flag) << 32 | u32(payload), u64(flag) << 32 | payload >> 32};
  }

  INLINE void write(char* at) const { store_relaxed_pair(at, low, high); }
  INLINE bool has(u32 flag) const { return u32(low >> 32) == flag && u32(high >> 32) == flag; }
  INLINE u64 payload() const { return high << 32 | u32(low); }
};

// The flag for use number `number` of a buffer. It is never zero, which is what fresh memory holds.
INLINE u32 flag_of(u32 number) { return number | 1u << 31; }

// Buffers of lines are cleared this often, so that an old line is gone before its flag returns.
constexpr u32 SCRUB_PERIOD = 1u << 30;

template <class Unit>
INLINE Unit load(const char* at) {
  return __ldcg(reinterpret_cast<const Unit*>(at));
}

template <class Unit>
INLINE void store(char* at, Unit value) {
  __stcg(reinterpret_cast<Unit*>(at), value);
}

INLINE u32 low_bits(const void* at) { return u32(reinterpret_cast<u64>(at)); }

// The bytes of `total` from `at` on, up to `most`.
INLINE u32 remaining(u64 total, u64 at, u32 most) {
  return at >= total ? 0 : total - at < most ? u32(total - at) : most;
}
