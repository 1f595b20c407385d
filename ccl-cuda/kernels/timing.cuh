// The statistics that kernels keep in device memory, for the host to read when somebody asks.
#pragma once

#include "memory.cuh"

namespace timing {

// From this length on, a launch can afford an atomic operation whose result it waits for.
constexpr u64 LONG_NANOSECONDS = 100000;
// Shorter spans are not worth a record or a contended atomic operation.
constexpr u64 STEP_NANOSECONDS = 20000;

template <class T>
INLINE T* after(State* state, u32 offset) {
  return reinterpret_cast<T*>(reinterpret_cast<char*>(state) + offset);
}

// Many threads see the same stretch of time. This returns the part that no other has counted.
INLINE u64 claim(u64* counted_until, u64 start, u64 end) { return end - min(max(atomicMax(counted_until, end), start), end); }

INLINE void record(State* state, const TraceRecord& record) {
  after<TraceRecord>(state, TRACE_OFFSET)[atomicAdd(&state->traced, 1) % TRACE_RECORDS] = record;
}

// Called now and then by each thread that has waited for `peer` since `start`.
INLINE void count_wait(State* state, u32 peer, u64 start, u64 now) {
  if (now < max(load_relaxed_64(&state->waited_until), start) + STEP_NANOSECONDS) return;
  u64 length = claim(&state->waited_until, start, now);
  if (!length) return;
  atomicAdd(&state->waits[peer], length);
  if (load_relaxed(&state->is_traced)) record(state, {now - length, now, {}, WAIT, peer});
}

// Times a launch, on each block's last thread. A short launch waits for no load on its account.
class Timer {
  INLINE static u64& start() {
    __shared__ u64 time;
    return time;
  }

  // A copy of State::is_traced, and of the words up to block 0's sequence numbers.
  INLINE static uint4& fetched() {
    __shared__ uint4 words;
    return words;
  }

  INLINE static bool is_mine() { return threadIdx.x == blockDim.x - 1; }

 public:
  // The launch before this one has ended.
  INLINE static void begin(State* state) {
    if (!is_mine()) return;
    start_fetch(&fetched(), &state->is_traced);
    start() = nanoseconds();
  }

  // Block 0 stands for a short launch. In a long one, each block adds the time by which it ends later.
  INLINE static void end(const Completion& completion, RecordKind kind, u32 shape = 0, u64 count = 0) {
    if (!is_mine()) return;
    State* state = completion.state;
    u64 now = nanoseconds(), length = now - start();
    await_fetch();
    if (length >= LONG_NANOSECONDS) length = claim(&state->timed_until, start(), now);
    else if (blockIdx.x != 0) return;
    Tally* tally = after<Tally>(state, TALLIES_OFFSET) + completion.tally;
    add_relaxed(&tally->nanoseconds, length);
    if (blockIdx.x == 0 && kind != PRELUDE) add_relaxed(&tally->launches, 1);
    if (fetched().x && (blockIdx.x == 0 || length >= STEP_NANOSECONDS)) {
      record(state, {start(), now, {fetched().z + 1, shape, count}, kind, completion.tally});
    }
  }
};

}  // namespace timing

// Lets the host relate the GPU's clock to its own.
ENTRY(ccl_read_clock, ReadClock, WARP) {
  if (threadIdx.x == 0) store_relaxed_64(p.target, nanoseconds());
}
