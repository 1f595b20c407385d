// Sends and receives. Each route, which is one direction to one peer, has teams of its own, so
// routes never wait for each other.
//
// Chunk i of a message belongs to queue i % queues of its link. So the two ends need not agree on
// how many teams work on it. Within a P2P domain the slots hold only headers, and a chunk travels
//
// - as LL lines, if the message is small, which takes no fence;
// - not at all, if the receiver has the sender's buffer mapped: each queue carries one header with
//   the address, and the receiver fetches that queue's chunks itself;
// - or through the queue's bulk buffers, which are few so that they stay in the L2 cache.
#pragma once

#include "launch.cuh"
#include "move.cuh"
#include "program.cuh"
#include "queue.cuh"
#include "remote_messages.cuh"
#include "team.cuh"
#include "words.cuh"

namespace messages {

constexpr u32 LINES_BYTES = 2 * LL_CHUNK_BYTES;
// Where a header's slot has the address of a buffer.
constexpr u32 ADDRESS_AT = 64;

// What a team's first thread tells the others.
struct ChunkWork {
  BufferRef refs[2];
  QueueCounters counters;
  bool is_direct;
  Cursor cursor;
};

struct RouteWorker {
  State* state;
  Route route;
  Team team;
  u32 team_in_route;
  ChunkWork& work;

  INLINE u64 round_bytes(const Message& message) const { return u64(route.queues) * message.chunk_bytes; }

  // The ring has all headers, then the lines of the first queues, then the bulk buffers.
  INLINE char* lines(u32 queue, u32 slot) const {
    u32 depth = route.link.depth;
    return route.link.ring + route.queues * depth * HEADER_BYTES + (queue * depth + (slot & (depth - 1))) * LINES_BYTES;
  }

  INLINE char* payload(const Queue& queue, u32 slot) const {
    char* bulk = lines(min(u32(route.queues), LL_QUEUES), 0);
    return bulk + u64(queue.index * BULK_DEPTH + slot % BULK_DEPTH) * route.bulk_bytes;
  }

  INLINE bool reserve(const Queue& queue, const Header& header, bool needs_bulk) const {
    if (!queue.reserve(header, needs_bulk ? BULK_DEPTH : route.link.depth)) return false;
    u32 slot = work.counters.slots;
    if (queue.index < LL_QUEUES && slot % SCRUB_PERIOD >= SCRUB_PERIOD - route.link.depth) {
#pragma unroll 1
      for (u32 at = 0; at < LINES_BYTES; at += sizeof(Line)) Line{}.write(lines(queue.index, slot) + at);
      fence();
    }
    return true;
  }

  // Reserves or receives the slot for the chunk that starts at `at`.
  INLINE bool prepare(const Message& message, const Queue& queue, Header& header, u64 at) const {
    u32 slot = work.counters.slots;
    BufferRef own{message.data + at, true};
    if (!(route.direction == SENDS ? reserve(queue, header, !message.other) : queue.receive(header))) return false;
    if (route.direction == SENDS) {
      if (message.other) header.access = READABLE, store(queue.slot(slot) + ADDRESS_AT, reinterpret_cast<u64>(message.other));
      work.refs[0] = own, work.refs[1] = {payload(queue, slot)};
    } else {
      work.refs[0] = {payload(queue, slot)}, work.refs[1] = own;
      if (header.access) work.refs[0] = {reinterpret_cast<char*>(load<u64>(queue.slot(slot) + ADDRESS_AT)) + at, true};
      if (header.access && at == 0) atomicAdd(&state->direct_receives, 1);
    }
    work.is_direct = header.access;
    return true;
  }

  // Copies one chunk, or all that are left of this queue's.
  INLINE void copy(const Message& message, u64 at, bool all) const {
    constexpr Move COPY{1, 1, true};
    u32 tile = tile_bytes(COPY);
    u64 round_start = 0;
    do {
      u32 bytes = remaining(message.bytes, at + round_start, message.chunk_bytes);
#pragma unroll 1
      for (u32 offset = team.warp() * tile; offset < bytes; offset += team.warps() * tile) {
        copy_tile(COPY, work.refs, round_start + offset, min(tile, bytes - offset));
      }
      round_start += round_bytes(message);
    } while (all && at + round_start < message.bytes);
  }

  INLINE bool transfer(const Message& message, const Queue& queue, Header header, u64 at, bool& is_direct) const {
    bool ok = true;
    if (team.thread() == 0 && route.direction == TO_SELF) {
      work = {{{message.data + at, true}, {message.other + at, true}}, {}, true};
    } else if (team.thread() == 0) {
      work.counters = queue.counters();
      header.signature.sequence += work.counters.messages;
      ok = prepare(message, queue, header, at);
    }
    if (!team.all(ok)) return false;
    is_direct = work.is_direct;
    if (!is_direct || route.direction != SENDS) copy(message, at, is_direct);
    team.sync();
    if (team.thread() == 0 && route.direction == SENDS) queue.send(header);
    if (team.thread() == 0 && route.direction == RECEIVES && (!is_direct || check_peer_buffers(state, header.signature))) {
      queue.release();
    }
    return true;
  }

  INLINE bool transfer_ll(Span chunk, const Queue& queue, Header header) const {
    bool sends = route.direction == SENDS, ok = true;
    u32 first = team.thread() * WORD, stride = team.threads * WORD;
    u64 ahead = sends && covers(chunk, first) ? load_word(chunk, first) : 0;
    if (team.thread() == 0) {
      work.counters = queue.counters();
      Header named = header;
      named.signature.sequence += work.counters.messages;
      if (sends) ok = reserve(queue, named, false);
    }
    if (!team.all(ok)) return false;
    u32 slot = work.counters.slots, flag = flag_of(slot);
    header.signature.sequence += work.counters.messages;
    // The last thread is the likeliest to have no data.
    if (team.thread() == team.threads - 1) {
      if (sends) header.write(queue.slot(slot), slot + 1);
      else ok = header.expect(state, queue.slot(slot), slot + 1, route.link.peer);
    }
#pragma unroll 1
    for (u32 at = first; ok && covers(chunk, at); at += stride) {
      char* line_at = lines(queue.index, slot) + 2 * at;
      if (sends) {
        u64 word = ahead;
        if (covers(chunk, at + stride)) ahead = load_word(chunk, at + stride);
        Line::of(word, flag).write(line_at);
      } else {
        Line line;
        ok = await(state, header.signature, [&] { return (line = Line::read(line_at)).has(flag) ? NOBODY : route.link.peer; });
        store_word(chunk, at, line.payload());
      }
    }
    if (!team.all(ok)) return false;
    if (team.thread() == 0 && sends) queue.counters().slots = slot + 1;
    if (team.thread() == 0 && !sends) queue.release();
    return true;
  }

  INLINE void run(const Message* messages) const {
    bool has_direct = false;
    for (u32 number = 0; number < route.messages; number++) {
      const Message& message = messages[number];
      bool is_ll = message.is_ll, is_direct = false;
      // Even an empty message has a first chunk, so that it is matched.
      u64 end = max(message.bytes, 1ull);
      for (u64 round_start = 0; round_start < end && !is_direct; round_start += round_bytes(message)) {
        for (u32 index = team_in_route; index < route.queues; index += route.teams) {
          u64 at = round_start + u64(index) * message.chunk_bytes;
          if (at >= end) break;
          Queue queue{state, route.link, index};
          Header header{{number + 1, message.shape, message.count}, remaining(message.bytes, at, message.chunk_bytes)};
          bool ok = is_ll ? transfer_ll({message.data + at, header.bytes}, queue, header)
                          : transfer(message, queue, header, at, is_direct);
          if (!ok) return;
        }
      }
      has_direct |= is_direct;
    }
    if (route.direction == TO_SELF) return;
    team.sync();
    const Message& last = messages[route.messages - 1];
    for (u32 index = team_in_route + team.thread() * route.teams; index < route.queues; index += team.threads * route.teams) {
      Queue queue{state, route.link, index};
      if (route.direction == SENDS && has_direct) {
        queue.drain({queue.counters().messages + route.messages, last.shape, last.count});
      }
      atomicAdd(&queue.counters().messages, route.messages);
    }
  }
};

template <class Arguments>
INLINE void run_routes(const Arguments& p) {
  __shared__ ChunkWork work[MAX_THREADS / WARP];
  Tables tables(p.program);
  Reporter::begin(p.completion);
  bool failed = __syncthreads_or(__ldcg(&p.completion.state->failed));
  Team team = Team::of(p.team_threads);
  u32 number = team.index * gridDim.x + blockIdx.x;
  // Routes are in the order of their teams, so a warp finds its own by counting.
  const Route* routes = tables.at<Route>(0);
  u32 found = 0;
  for (u32 first = 0; first == found && first < p.routes; first += WARP) {
    u32 index = first + threadIdx.x % WARP;
    found += __popc(__ballot_sync(~0u, index < p.routes && routes[index].first_team + routes[index].teams <= number));
  }
  if (!failed && found < p.routes) {
    const Route& route = routes[found];
    const Message* messages = tables.at<Message>(p.routes * sizeof(Route)) + route.first_message;
    ChunkWork& own = work[team.index];
    launch_facts().sends[threadIdx.x / WARP] = route.direction == SENDS;
    if (route.link.flags & PROXIED) RemoteWorker{p.completion.state, route, team, own.cursor, own.refs}.run(messages);
    else RouteWorker{p.completion.state, route, team, number - route.first_team, own}.run(messages);
  }
  __syncthreads();
  timing::Timer::end(p.completion, MESSAGES);
  Reporter::end(p.completion);
}

}  // namespace messages

ENTRY(ccl_send_receive, Messages, MAX_THREADS) { messages::run_routes(p); }
ENTRY(ccl_send_receive_few, FewMessages, MAX_THREADS) { messages::run_routes(p); }

// Puts its arguments in device memory, in stream order and also from a graph.
ENTRY(ccl_upload, Upload, MAX_THREADS) {
  await_predecessor();
  for (u32 word = threadIdx.x; word < p.words; word += blockDim.x) p.target[word] = p.data[word];
}
