// Sends and receives. Each route, which is one direction to one peer, has teams of its own, so
// routes never wait for each other.
//
// Chunk i of a message belongs to queue i % queues of its link. So the two ends need not agree on
// how many teams work on it. If the receiver has the sender's buffer mapped, each queue carries
// only the address, and the receiver fetches that queue's chunks itself.
#pragma once

#include "launch.cuh"
#include "move.cuh"
#include "queue.cuh"
#include "team.cuh"

namespace messages {

// What a team's first thread tells the others.
struct Errand {
  Place places[2];
  bool is_direct;
};

struct Courier {
  State* state;
  const Route& route;
  Team team;
  u32 place;
  Errand& errand;

  INLINE u64 lap_bytes(const Message& message) const { return u64(route.queues) * message.chunk_bytes; }

  // Secures the slot for the chunk that starts at `at`.
  INLINE bool prepare(const Message& message, const Queue& queue, Header& header, u64 at) const {
    Place own{message.data + at, true};
    if (route.way == TO_SELF) {
      errand = {{own, {message.other + at, true}}, true};
      return true;
    }
    char* slot = route.way == SENDS ? queue.reserve(header) : queue.receive(header);
    if (!slot) return false;
    if (route.way == SENDS) {
      if (message.other) header.access = READABLE, store(slot, reinterpret_cast<u64>(message.other));
      errand = {{own, {slot}}, message.other != nullptr};
    } else if (header.access == READABLE) {
      errand = {{{reinterpret_cast<char*>(load<u64>(slot)) + at, true}, own}, true};
    } else {
      errand = {{{slot}, own}, false};
    }
    return true;
  }

  // Copies one chunk, or all that are left of this queue's.
  INLINE void copy(const Message& message, u64 at, bool all) const {
    constexpr Move COPY{1, 1, true};
    u32 tile = tile_bytes(COPY);
    u64 lap = 0;
    do {
      u32 bytes = remaining(message.bytes, at + lap, message.chunk_bytes);
#pragma unroll 1
      for (u32 offset = team.warp() * tile; offset < bytes; offset += team.warps() * tile) {
        copy_tile(COPY, errand.places, lap + offset, min(tile, bytes - offset));
      }
      lap += lap_bytes(message);
    } while (all && at + lap < message.bytes);
  }

  INLINE bool carry(const Message& message, u32 number, u32 index, u64 at, bool& is_direct) const {
    Queue queue{state, route.link, index};
    Header header{{0, message.shape, message.count}, remaining(message.bytes, at, message.chunk_bytes)};
    bool ok = true;
    if (team.thread == 0) {
      if (route.way != TO_SELF) header.signature.sequence = queue.counters().messages + number + 1;
      ok = prepare(message, queue, header, at);
    }
    if (!team.all(ok)) return false;
    is_direct = errand.is_direct;
    if (!is_direct || route.way != SENDS) copy(message, at, is_direct);
    team.sync();
    if (team.thread == 0 && route.way == SENDS) queue.send(header);
    if (team.thread == 0 && route.way == RECEIVES && (!is_direct || sources_held(state, header.signature))) {
      queue.give_back();
    }
    return true;
  }

  INLINE void run(const Message* messages) const {
    bool has_lent = false;
    for (u32 number = 0; number < route.messages; number++) {
      const Message& message = messages[number];
      // Even an empty message has a first chunk, so that it is matched.
      u64 end = max(message.bytes, 1ull);
      bool is_direct = false;
      for (u64 lap = 0; lap < end && !is_direct; lap += lap_bytes(message)) {
        for (u32 index = place; index < route.queues; index += route.teams) {
          u64 at = lap + u64(index) * message.chunk_bytes;
          if (at >= end) break;
          if (!carry(message, number, index, at, is_direct)) return;
        }
      }
      has_lent |= is_direct;
    }
    if (route.way == TO_SELF) return;
    team.sync();
    const Message& last = messages[route.messages - 1];
    for (u32 index = place + team.thread * route.teams; index < route.queues; index += team.threads * route.teams) {
      Queue queue{state, route.link, index};
      u32 sequence = queue.counters().messages += route.messages;
      if (route.way == SENDS && (has_lent || route.link.proxied)) queue.drain({sequence, last.shape, last.count});
    }
  }
};

}  // namespace messages

ENTRY(ccl_send_receive, Messages, MAX_THREADS) {
  __shared__ messages::Errand errands[MAX_THREADS / WARP];
  Team team(p.team_threads);
  u32 number = team.index * gridDim.x + blockIdx.x;
  const Route* routes = items_at<Route>(p.program, 0);
  await_predecessor();
  bool failed = __ldcg(&p.receipt.state->failed);
  // Routes are in the order of their teams, so a warp finds its own by counting.
  u32 found = 0;
  for (u32 first = 0; first == found && first < p.routes; first += WARP) {
    u32 index = first + threadIdx.x % WARP;
    found += __popc(__ballot_sync(~0u, index < p.routes && routes[index].first_team + routes[index].teams <= number));
  }
  if (!__syncthreads_or(failed) && found < p.routes) {
    const Route& route = routes[found];
    messages::Courier courier{p.receipt.state, route, team, number - route.first_team, errands[team.index]};
    courier.run(items_at<Message>(p.program, p.routes * sizeof(Route)) + route.first_message);
  }
  __syncthreads();
  hand_in(p.receipt);
}

// Puts its arguments in device memory, in stream order and also from a graph.
ENTRY(ccl_upload, Upload, MAX_THREADS) {
  await_predecessor();
  for (u32 word = threadIdx.x; word < p.words; word += blockDim.x) p.target[word] = p.data[word];
}
