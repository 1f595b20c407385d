// The sends to a rank on another host, or the receives from it, that one of the proxy's queues carries.
#pragma once

#include "fifo.cuh"
#include "lines.cuh"
#include "team.cuh"

namespace messages {

struct RemoteWorker {
  State* state;
  const Route& route;
  Team team;
  Cursor& cursor;
  BufferRef* refs;

  INLINE Fifo fifo() const { return {state, route.link, cursor, 0, 1}; }

  INLINE bool is_link_thread() const { return team.thread() == team.threads - 1; }

  INLINE bool transfer(const Message& message, u64 at, u32 sequence) const {
    constexpr Move COPY{1, 1, true};
    bool is_ll = message.is_ll, sends = route.direction == SENDS, ok = true;
    u32 bytes = remaining(message.bytes, at, message.chunk_bytes);
    Header header{{sequence, message.shape, message.count}, is_ll ? 2 * message.chunk_bytes : bytes};
    if (is_link_thread()) {
      u32 number = cursor.position.next;
      refs[!sends] = {message.data + at, true};
      refs[sends] = {slot_of(route.link, 0, number) + HEADER_BYTES, !sends, false, false, is_ll ? flag_of(number) : 0};
    }
    // If flags are all that there is to wait for, the team starts on them at once.
    bool ready = is_ll && team.all(!is_link_thread() || fifo().is_ready(header.bytes));
    if (is_link_thread()) {
      Fifo queue = fifo();
      queue.begin(header.bytes, is_ll);
      ok = queue.acquire(header);
    }
    __syncwarp();
    if (!ready && !team.all(ok)) return false;
    if (is_ll) {
      auto mover = word_mover(state, header.signature, refs, bytes, [&](u32) { return route.link.peer; });
#pragma unroll 1
      for (u32 word = team.thread() * WORD; ok && word < message.chunk_bytes; word += team.threads * WORD) ok = mover.move({}, COPY, word);
    } else {
      u32 tile = tile_bytes(COPY);
#pragma unroll 1
      for (u32 offset = team.warp() * tile; offset < bytes; offset += team.warps() * tile) {
        copy_tile(COPY, refs, offset, min(tile, bytes - offset));
      }
    }
    if (!team.all(ok)) return false;
    if (is_link_thread()) fifo().release(header);
    return true;
  }

  INLINE void run(const Message* messages) const {
    u32& count = queues_of(state)[route.link.counters].counters.messages;
    u32 sequence = __ldcg(&count);
    if (is_link_thread()) fifo().open();
#pragma unroll 1
    for (u32 number = 0; number < route.messages; number++) {
      const Message& message = messages[number];
      // Even an empty message has a first chunk, so that it is matched.
      u64 first = u64(route.queue) * message.chunk_bytes, end = max(message.bytes, 1ull);
      sequence += first < end;
#pragma unroll 1
      for (u64 at = first; at < end; at += u64(route.queues) * message.chunk_bytes) {
        if (!transfer(message, at, sequence)) return;
      }
    }
    const Message& last = messages[route.messages - 1];
    if (is_link_thread()) count = sequence, fifo().close(), fifo().drain({sequence, last.shape, last.count});
  }
};

}  // namespace messages
