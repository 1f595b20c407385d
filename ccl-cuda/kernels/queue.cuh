// A bounded queue of sends to a local peer. One thread at a time works each end.
//
// The slots are in the receiver's memory and the credits in the sender's, so both ends poll locally.
#pragma once

#include "wait.cuh"

struct Queue {
  State* state;
  const Link& link;
  u32 index;

  INLINE QueueCounters& counters() const { return queues_of(state)[link.counters + index].counters; }

  // Waits until fewer than `limit` slots are in use. False on failure.
  INLINE bool reserve(const Header& header, u32 limit) const {
    u32 sent = counters().slots;
    return await(state, header.signature, [&] { return sent - load_relaxed(credit()) < limit ? NOBODY : link.peer; });
  }

  // All threads that wrote the payload must have passed a barrier with this one.
  INLINE void send(const Header& header) const {
    u32 sent = counters().slots++;
    fence();
    header.write(slot(sent), sent + 1);
  }

  // Waits for the next message, which must have this header. False on failure.
  INLINE bool receive(Header& header) const {
    u32 received = counters().slots;
    return header.expect<true>(state, slot(received), received + 1, link.peer);
  }

  // The payload's loads have all returned before the barrier that leads here, so no fence is needed.
  INLINE void release() const { store_relaxed(credit(), ++counters().slots); }

  // Waits until the peer has released every slot.
  INLINE bool drain(const Signature& signature) const {
    u32 sent = counters().slots;
    return await(state, signature, [&] { return load_relaxed(credit()) == sent ? NOBODY : link.peer; });
  }

  INLINE char* slot(u32 number) const { return link.ring + (index * link.depth + (number & (link.depth - 1))) * HEADER_BYTES; }

 private:
  INLINE char* credit() const { return link.credits + index * CREDIT_BYTES; }
};
