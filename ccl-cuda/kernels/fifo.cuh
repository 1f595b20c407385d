// One end of a queue whose messages are plain data or LL lines, to a local peer or to the proxy.
//
// The teams that share a stripe are its members. To a local peer each has a queue of its own. A
// queue of the proxy's they work together: each handles a piece of a slot, and the last to finish
// tells the proxy. So the network sees few long messages, however many blocks there are.
#pragma once

#include "wait.cuh"

// A team's position in a queue during a launch. One thread at a time changes it.
struct alignas(16) Cursor {
  u32 slots;
  // What the other end is known to have passed: slots that are free again, or that have arrived.
  u32 passed;
  // How much of each slot holds nothing but old lines, in units of LINES_UNIT.
  u16 clean[MAX_DEPTH];
  // The current message, whose length includes the header.
  char* payload;
  u32 bytes;
  // Whether its flags alone show that it has arrived.
  bool is_flagged;
  // Whether this member stores the position for the next launch.
  bool is_keeper;
};
static_assert(sizeof(Cursor) == CURSOR_BYTES);

constexpr u32 LINES_UNIT = 128;

struct Fifo {
  State* state;
  const Link& link;
  Cursor& cursor;
  u32 member;
  u32 members;

  INLINE bool is_proxied() const { return link.flags & PROXIED; }
  INLINE bool is_outgoing() const { return link.flags & SENDER; }

  INLINE QueueState& stored() const { return state->queues[link.counters + (is_proxied() ? 0 : member)]; }

  INLINE void open() const {
    QueueState& queue = stored();
    u32 slots = __ldcg(&queue.counters.slots);
    u64 clean = load<u64>(reinterpret_cast<const char*>(queue.clean));
    cursor.passed = is_proxied() ? load_acquire(&queue.relayed) : is_outgoing() ? load_relaxed(credit()) : 0;
    cursor.slots = slots;
    cursor.is_keeper = false;
    memcpy(cursor.clean, &clean, sizeof clean);
  }

  // Starts on the next message, which has `bytes` of payload, and waits for nothing.
  INLINE void begin(u32 bytes, bool is_ll) const {
    // Plain data could be taken for flags, and so could lines that are old enough.
    u16& clean = cursor.clean[cursor.slots & (link.depth - 1)];
    u16 known = is_ll && cursor.slots % SCRUB_PERIOD >= link.depth ? clean : 0;
    u16 units = is_ll ? bytes / LINES_UNIT : 0;
    clean = known > units ? known : units;
    cursor.is_flagged = is_ll && units <= known && (!is_proxied() || link.flags & POLLED);
    cursor.payload = slot() + HEADER_BYTES;
    cursor.bytes = HEADER_BYTES + bytes;
    // All members are now done with the slot before, so it is offered again. That also tells the
    // proxy which message is wanted. With only one slot, it is this very message that goes there.
    if (is_outgoing() || !is_proxied() || !is_last_member()) return;
    bool is_exact = (link.flags & (ON_DEMAND | EXACT)) == (ON_DEMAND | EXACT);
    post(cursor.slots + link.depth - 1, HEADER_BYTES + (is_exact ? bytes : link.slot_bytes));
  }

  // Waits until the payload may be written, or read. False on failure.
  INLINE bool acquire(Header header) const {
    if (is_outgoing()) {
      if (!await_passed(cursor.slots + 1 - link.depth, header.signature)) return false;
      if (is_proxied() ? member == 0 : cursor.is_flagged) header.write(slot(), cursor.slots + 1);
      return true;
    }
    if (cursor.is_flagged) return true;
    if (!is_proxied()) return header.expect<true>(state, slot(), cursor.slots + 1, link.peer);
    // A header that may be polled arrives before the proxy's word does.
    bool is_early = link.flags & POLLED;
    return (!is_early || check(header)) && await_passed(cursor.slots + 1, header.signature) && (is_early || check(header));
  }

  // Checks the header that `acquire` left for later, so that the team could start on the lines.
  INLINE bool check_late(Header header) const { return is_outgoing() || !cursor.is_flagged || check(header); }

  // Hands the slot over. All threads that used it must have passed a barrier with this one.
  INLINE void release(const Header& header) const {
    u32 number = cursor.slots;
    if (is_outgoing() && is_proxied()) {
      if (members > 1) fence_device();
      if (is_last_member()) fence(), post(number, cursor.bytes);
    } else if (is_outgoing()) {
      if (!cursor.is_flagged) fence(), header.write(slot(), number + 1);
    } else if (!is_proxied()) {
      // The payload's loads have all returned before the barrier, so no fence is needed.
      store_relaxed(credit(), number + 1);

    }
    cursor.slots = number + 1;
  }

  // A member that starts late must still find the old position, so the last to get here stores the new.
  INLINE void elect_keeper() const {
    cursor.is_keeper = !is_proxied() || members == 1 || increment_wrapping(&stored().closed, members - 1) == members - 1;
  }

  INLINE void close() const {
    if (!cursor.is_keeper) return;
    u64 clean;
    memcpy(&clean, cursor.clean, sizeof clean);
    store(reinterpret_cast<char*>(stored().clean), clean);
    __stcg(&stored().counters.slots, cursor.slots);
  }

  // Waits until the transport has taken every message, since the process may exit after the call,
  // and until slots that other links will use are free.
  INLINE bool drain(const Signature& signature) const {
    if (!is_proxied() || !is_outgoing()) return true;
    if (link.flags & ON_DEMAND && !await_passed(cursor.slots, signature)) return false;
    if (member != 0) return true;
    u64 progress;
    bool ok = await(state, signature, [&] {
      progress = load_relaxed_64(&control().progress);
      return u32(progress >> 32) == cursor.slots ? NOBODY : link.peer;
    });
    store_relaxed(&stored().relayed, u32(progress));
    return ok;
  }

 private:
  INLINE QueueControl& control() const { return *reinterpret_cast<QueueControl*>(link.credits); }
  INLINE char* credit() const { return link.credits + member * CREDIT_BYTES; }

  INLINE char* slot(u32 number) const {
    u32 index = (is_proxied() ? 0 : member * link.depth) + (number & (link.depth - 1));
    return link.ring + index * (HEADER_BYTES + link.slot_bytes);
  }

  INLINE char* slot() const { return slot(cursor.slots); }

  // No call succeeds without member 0, so its check of a common header is enough.
  INLINE bool check(Header& header) const {
    return (is_proxied() && member != 0) || header.expect(state, slot(), cursor.slots + 1, link.peer);
  }

  INLINE bool is_last_member() const {
    return members == 1 || increment_wrapping(&stored().arrivals[cursor.slots % MAX_DEPTH], members - 1) == members - 1;
  }

  // Only member 0 polls host memory, and it relays what it sees.
  INLINE bool await_passed(u32 count, const Signature& signature) const {
    u32 passed = cursor.passed;
    if (int(passed - count) >= 0) return true;
    bool relays = is_proxied() && member == 0;
    const void* word = relays ? &control().progress : is_proxied() ? static_cast<void*>(&stored().relayed) : credit();
    bool ok = await(state, signature, [&] { return int((passed = load_acquire(word)) - count) >= 0 ? NOBODY : link.peer; });
    if (relays && members > 1 && !is_outgoing()) fence_device();
    if (relays) store_relaxed(&stored().relayed, passed);
    cursor.passed = passed;
    return ok;
  }

  // Asks the proxy to send message `number`, or to receive it.
  INLINE void post(u32 number, u32 bytes) const {
    u64 address = reinterpret_cast<u64>(slot(number)) / HEADER_BYTES % (1 << REQUEST_ADDRESS_BITS);
    u64 request = (u64(number + 1) << REQUEST_ADDRESS_BITS | address) << REQUEST_LENGTH_BITS | bytes;
    store_relaxed_64(&control().requests[number % MAX_DEPTH], request);

    if (!(link.flags & RINGS)) return;
    store_relaxed(state->doorbells + link.counters, 1);
    store_relaxed(state->doorbells + QUEUE_ENDS + link.counters / DOORBELL_GROUP, 1);
  }
};
