// One-sided calls with peers whose windows are not mapped. A thread of the host carries the data,
// and meets the kernels in two rings of pinned memory.
#pragma once

#include "one_sided.cuh"

namespace relay {

INLINE u64 counts_of(const InboundRing* ring) { return Line::read_and_acquire(reinterpret_cast<const char*>(ring)).low; }

// Has the block copy what has arrived into the windows. The lock's holder waits for nothing.
INLINE void land(InboundRing* ring) {
  __shared__ u32 first, end;
  if (threadIdx.x == 0) {
    while (atomicExch(&ring->lock, 1)) {
      while (load_relaxed(&ring->lock)) {}
    }
    // Either the host sees the lock, or this block sees that a piece is cancelled.
    fence();
    u64 counts = counts_of(ring);
    end = u32(counts), first = u32(counts >> 32);
  }
  __syncthreads();
  for (u32 number = first; number != end; number++) {
    const char* piece = reinterpret_cast<const char*>(&ring->pieces[number % RELAY_DEPTH]);
    Put put{reinterpret_cast<char*>(load<u64>(piece)), reinterpret_cast<char*>(load<u64>(piece + 8)), load<u64>(piece + 16)};
    one_sided::copy(put, threadIdx.x, blockDim.x);
    __syncthreads();
    if (threadIdx.x == 0) store_release(reinterpret_cast<u32*>(&ring->counts) + 1, number + 1);
  }
  __syncthreads();
  if (threadIdx.x == 0) store_release(&ring->lock, 0);
}

INLINE bool has_pieces(const InboundRing* ring) {
  u64 counts = counts_of(ring);
  return u32(counts) != u32(counts >> 32);
}

// Has the block wait for `peer`, and land puts meanwhile: any other launch that would land them may be
// queued behind this one. With LANDS_ALL, what arrived before the wait ended lands too. False on failure.
template <bool LANDS_ALL, class IsOver>
INLINE bool await(State* state, InboundRing* ring, const Signature& mine, u32 peer, IsOver is_over) {
  LongWait wait;
  for (u64 polls = 0;;) {
    bool over = false, must_land = false, failed = false;
    while (threadIdx.x == 0 && !(over || must_land || failed)) {
      over = is_over();
      must_land = (LANDS_ALL || !over) && has_pieces(ring);
      failed = !over && ++polls % POLLS_PER_CHECK == 0 && !should_keep_waiting(state, polls, peer, mine, wait);
    }
    if (__syncthreads_or(failed)) return false;
    if (__syncthreads_or(must_land)) land(ring);
    if (__syncthreads_or(over)) return true;
  }
}

}  // namespace relay

// One block passes a put, in pieces, to the thread that sends it.
ENTRY(ccl_relay_put, RelayPut, MAX_THREADS) {
  State* state = p.completion.state;
  Reporter::begin(p.completion);
  u32 number = load_relaxed(&p.ring->posted);
  bool ok = !__syncthreads_or(__ldcg(&state->failed));
  for (u64 done = 0; ok; number++) {
    Signature signature = one_sided::signature_of(number, RELAYED_PUT, 0, p.bytes);
    auto has_room = [&] { return number - load_acquire(&p.ring->taken) < RELAY_DEPTH; };
    if (!relay::await<false>(state, p.inbound, signature, p.piece.peer, has_room)) break;
    RelayPiece piece = p.piece;
    piece.offset += done;
    piece.bytes = remaining(p.bytes, done, RELAY_PIECE_BYTES);
    // The data starts as far into its slot as lets it move in whole vectors.
    piece.start = number % RELAY_DEPTH * RELAY_SLOT_BYTES + low_bits(p.source) % sizeof(uint4);
    one_sided::copy({reinterpret_cast<char*>(p.ring + 1) + piece.start, p.source + done, piece.bytes}, threadIdx.x, blockDim.x);
    done += piece.bytes;
    ok = done < p.bytes;
    piece.has_signal &= !ok;
    __syncthreads();
    if (threadIdx.x == 0) p.ring->pieces[number % RELAY_DEPTH] = piece, store_release(&p.ring->posted, number + 1);
  }
  one_sided::finish(p.completion);
}

// One block waits for signals, which the host counts, and lands the puts that came before them.
ENTRY(ccl_relay_wait, RelayWait, MAX_THREADS) {
  State* state = p.completion.state;
  Reporter::begin(p.completion);
  u32 consumed = threadIdx.x == 0 ? load_relaxed(p.wait.own) : 0;
  Signature signature = one_sided::signature_of(consumed, RELAYED_WAIT, p.wait.index, p.wait.count);
  auto has_signals = [&] { return load_acquire(p.wait.arrived) - consumed >= p.wait.count; };
  bool ok = !__syncthreads_or(__ldcg(&state->failed)) && relay::await<true>(state, p.inbound, signature, p.wait.peer, has_signals);
  if (ok && threadIdx.x == 0) store_relaxed(p.wait.own, consumed + p.wait.count);
  one_sided::finish(p.completion);
}

// One block lands the puts that no kernel is waiting for.
ENTRY(ccl_land_puts, LandPuts, MAX_THREADS) {
  while (__syncthreads_or(threadIdx.x == 0 && relay::has_pieces(p.inbound))) relay::land(p.inbound);
}
