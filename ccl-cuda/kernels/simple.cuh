// The Simple protocol: large collectives within one P2P domain, in one shot or two.
//
// Each team is a pipeline of its own, with the same team of every other rank. In one round it sends
// a chunk, reduces the chunk before and collects the one before that; then the teams pass one barrier.
// Its staging is two sets of slots, used alternately and small enough to stay in the L2 cache. In a
// rank's symmetric buffer, slot j receives from rank j, and the rank's own slot is an outbox that all read.
//
// If every rank's handshake offers its input, nothing is sent: ranks read each other's inputs. If
// all offer their outputs too, nothing is collected either, and the only barrier is at the end.
#pragma once

#include "launch.cuh"
#include "move.cuh"
#include "registers.cuh"
#include "spans.cuh"
#include "team.cuh"

namespace simple {

// The parts of a round. In a group, each may be at a chunk of another call.
enum Phase : u32 {
  // Reduces or copies this rank's own span.
  OWN,
  // These three have a task for each peer. What is sent in an exchange is received, and results are collected.
  SEND,
  RECEIVE,
  COLLECT,
  PHASES
};

// One phase of one round.
struct Tasks {
  // The one task's operands, or two for each task.
  BufferRef refs[2 * FUSED_RANKS];
  Operator how;
  Move move;
  // The tiles of each task, and of all.
  u32 task_tiles;
  u32 tiles;
  u32 bytes[FUSED_RANKS];
  // Where the chunk starts in the spans, where the longest ends, and where each task's does.
  u64 at, longest;
  u64 ends[FUSED_RANKS];
  u32 count;
};

// The access that all ranks' handshakes allow, and the addresses of their buffers.
struct NegotiatedAccess {
  Offer offers[FUSED_RANKS];
  const u32* failed_peer;
  Access access;
};

INLINE bool is_pipelined(Pattern pattern, Access access) { return access == PRIVATE || (access == READABLE && pattern == TWO_SHOTS); }

// A team's part in a launch. All but `team` and `epoch` is in constant or shared memory.
template <class Calls>
struct Pipeline {
  const Domain& domain;
  const Calls& calls;
  const Chunking& chunking;
  const NegotiatedAccess& negotiated;
  Launch& launch;
  Team team;
  // How many barriers it has ever passed.
  u32 epoch;

  // Runs all rounds, and `after_first` after the first. Both say whether all is well. `others` are the
  // caller's variables, which would take registers from the data loop.
  template <class Step, class... Others>
  INLINE bool run(bool ok, Step after_first, Others&... others) {
    __shared__ Tasks all_tasks[SIMPLE_TEAMS * PHASES];
#pragma unroll 1
    for (u32 round = 0;; round++) {
      bool has_barrier = round > 0 && pipelined();
      epoch += has_barrier;
      // The first warps are at the barrier meanwhile.
      static_assert(FUSED_RANKS <= PHASES * WARP && 2 * PHASES * WARP <= MAX_THREADS / SIMPLE_TEAMS);
      u32 phase = team.warp() - PHASES;
      Tasks* tasks = all_tasks + team.index * PHASES;
      if (phase < PHASES && !(round > 0 && advance(tasks[phase]))) list(Phase(phase), round, tasks[phase]);
      if (has_barrier) ok = peer_barrier() && ok;
      if (!(ok = team.all(ok))) break;
      with_saved([&]() INLINE_LAMBDA { execute(all_tasks); }, team, round, epoch, launch.sequence, launch.failed, others...);
      if (round == 0) ok = after_first();
      team.sync();
      u32 lag = chunking.pattern == ONE_SHOT ? lag_of(OWN) : lag_of(COLLECT);
      if (chunk_number(0) >= chunking.chunks || (round >= lag && chunk_number(round + 1 - lag) >= chunking.chunks)) break;
    }
    if (ok && !pipelined()) epoch++, ok = peer_barrier();
    if (team.thread() == 0) launch.state()->epoch[index()] = epoch;
    return ok;
  }

 private:
  INLINE bool pipelined() const { return is_pipelined(chunking.pattern, negotiated.access); }
  INLINE u32 index() const { return team.index * domain.max_blocks + blockIdx.x; }
  INLINE u32 chunk_number(u32 turn) const { return (turn * chunking.teams + team.index) * chunking.blocks + blockIdx.x; }

  // How many rounds after its sending a chunk gets to `phase`.
  INLINE u32 lag_of(Phase phase) const {
    u32 own = negotiated.access == PRIVATE && chunking.pattern >= ONE_SHOT;
    return phase == OWN ? own : phase == SEND || !pipelined() ? 0 : phase == RECEIVE ? 1 : own + 1;
  }

  // Each rank starts at a different peer.
  INLINE u32 peer_of(u32 distance) const { return domain.rank + distance - (domain.rank + distance >= domain.ranks ? domain.ranks : 0); }

  // What is written in one epoch is read in the next. The flag is the way to the next epoch's slot.
  INLINE BufferRef slot(u32 owner, u32 slot, u32 written) const {
    u32 offset = ((index() * 2 + written % 2) * domain.ranks + slot) * domain.slot_bytes;
    u32 set_bytes = domain.ranks * domain.slot_bytes;
    return {domain.staging + owner * domain.rank_stride + offset, false, false, true, written % 2 ? -set_bytes : set_bytes};
  }

  // Calls `describe` with each distance to a rank, a thread each, and then `keep` with the place
  // of each that it has accepted. Gives their number.
  template <class Describe, class Keep>
  INLINE u32 each_distance(Describe describe, Keep keep) const {
    u32 kept = 0, lane = opaque(threadIdx.x) % WARP;
#pragma unroll 1
    for (u32 first = 0; first < domain.ranks; first += WARP) {
      bool is_kept = first + lane < domain.ranks && describe(first + lane);
      u32 all = __ballot_sync(~0u, is_kept);
      if (is_kept) keep(kept + __popc(all & (1u << lane) - 1));
      kept += __popc(all);
    }
    return kept;
  }

  // Moves the tasks on to the team's next chunk, unless that is not of the same call. Listing them afresh
  // would fill much of the instruction cache in every round.
  INLINE bool advance(Tasks& tasks) const {
    u32 lane = opaque(threadIdx.x) % WARP, stride = chunking.teams * chunking.blocks * chunking.chunk_bytes;
    u64 at = tasks.at + stride;
    if (at >= tasks.longest) return false;
#pragma unroll 1
    for (u32 k = lane; k < tasks.count * (tasks.move.sources + tasks.move.destinations); k += WARP) {
      BufferRef& ref = tasks.refs[k];
      ref.data += int(ref.flag ? ref.flag : stride), ref.flag = -ref.flag;
      if (k < tasks.count) tasks.bytes[k] = remaining(tasks.ends[k], at, chunking.chunk_bytes);
    }
    __syncwarp();
    if (lane == 0) tasks.at = at;
    return true;
  }

  // One warp lists the tasks of `phase`.
  INLINE void list(Phase phase, u32 round, Tasks& tasks) const {
    u32 lag = lag_of(phase), number = chunk_number(round - lag), count = 0;
    bool is_first_lane = threadIdx.x % WARP == 0;
    __syncwarp();
    if (round < lag || number >= chunking.chunks) {
      if (is_first_lane) tasks.tiles = 0, tasks.at = tasks.longest = 0;
      return;
    }
    auto chunk = calls.template chunk<u64>(number);
    const Work& work = chunk.work;
    u64 at = u64(chunk.number) * chunking.chunk_bytes;
    Move move{1, 1, phase != SEND || work.arithmetic.op != PREMULSUM, true};
    if (phase == OWN) count = list_own(chunk, at, tasks, move);
    else if (has_phase(phase, work.routing.pattern)) count = list_copies(phase, chunk, at, tasks);
    u32 tile = tile_bytes(move), tiles = remaining(work.longest, at, chunking.chunk_bytes) + tile - 1 >> __ffs(tile) - 1;
    if (!is_first_lane) return;
    tasks.move = move, tasks.task_tiles = tiles, tasks.tiles = count * tiles, tasks.count = count, tasks.at = at, tasks.longest = work.longest;
    if (!move.copies) tasks.how = Operator::of(work.arithmetic, move.sources < width_of(move.sources) || move.sources > TILE_SLOTS);
  }

  INLINE void set_end(Tasks& tasks, u32 task, u64 at, u64 end) const {
    tasks.ends[task] = end, tasks.bytes[task] = remaining(end, at, chunking.chunk_bytes);
  }

  INLINE bool has_phase(Phase phase, Pattern pattern) const {
    if (phase == SEND) return negotiated.access == PRIVATE && pattern != REPLICATE;
    if (phase == RECEIVE) return pattern == EXCHANGE;
    return negotiated.access != WRITABLE && (pattern == REPLICATE || pattern == TWO_SHOTS);
  }

  template <class Chunk>
  INLINE u32 list_copies(Phase phase, const Chunk& chunk, u64 at, Tasks& tasks) const {
    BufferRef from{}, to{};
    u64 end = 0;
    auto describe = [&](u32 distance) {
      u32 peer = peer_of(distance);
      Span span = phase == SEND ? chunk.sends().of(peer) : chunk.receives().of(peer);
      from = to = {span.data + at, true, true, true};
      if (phase == SEND) to = slot(peer, domain.rank, epoch);
      else if (pipelined()) from = slot(phase == RECEIVE ? domain.rank : peer, peer, epoch - 1);
      else from = {negotiated.offers[peer].source + at, phase == RECEIVE};
      return end = span.bytes, distance > 0 && at < end;
    };
    return each_distance(describe, [&](u32 task) { tasks.refs[2 * task] = from, tasks.refs[2 * task + 1] = to, set_end(tasks, task, at, end); });
  }

  template <class Chunk>
  INLINE u32 list_own(const Chunk& chunk, u64 at, Tasks& tasks, Move& move) const {
    Routing routing = chunk.work.routing;
    Access access = negotiated.access;
    Span input = chunk.sends().of(domain.rank), output = chunk.receives().of(domain.rank);
    bool reduces = routing.contributor == EVERY_RANK, contributes = selects(routing.contributor, domain.rank);
    u32 sources = reduces ? domain.ranks : 1;
#pragma unroll 1
    for (u32 k = opaque(threadIdx.x) % WARP; k < sources; k += WARP) {
      u32 rank = reduces ? k : routing.contributor;
      // Peers soon read a replicated input too, so it should stay in the cache.
      if (rank == domain.rank) tasks.refs[k] = {input.data + at, access != READABLE || routing.pattern != REPLICATE, true, true};
      else if (access == PRIVATE) tasks.refs[k] = slot(domain.rank, rank, epoch - 1);
      else tasks.refs[k] = {negotiated.offers[rank].source + at, true, false, true};
    }

    BufferRef to{};
    auto describe = [&](u32 distance) {
      u32 peer = peer_of(distance);
      if (distance == 0) return to = {output.data + at, true}, output.bytes && (reduces || !contributes || input.data != output.data);
      if (access == WRITABLE) return to = {negotiated.offers[peer].target + at, true}, selects(routing.receiver, peer);
      to = slot(domain.rank, domain.rank, epoch);
      return distance == 1 && pipelined() && routing.receiver != NO_RANK && routing.receiver != domain.rank;
    };
    u32 destinations = each_distance(describe, [&](u32 k) { tasks.refs[sources + k] = to; });
    move = {u16(sources), u16(destinations), !reduces, true};
    if (threadIdx.x % WARP == 0) set_end(tasks, 0, at, contributes ? input.bytes : output.bytes);
    return destinations > 0;
  }

  // Distributes the tiles of all phases over the team's warps. `index` counts the phases of all teams.
  INLINE void execute(const Tasks* all_tasks) const {
#pragma unroll 1
    for (u32 index = team.index * PHASES, tile = team.warp();;) {
      const Tasks& listed = all_tasks[opaque(index)];
      if (tile >= listed.tiles) {
        tile -= listed.tiles;
        if (++index % PHASES == 0) break;
        continue;
      }
      u32 task = tile / listed.task_tiles, most = tile_bytes(listed.move);
      u32 offset = (tile - task * listed.task_tiles) * most, bytes = listed.bytes[task];
      tile += MAX_THREADS / WARP >> chunking.teams - 1;
      auto move = [&]() INLINE_LAMBDA {
        move_tile<FUSED_RANKS>(listed.how, listed.move, listed.refs + 2 * task, offset, min(most, bytes - offset));
      };
      if (offset < bytes) with_saved(move, index, tile);
    }
  }

  // Tells each peer that the team has reached its epoch, and waits until the peer's team has too.
  INLINE bool peer_barrier() const {
    u32 peer = team.thread(), failed_rank = 0;
    bool is_peer = peer < domain.ranks && peer != domain.rank;
    char* epochs = domain.epochs + index() * BARRIER_BYTES;
    if (is_peer) {
      // What was read from a rank that has failed must not count as done. The fence hides this load.
      if (negotiated.access != PRIVATE) failed_rank = load_relaxed(negotiated.failed_peer);
      // A team that has only read needs no fence, since its loads have all returned.
      if (negotiated.access == WRITABLE || pipelined()) fence();
      if (!failed_rank) store_relaxed(epochs + peer * domain.rank_stride + domain.rank * sizeof(u32), epoch);
    }
    __syncwarp();
    if (!is_peer) return true;
    if (failed_rank) return check_peer_buffers(launch.state(), launch.signature());
    const char* theirs = epochs + domain.rank * domain.rank_stride + peer * sizeof(u32);
    return await(launch.state(), launch.signature(), [&] { return int(load_acquire(theirs) - epoch) >= 0 ? NOBODY : peer; });
  }
};

// The barriers that each team of this block has passed.
struct Epochs {
  static_assert(SIMPLE_TEAMS == 2);
  u32 first, second;

  INLINE Epochs(const Domain& domain, const State* state)
      : first(__ldcg(&state->epoch[blockIdx.x])), second(__ldcg(&state->epoch[domain.max_blocks + blockIdx.x])) {}

  template <class Calls>
  INLINE Pipeline<Calls> pipeline(const Domain& domain, const Calls& calls, const Chunking& chunking, const NegotiatedAccess& negotiated,
                                  Launch& launch) const {
    constexpr u32 WARPS = MAX_THREADS / WARP;
    Team team = Team::between(1 | (chunking.teams - 1) << WARPS / 2 | 1 << WARPS);
    return {domain, calls, chunking, negotiated, launch, team, team.index ? second : first};
  }
};

// Memory is idle during the handshake, so the warps fetch the start of the block's part of each span.
// More than this much would only push other lines out of the cache.
INLINE void prefetch_input(const Simple& s) {
  constexpr u32 BLOCK_BYTES = 32 << 10, LINE = 128;
  const Fused& p = s.fused;
  u32 chunk_bytes = (is_pipelined(p.chunking.pattern, s.offers.access) ? p.chunking : s.direct).chunk_bytes;
  u64 start = u64(blockIdx.x) * chunk_bytes;
  // The first warp is busy with the completion record, and the last with the handshake.
  u32 warps = MAX_THREADS / WARP - 2, spans = p.work.routing.divided_sides >> INPUT & 1 ? p.domain.ranks : 1;
  if (threadIdx.x / WARP - 1 >= warps) return;
  for (u32 peer = threadIdx.x / WARP - 1; peer < spans; peer += warps) {
    Span span = OneCall{p}.chunk<u64>(0).sends().of(peer);
    u32 bytes = remaining(span.bytes, start, min(chunk_bytes, BLOCK_BYTES / p.domain.ranks));
    for (u32 at = threadIdx.x % WARP * LINE; at < bytes; at += WARP * LINE) prefetch(span.data + start + at);
  }
}

// A rank that offers nothing knows the outcome, and starts without waiting for handshakes.
INLINE bool negotiate_access(const Simple& s, const Launch& launch, NegotiatedAccess& negotiated, Chunking& chunking) {
  bool ok = !launch.failed;
  if (Launch::in_last_warp()) {
    Access access = s.offers.access;
    const u32* failed_peer = access == PRIVATE ? nullptr : launch.state()->failed_peer;
    if (access != PRIVATE) ok = launch.take_offers(access, negotiated.offers, failed_peer);
    access = __all_sync(~0u, access == WRITABLE) ? WRITABLE : __all_sync(~0u, access >= READABLE) ? READABLE : PRIVATE;
    if (threadIdx.x % WARP == 0) {
      negotiated.failed_peer = failed_peer, negotiated.access = access;
      chunking = is_pipelined(s.direct.pattern, access) ? s.fused.chunking : s.direct;
    }
  }
  return !__syncthreads_or(!ok);
}

}  // namespace simple

ENTRY(ccl_simple, Simple, MAX_THREADS) {
  using namespace simple;
  __shared__ NegotiatedAccess negotiated;
  __shared__ Chunking chunking;
  Launch launch(p.fused.call);
  Epochs epochs(p.fused.domain, launch.state());
  launch.send_handshake(&p.offers);
  if (!launch.failed) prefetch_input(p);
  bool ok = negotiate_access(p, launch, negotiated, chunking);
  OneCall call{p.fused};
  auto check = [&] { return p.offers.access != PRIVATE || launch.check_handshakes(); };
  ok = epochs.pipeline(p.fused.domain, call, chunking, negotiated, launch).run(ok, check);
  if (ok && negotiated.access != PRIVATE && blockIdx.x == 0 && threadIdx.x == WARP) {
    atomicAdd(&launch.state()->direct_reads, 1);
    if (negotiated.access == WRITABLE) atomicAdd(&launch.state()->direct_writes, 1);
  }
  launch.finish();
}
