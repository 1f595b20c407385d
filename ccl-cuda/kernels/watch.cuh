// How waits end when they cannot succeed, and how kernels tell the host.
#pragma once

#include "memory.cuh"

INLINE const Neighbour* neighbours_of(const State* state) { return reinterpret_cast<const Neighbour*>(state + 1); }

// Tells the host of the launches before this one, which may have left that to their successors.
INLINE u64 catch_up(State* state) {
  u64 told = peek_wide(&state->status->ended), ended = peek_wide(&state->ended_before);
  if (ended > told) poke_wide(&state->status->ended, ended);
  return max(ended, told);
}

// Records the communicator's first fault. Later kernels then do nothing.
OUTLINED void report(State* state, Fault fault, u32 peer, Signature mine, Signature theirs) {
  if (atomicExch(&state->failed, 1)) return;
  // Once this launch ends, the caller may change buffers that peers are still reading.
  for (u32 i = 0; i < state->neighbours; i++) poke(neighbours_of(state)[i].abandoned, state->rank + 1);
  Status* status = state->status;
  status->peer = peer;
  status->mine = mine;
  status->theirs = theirs;
  status->succeeded = catch_up(state);
  release(&status->fault, fault);
  fence();
  while (peek(&status->hold) && !peek(&status->stop)) __nanosleep(100000);
}

// Whether peers' buffers were still theirs to read. Asked after the reading.
INLINE bool sources_held(State* state, const Signature& mine) {
  u32 culprit = peek(state->abandoned);
  if (culprit) report(state, ABANDONED, culprit - 1, mine, {});
  return !culprit;
}

// A poll takes about half a microsecond. The host's word is far away, so it is read more rarely.
constexpr u32 POLLS_PER_LOOK = 256;
constexpr u32 POLLS_PER_HOST_LOOK = 4096;
constexpr u32 NOBODY = ~0u;

struct LongWait {
  u32 since;
  u32 departed;
};

OUTLINED bool may_go_on(State* state, u64 polls, u32 peer, Signature mine, LongWait& wait) {
  if (peek(&state->failed)) return false;
  u32 now = u32(nanoseconds() >> 20);
  if (polls == POLLS_PER_LOOK) wait = {now, NOBODY};
  if (polls % POLLS_PER_HOST_LOOK) return true;

  Status* status = state->status;
  if (polls == POLLS_PER_HOST_LOOK) catch_up(state);
  u32 limit = peek(&status->timeout_ticks);
  Fault fault = limit && now - wait.since > limit ? TIMED_OUT : NO_FAULT;
  // What a peer wrote before it left may have arrived since the last poll, so look twice.
  if (wait.departed == peer) fault = DEPARTED;
  if (acquire(reinterpret_cast<u32*>(status + 1) + peer / 32) >> peer % 32 & 1) wait.departed = peer;
  if (peek(&status->stop)) fault = STOPPED;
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
    if (polls % POLLS_PER_LOOK == 0 && !may_go_on(state, polls, peer, mine, wait)) return false;
  }
}

struct Nothing {
  INLINE void operator()() const {}
};

// Says which call a message or a launch belongs to. Both ends must agree on all but `access`.
struct Header {
  static constexpr u32 BYTES = 3 * sizeof(Line);
  Signature signature;
  u32 bytes;
  // What the sender lets the receiver do with its buffers.
  Access access = PRIVATE;

  INLINE void write(char* at, u32 stamp) const {
    Line::of(u64(signature.shape) << 32 | signature.sequence, stamp).write(at);
    Line::of(signature.count, stamp).write(at + 16);
    Line::of(u64(access) << 32 | bytes, stamp).write(at + 32);
  }

  // Waits for the header of `peer`, takes its access, and reports any other difference.
  // With ACQUIRES, later loads see what the peer stored before the fence that led its header.
  // Each poll also runs `meanwhile`, whose loads then take no trip of their own.
  template <bool ACQUIRES = false, class Meanwhile = Nothing>
  INLINE bool expect(State* state, const char* at, u32 stamp, u32 peer, Meanwhile meanwhile = {}) {
    Line call, count, length;
    bool arrived = await(state, signature, [&] {
      call = Line::read(at), count = Line::read(at + 16);
      length = ACQUIRES ? Line::read_and_acquire(at + 32) : Line::read(at + 32);
      meanwhile();
      return call.has(stamp) && count.has(stamp) && length.has(stamp) ? NOBODY : peer;
    });
    if (!arrived) return false;
    Signature theirs{u32(call.low), u32(call.high), count.payload()};
    access = Access(u32(length.high));
    bool same = theirs.sequence == signature.sequence && theirs.shape == signature.shape &&
                theirs.count == signature.count && u32(length.low) == bytes;
    if (!same) report(state, u32(length.low) == BROKEN_LINK ? LINK_FAILED : MISMATCH, peer, signature, theirs);
    return same;
  }
};
