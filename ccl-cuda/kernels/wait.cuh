// Spin waits that end on an abort, a timeout or a lost peer, and fault reports to the host.
//
// On Pascal a thread that spins holds up its whole warp. So wherever a peer may be waiting for what
// a warp's other threads do, a __syncwarp comes between that and the spin.
#pragma once

#include "memory.cuh"
#include "timing.cuh"

INLINE const LocalPeer* local_peers_of(const State* state) { return reinterpret_cast<const LocalPeer*>(state + 1); }

INLINE QueueState* queues_of(State* state) { return reinterpret_cast<QueueState*>(reinterpret_cast<char*>(state) + QUEUES_OFFSET); }

// What only a long wait needs to know of its launch.
struct LaunchFacts {
  bool is_replay;
  // By warp. Collectives leave any value here.
  u8 sends[MAX_THREADS / WARP];
};

INLINE LaunchFacts& launch_facts() {
  __shared__ LaunchFacts facts;
  return facts;
}

// Reports the end of earlier launches, which may have skipped their own report.
// No barrier guards the launch's facts, so only a wait that `has_lasted` reads them.
INLINE u64 report_earlier_launches(State* state, bool has_lasted = false) {
  u64 reported = load_relaxed_64(&state->status->ended), ended = load_relaxed_64(has_lasted && launch_facts().is_replay ? &state->started : &state->ended_before);
  if (ended > reported) store_relaxed_64(&state->status->ended, ended);
  return max(ended, reported);
}

// Records the communicator's first fault. Later kernels then do nothing.
OUTLINED void report(State* state, Fault fault, u32 peer, Signature mine, Signature theirs) {
  if (atomicExch(&state->failed, 1)) return;
  // Once this launch ends, the caller may change buffers that peers are still reading.
  for (u32 i = 0; i < state->local_peers; i++) store_relaxed(local_peers_of(state)[i].failed_peer, state->rank + 1);
  Status* status = state->status;
  status->peer = peer;
  status->mine = mine;
  status->theirs = theirs;
  status->succeeded = report_earlier_launches(state);
  store_release(&status->fault, fault);
  fence();
  while (load_relaxed(&status->hold) && !load_relaxed(&status->stop)) nap();
}

// Called after reading peers' buffers. Fails if a peer has failed, since it may have changed its buffer.
INLINE bool check_peer_buffers(State* state, const Signature& mine) {
  u32 failed_rank = load_relaxed(state->failed_peer);
  if (failed_rank) report(state, PEER_FAILED, failed_rank - 1, mine, {});
  return !failed_rank;
}

// A poll takes about half a microsecond. The status is in host memory, so it is read more rarely.
constexpr u32 POLLS_PER_CHECK = 256;
constexpr u32 POLLS_PER_HOST_CHECK = 4096;
// After this many ticks of 2^20 ns, a replay tells the host what it waits in.
constexpr u32 REPLAY_STALL_TICKS = 128;
constexpr u32 NOBODY = ~0u;

struct LongWait {
  u64 since;
  // A peer that was found unable to answer at the last look.
  u32 absent;
};

// Why `peer` will never answer, if that is known.
INLINE Fault absence_of(const Status* status, u32 peer, const Signature& mine) {
  // What the relay carries may land after the peer's other links have closed.
  bool is_relayed = u8(mine.shape) == RELAYED_WAIT || u8(mine.shape) == RELAYED_PUT;
  u32 bit = 2 * peer + is_relayed;
  if (load_acquire(reinterpret_cast<const u32*>(status + 1) + bit / 32) >> bit % 32 & 1) return PEER_EXITED;
  // Its stream waits for this rank's in a collective without a kernel.
  const u64* ready_flags = reinterpret_cast<const u64*>(load_relaxed_64(&status->ready_flags));
  return ready_flags && load_acquire(ready_flags + peer) ? PEER_COPIES : NO_FAULT;
}

OUTLINED bool should_keep_waiting(State* state, u64 polls, u32 peer, Signature mine, LongWait& wait) {
  if (load_relaxed(&state->failed)) return false;
  u64 now = nanoseconds();
  if (polls == POLLS_PER_CHECK) wait = {now, NOBODY};
  timing::count_wait(state, peer, wait.since, now);
  if (polls % POLLS_PER_HOST_CHECK) return true;

  Status* status = state->status;
  if (polls == POLLS_PER_HOST_CHECK) report_earlier_launches(state, true);
  // Registers limit a multiprocessor to about this many threads of these kernels.
  store_relaxed_64(&status->waiting_blocks, (gridDim.x * blockDim.x + MAX_THREADS - 1) / MAX_THREADS);
  if ((now - wait.since) >> 20 > REPLAY_STALL_TICKS && launch_facts().is_replay) {
    Signature* slot = status->replay_waits + 2 * peer + (launch_facts().sends[threadIdx.x / WARP] & 1);
    store_relaxed_pair(slot, u64(mine.shape) << 32 | mine.sequence, mine.count);
  }
  u32 limit = load_relaxed(&status->timeout_ticks);
  Fault fault = limit && u32((now - wait.since) >> 20) > limit ? TIMED_OUT : NO_FAULT;
  // What a peer wrote before it left may have arrived since the last poll, so look twice.
  Fault absence = absence_of(status, peer, mine);
  if (absence && wait.absent == peer) fault = absence;
  wait.absent = absence ? peer : NOBODY;
  if (load_relaxed(&status->stop)) fault = STOPPED;
  if (fault) report(state, fault, peer, mine, {});
  return !fault;
}

// Spins until `awaited` returns NOBODY and not the rank that it still waits for. False on failure.
template <class Awaited>
INLINE bool await(State* state, const Signature& mine, Awaited awaited) {
  LongWait wait;
  for (u64 polls = 1;; polls++) {
    u32 peer = awaited();
    if (peer == NOBODY) return true;
    if (polls % POLLS_PER_CHECK == 0 && !should_keep_waiting(state, polls, peer, mine, wait)) return false;
  }
}

struct Nothing {
  INLINE void operator()() const {}
};

// Says which call a message or a launch belongs to. Both ends must agree on the first two fields.
struct Header {
  static constexpr u32 BYTES = 3 * sizeof(Line);
  Signature signature;
  u32 bytes;
  // What the sender lets the receiver do with its buffers.
  Access access = PRIVATE;
  // Whether the sender would run more calls with this one.
  bool starts_group = false;

  INLINE void write(char* at, u32 flag) const {
    Line::of(u64(signature.shape) << 32 | signature.sequence, flag).write(at);
    Line::of(signature.count, flag).write(at + 16);
    Line::of(u64(starts_group << 8 | access) << 32 | bytes, flag).write(at + 32);
  }

  // Waits for the header of `peer`, takes the other fields from it, and reports any other difference.
  // With ACQUIRES, later loads see what the peer stored before the fence that preceded its header.
  // Each poll also runs `meanwhile`, so that its loads overlap with the header's.
  template <bool ACQUIRES = false, class Meanwhile = Nothing>
  INLINE bool expect(State* state, const char* at, u32 flag, u32 peer, Meanwhile meanwhile = {}) {
    Line call, count, length;
    bool arrived = await(state, signature, [&] {
      call = Line::read(at), count = Line::read(at + 16);
      length = ACQUIRES ? Line::read_and_acquire(at + 32) : Line::read(at + 32);
      meanwhile();
      return call.has(flag) && count.has(flag) && length.has(flag) ? NOBODY : peer;
    });
    if (!arrived) return false;
    Signature theirs{u32(call.low), u32(call.high), count.payload()};
    access = Access(u8(length.high)), starts_group = length.high >> 8 & 1;
    bool same = theirs.sequence == signature.sequence && theirs.shape == signature.shape &&
                theirs.count == signature.count && u32(length.low) == bytes;
    if (!same) report(state, MISMATCH, peer, signature, theirs);
    return same;
  }
};
