// A bounded queue of messages from one rank to another. One thread at a time works each end.
//
// The slots are in the receiver's memory and the credits in the sender's, so both ends poll
// locally. The other end is a peer's kernel, or this rank's proxy thread.
#pragma once

#include "wait.cuh"

struct alignas(16) QueueCounters {
  u32 slots;
  u32 messages;
  // Slots that are known to be free again. That saves reading the credit, which may be in host memory.
  u32 drained;
};

struct Queue {
  State* state;
  const Link& link;
  u32 index;

  INLINE QueueCounters& counters() const {
    return reinterpret_cast<QueueCounters*>(state->queue_counters)[link.counters + index];
  }

  // The slot to fill, once fewer than `limit` are in use. Null on failure.
  INLINE char* reserve(const Header& header, u32 limit) const {
    QueueCounters known = counters();
    u32 sent = known.slots;
    bool ok = (link.proxied && sent - known.drained < limit) ||
              await(state, header.signature, [&] { return sent - load_relaxed(credit()) < limit ? NOBODY : link.peer; });
    return ok ? payload(sent, header.bytes >= ON_DEVICE_BYTES) : nullptr;
  }

  // All threads that filled the slot must have passed a barrier with this one.
  INLINE void send(const Header& header) const {
    u32 sent = counters().slots++;
    fence();
    header.write(slot(sent), sent + 1);
  }

  // The payload of the next message, which must have this header. Null on failure.
  INLINE char* receive(Header& header) const {
    u32 received = counters().slots;
    if (!header.expect<true>(state, slot(received), received + 1, link.peer)) return nullptr;
    bool on_device = header.access == ON_DEVICE;
    if (on_device) header.access = PRIVATE;
    return payload(received, on_device);
  }

  // The payload's loads have all returned before the barrier that leads here, so no fence is needed.
  INLINE void release() const { store_relaxed(credit(), ++counters().slots); }

  // Waits until the peer has released every slot, or the proxy has flushed every message.
  INLINE bool drain(const Signature& signature) const {
    u32 sent = counters().slots;
    counters().drained = sent;
    const char* passed = credit() + (link.proxied ? sizeof(u32) : 0);
    return await(state, signature, [&] { return load_relaxed(passed) == sent ? NOBODY : link.peer; });
  }

  INLINE char* slot(u32 number) const {
    return link.ring + u64(index * link.depth + (number & (link.depth - 1))) * (HEADER_BYTES + link.slot_bytes);
  }

 private:
  INLINE char* payload(u32 number, bool on_device) const { return slot(number) + HEADER_BYTES + (on_device ? link.device_offset : 0); }
  INLINE char* credit() const { return link.credits + index * CREDIT_BYTES; }
};
