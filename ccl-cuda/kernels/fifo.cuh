// One end of a queue whose messages are plain data or LL lines, to a local peer or to the proxy.
//
// The teams that share a stripe are its members. To a local peer each has a queue of its own. A
// queue of the proxy's they work together: each handles a piece of a slot, and the last to finish
// tells the proxy. So the network sees few long messages, however many blocks there are.
#pragma once

#include "wait.cuh"

// A team's position in a queue. One thread at a time changes it.
struct alignas(16) Position {
  // The number of the next message.
  u32 next;
  // What the other end is known to have passed: slots that are free again, or that have arrived.
  u32 passed;
  // For each slot, 16 bits that say how much of it holds nothing but old lines.
  u64 clean;
};

struct Cursor {
  Position position;
  // The number of the launch's first message, from which any thread can find a slot.
  u32 first;
  // The payload of the message before `next`, and whether its flags alone show that it has arrived.
  u32 bytes;
  u32 is_flagged;
};
static_assert(sizeof(Cursor) == CURSOR_BYTES);

INLINE char* slot_of(const Link& link, u32 member, u32 number) {
  u32 index = (link.flags & PROXIED ? 0 : member * link.depth) + (number & (link.depth - 1));
  return link.ring + index * (1 + link.slot_units) * HEADER_BYTES;
}

// It works on copies in registers, since a lone thread waits for every load.
class Fifo {
  State* state;
  Cursor& cursor;
  u32 member, members;
  Position at;
  u32 bytes;
  bool is_flagged;

 public:
  const Link link;

  INLINE Fifo(State* state, const Link& link, Cursor& cursor, u32 member, u32 members)
      : state(state), cursor(cursor), member(member), members(members), at(cursor.position), bytes(cursor.bytes),
        is_flagged(cursor.is_flagged), link(link) {}

  INLINE bool is_proxied() const { return link.flags & PROXIED; }
  INLINE bool is_outgoing() const { return link.flags & SENDER; }
  INLINE QueueState& stored() const { return queues_of(state)[link.counters + (is_proxied() ? 0 : member)]; }

  INLINE void open() {
    QueueState& queue = stored();
    at.next = __ldcg(&queue.counters.slots);
    at.clean = __ldcg(&queue.clean);
    at.passed = is_proxied() || is_outgoing() ? load_acquire(is_proxied() ? static_cast<void*>(&queue.relayed) : credit()) : 0;
    cursor.position = at;
    cursor.first = at.next;
  }

  // Whether one round of LL messages of up to `bytes` can go ahead with no wait but for their flags.
  INLINE bool is_ready(u32 bytes) const {
    if (is_outgoing()) return at.next + link.messages - at.passed <= link.depth;
    bool ready = may_poll() && (at.next + link.messages) % SCRUB_PERIOD >= link.messages + link.depth;
#pragma unroll
    for (u32 slot = 0; slot < MAX_DEPTH; slot++) ready &= slot >= link.depth || u16(at.clean >> 16 * slot) * HEADER_BYTES >= bytes;
    return ready;
  }

  // Starts on the next message, and waits for nothing.
  INLINE void begin(u32 payload_bytes, bool is_ll) {
    u32 number = at.next++;
    bytes = payload_bytes;
    is_flagged = track_lines(number, is_ll ? bytes / HEADER_BYTES : 0) && may_poll();
    if (is_proxied() && !is_outgoing()) offer(number);
  }

  // Waits until its payload may be written, or read, or polled. False on failure.
  INLINE bool acquire(Header header) {
    u32 number = at.next - 1;
    cursor.bytes = bytes;
    cursor.is_flagged = is_flagged;
    bool ok;
    char* slot = slot_of(link, member, number);
    if (is_outgoing()) {
      ok = await_passed(number + 1 - link.depth, header.signature);
      if (ok && (is_proxied() ? member == 0 : is_flagged)) header.write(slot, number + 1);
    } else if (!is_proxied()) {
      ok = header.expect<true>(state, slot, number + 1, link.peer);
    } else {
      // No call succeeds without member 0, so its check of a common header is enough. A header that
      // may be polled arrives before the proxy's word does.
      ok = may_poll() || await_passed(number + 1, header.signature);
      ok = ok && (member != 0 || header.expect(state, slot, number + 1, link.peer));
      ok = ok && (is_flagged || await_passed(number + 1, header.signature));
    }
    cursor.position = at;
    return ok;
  }

  // Hands the slot over. All threads that used it must have passed a barrier with this one.
  INLINE void release(const Header& header) const {
    u32 number = at.next - 1;
    if (!is_outgoing()) {
      // The payload's loads have all returned before the barrier, so no fence is needed.
      if (!is_proxied()) store_relaxed(credit(), at.next);
      return;
    }
    bool signals = is_proxied() || !is_flagged;
    if (is_proxied() && members > 1) fence_device(), signals = is_last_member(number);
    if (!signals) return;

    fence();
    if (is_proxied()) post(number, bytes);
    else header.write(slot_of(link, member, number), at.next);
  }

  // Stores the position for the next launch. A member that starts late must still find the old one,
  // so the last to get here does that. Only a link that was ready may be closed early, before its
  // last receive, which then changes nothing but the number.
  INLINE void close(bool is_early = false) const {
    QueueState& queue = stored();
    if (is_proxied() && members > 1 && increment_wrapping(&queue.closed, members - 1) != members - 1) return;
    __stcg(&queue.clean, at.clean);
    __stcg(&queue.counters.slots, is_early ? cursor.first + link.messages : at.next);
  }

  // Waits until the transport has taken every message, since the process may exit after the call,
  // and until slots that other links will use are free.
  INLINE bool drain(const Signature& signature) {
    if (!is_proxied() || !is_outgoing()) return true;
    if (link.flags & ON_DEMAND && !await_passed(at.next, signature)) return false;
    if (member != 0) return true;
    u64 progress;
    bool ok = await(state, signature, [&] {
      progress = load_relaxed_64(&control().progress);
      return u32(progress >> 32) == at.next ? NOBODY : link.peer;
    });
    store_relaxed(&stored().relayed, u32(progress));
    return ok;
  }

 private:
  INLINE QueueControl& control() const { return *reinterpret_cast<QueueControl*>(link.credits); }
  INLINE char* credit() const { return link.credits + member * CREDIT_BYTES; }
  INLINE bool may_poll() const { return (link.flags & (PROXIED | POLLED)) != PROXIED; }

  // Says whether the first `units` of the slot hold nothing that could be taken for the message's
  // flags, as plain data could, or lines that are old enough. A message of plain data has no units.
  INLINE bool track_lines(u32 number, u32 units) {
    u32 shift = 16 * (number & (link.depth - 1));
    u32 known = units && number % SCRUB_PERIOD >= link.depth ? u16(at.clean >> shift) : 0;
    at.clean = at.clean & ~(0xffffull << shift) | u64(max(known, units)) << shift;
    return units && units <= known;
  }

  // All members are done with the slot before message `number`, so it is offered again. That also
  // tells the proxy which message is wanted. With only one slot, it is that very message's.
  INLINE void offer(u32 number) const {
    if (members > 1 && !is_last_member(number)) return;
    bool is_exact = (link.flags & (ON_DEMAND | EXACT)) == (ON_DEMAND | EXACT);
    post(number + link.depth - 1, is_exact ? bytes : link.slot_units * HEADER_BYTES);
  }

  INLINE bool is_last_member(u32 number) const {
    return increment_wrapping(&stored().arrivals[number % MAX_DEPTH], members - 1) == members - 1;
  }

  // Only member 0 polls host memory, and it relays what it sees.
  INLINE bool await_passed(u32 count, const Signature& signature) {
    if (int(at.passed - count) >= 0) return true;
    bool relays = is_proxied() && member == 0;
    const void* word = relays ? &control().progress : is_proxied() ? static_cast<void*>(&stored().relayed) : credit();
    bool ok = await(state, signature, [&] { return int((at.passed = load_acquire(word)) - count) >= 0 ? NOBODY : link.peer; });
    if (relays && members > 1 && !is_outgoing()) fence_device();
    if (relays) store_relaxed(&stored().relayed, at.passed);
    return ok;
  }

  // Asks the proxy to send message `number`, or to receive it.
  INLINE void post(u32 number, u32 length) const {
    u64 address = reinterpret_cast<u64>(slot_of(link, 0, number)) / HEADER_BYTES % (1 << REQUEST_ADDRESS_BITS);
    u64 request = (u64(number + 1) << REQUEST_ADDRESS_BITS | address) << REQUEST_LENGTH_BITS | HEADER_BYTES + length;
    store_relaxed_64(&control().requests[number % MAX_DEPTH], request);
    if (!(link.flags & RINGS)) return;
    store_relaxed(state->doorbells + link.counters, 1);
    store_relaxed(state->doorbells + QUEUE_ENDS + link.counters / DOORBELL_GROUP, 1);
  }
};
