// The Simple kernel: large collectives within one P2P domain, in one shot or two.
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
#include "team.cuh"

namespace simple {

// With n ranks, task 0 handles this rank's own span, tasks 1 to n - 1 send, and the rest collect.
constexpr u32 TASKS = 2 * FUSED_RANKS;

// What a team does in one round.
struct WorkDescriptor {
  BufferRef own[2 * FUSED_RANKS];
  BufferRef others[TASKS][2];
  Move moves[TASKS];
  u32 bytes[TASKS];
  // Each task's first tile. The last task is empty.
  u32 starts[TASKS];
  bool last;
};

// The access that all ranks' handshakes allow, and the addresses of their buffers.
struct NegotiatedAccess {
  Offer offers[FUSED_RANKS];
  const u32* failed_peer;
  Access access;
};

INLINE bool is_pipelined(const Fused& p, Access access) {
  return access == PRIVATE || (access == READABLE && p.pattern == TWO_SHOTS);
}

INLINE u32 teams_of(const Simple& s, Access access) { return is_pipelined(s.fused, access) ? u32(s.teams) : 1; }

INLINE u32 pipeline_of(const Simple& s, u32 team) { return team * s.max_blocks + blockIdx.x; }

// One warp writes the work descriptor. Lanes 0 to 15 write a task each, and the rest task 0's operands.
class WorkBuilder {
  const Simple& s;
  const Fused& p;
  const NegotiatedAccess& negotiated;
  u32 team, round, epoch;
  u32 ranks, contributors;
  bool pipelined;
  u32 chunk_bytes;

 public:
  INLINE WorkBuilder(const Simple& s, const NegotiatedAccess& negotiated, u32 team, u32 round, u32 epoch)
      : s(s), p(s.fused), negotiated(negotiated), team(opaque(team)), round(round), epoch(epoch),
        ranks(p.call.arithmetic.ranks), contributors(__popc(p.contributors)), pipelined(is_pipelined(p, negotiated.access)),
        chunk_bytes(pipelined ? s.chunk_bytes : s.direct_chunk_bytes) {}

  INLINE void write(WorkDescriptor& work) const {
    u32 index = opaque(threadIdx.x) % WARP, bytes = 0;
    Move move{1, 1, true, true};
    if (index == 0) {
      move = {u16(contributors), u16(ranks), contributors == 1, true};
      bytes = remaining(own_bytes(), position(own_lag()), chunk_bytes);
    } else if (index < ranks) {
      move.copies = p.call.arithmetic.op != PREMULSUM;
      bytes = send(peer_of(index), work.others[index]);
    } else if (index < 2 * ranks - 1) {
      bytes = collect(peer_of(index - ranks + 1), work.others[index]);
    } else if (index >= TASKS && index - TASKS < contributors) {
      work.own[index - TASKS] = source(__ffs(p.contributors) - 1 + index - TASKS);
    } else if (index >= TASKS && index - TASKS < contributors + ranks) {
      work.own[index - TASKS] = destination(index - TASKS - contributors);
    }

    u32 tile = tile_bytes(move), tiles = (bytes + tile - 1) >> (__ffs(tile) - 1), end = tiles;
#pragma unroll
    for (u32 distance = 1; distance < TASKS; distance *= 2) {
      u32 before = __shfl_up_sync(~0u, end, distance);
      if (index >= distance) end += before;
    }
    if (index < TASKS) work.moves[index] = move, work.bytes[index] = bytes, work.starts[index] = end - tiles;
    if (index == 0) {
      u32 lag = p.pattern == ONE_SHOT ? own_lag() : collect_lag();
      bool idle = round == 0 && position(0) >= p.longest;
      work.last = idle || (round >= lag && chunk_start(round + 1 - lag) >= p.longest);
    }
  }

 private:
  // Each rank starts at a different peer.
  INLINE u32 peer_of(u32 distance) const { return p.rank + distance - (p.rank + distance >= ranks ? ranks : 0); }

  // How many rounds after its sending a chunk is reduced, and collected.
  INLINE u32 own_lag() const { return negotiated.access == PRIVATE && p.pattern >= ONE_SHOT; }
  INLINE u32 collect_lag() const { return pipelined ? own_lag() + 1 : 0; }

  INLINE u64 chunk_start(u32 number) const {
    return (u64(number) * (teams_of(s, negotiated.access) * gridDim.x) + team * gridDim.x + blockIdx.x) * chunk_bytes;
  }

  INLINE u64 position(u32 lag) const { return round < lag ? ~0ull : chunk_start(round - lag); }

  // What is written in one epoch is read in the next.
  INLINE BufferRef slot(u32 owner, u32 slot, u32 written) const {
    u32 offset = ((pipeline_of(s, team) * 2 + written % 2) * ranks + slot) * p.slot_bytes;
    return {p.region + owner * p.rank_stride + offset, false, false, true};
  }

  INLINE bool is_in_place() const { return contributors == 1 && p.send[p.rank].data == p.receive[p.rank].data; }

  INLINE u64 own_bytes() const {
    if (p.pattern == TWO_SHOTS && p.receive[p.rank].data) return p.receive[p.rank].bytes;
    bool serves_peers = p.pattern == REPLICATE && negotiated.access != READABLE;
    return is_in_place() && !serves_peers ? 0 : p.send[p.rank].bytes;
  }

  INLINE BufferRef source(u32 rank) const {
    u64 at = position(own_lag());
    // Peers soon read a replicated input too, so it should stay in the cache.
    if (rank == p.rank) return {p.send[rank].data + at, negotiated.access != READABLE || p.pattern != REPLICATE, true, true};
    if (negotiated.access == PRIVATE) return slot(p.rank, rank, epoch - 1);
    return {negotiated.offers[rank].source + at, true, false, true};
  }

  INLINE BufferRef destination(u32 rank) const {
    u64 at = position(own_lag());
    char* output = p.receive[rank].data;
    if (rank == p.rank) return {output && !is_in_place() ? output + at : nullptr, true};
    if (negotiated.access == WRITABLE) return {p.receivers >> rank & 1 ? negotiated.offers[rank].target + at : nullptr, true};
    return pipelined && p.receivers && rank == peer_of(1) ? slot(p.rank, p.rank, epoch) : BufferRef{};
  }

  INLINE u32 send(u32 peer, BufferRef* refs) const {
    if (negotiated.access != PRIVATE || p.pattern == REPLICATE) return 0;
    u64 at = position(0);
    refs[0] = {p.send[peer].data + at, true, true, true};
    refs[1] = slot(peer, p.rank, epoch);
    return remaining(p.send[peer].bytes, at, chunk_bytes);
  }

  INLINE u32 collect(u32 peer, BufferRef* refs) const {
    if (negotiated.access == WRITABLE) return 0;
    u64 at = position(collect_lag());
    if (pipelined) refs[0] = slot(p.pattern == EXCHANGE ? p.rank : peer, peer, epoch - 1);
    else refs[0] = {negotiated.offers[peer].source + at, p.pattern != REPLICATE};
    refs[1] = {p.receive[peer].data + at, true};
    return remaining(p.receive[peer].bytes, at, chunk_bytes);
  }
};

// Distributes the descriptor's tiles over the team's warps.
INLINE void execute(const Arithmetic& how, const WorkDescriptor& work, const Team& team) {
#pragma unroll 1
  for (u32 tile = team.warp();; tile += team.warps()) {
    u32 lane = threadIdx.x % WARP;
    u32 index = __popc(__ballot_sync(~0u, lane < TASKS && work.starts[lane % TASKS] <= tile)) - 1;
    if (index == TASKS - 1) return;
    Move move = work.moves[index];
    u32 offset = (tile - work.starts[index]) * tile_bytes(move);
    u32 bytes = min(tile_bytes(move), work.bytes[index] - offset);
    move_tile<true>(how, move, index ? work.others[index] : work.own, offset, bytes);
  }
}

// Tells each peer that the team has reached `epoch`, and waits until the peer's team has too.
INLINE bool peer_barrier(const Simple& s, const Launch& launch, const NegotiatedAccess& negotiated, const Team& team, u32 epoch) {
  const Fused& p = s.fused;
  u32 peer = opaque(team.thread);
  if (peer >= p.call.arithmetic.ranks || peer == p.rank) return true;
  // What was read from a rank that has failed must not count as done. The fence hides this load.
  u32 failed_rank = negotiated.access == PRIVATE ? 0 : load_relaxed(negotiated.failed_peer);
  // A team that has only read needs no fence, since its loads have all returned.
  if (negotiated.access == WRITABLE || is_pipelined(p, negotiated.access)) fence();
  if (failed_rank) return check_peer_buffers(launch.state(), launch.signature());
  char* epochs = s.epochs + pipeline_of(s, team.index) * BARRIER_BYTES;
  store_relaxed(epochs + peer * p.rank_stride + p.rank * sizeof(u32), epoch);
  const char* theirs = epochs + p.rank * p.rank_stride + peer * sizeof(u32);
  return await(launch.state(), launch.signature(), [&] { return int(load_acquire(theirs) - epoch) >= 0 ? NOBODY : peer; });
}

// Memory is idle during the handshake, so a warp for each span fetches the start of the block's input.
// More than this much would only push other lines out of the cache.
INLINE void prefetch_input(const Simple& s) {
  constexpr u32 BLOCK_BYTES = 32 << 10, LINE = 128;
  const Fused& p = s.fused;
  // The first two warps are busy with the completion record and the work descriptor.
  u32 peer = threadIdx.x / WARP - 2, ranks = p.call.arithmetic.ranks;
  if (peer >= ranks || (peer > 0 && p.send[peer].data == p.send[peer - 1].data)) return;
  u32 chunk_bytes = is_pipelined(p, s.access) ? s.chunk_bytes : s.direct_chunk_bytes;
  u64 start = u64(blockIdx.x) * chunk_bytes;
  u32 bytes = remaining(p.send[peer].bytes, start, min(chunk_bytes, BLOCK_BYTES / ranks));
  for (u32 at = threadIdx.x % WARP * LINE; at < bytes; at += WARP * LINE) prefetch(p.send[peer].data + start + at);
}

// A rank that offers nothing knows the outcome, and starts without waiting for handshakes.
INLINE bool negotiate_access(const Simple& s, const Launch& launch, NegotiatedAccess& negotiated) {
  bool ok = !launch.failed;
  if (Launch::in_last_warp()) {
    Access access = s.access;
    const u32* failed_peer = access == PRIVATE ? nullptr : launch.state()->failed_peer;
    u32 lane = threadIdx.x % WARP;
    if (ok && access != PRIVATE && lane < s.fused.call.local_peers) ok = launch.take_offer(access, negotiated.offers, failed_peer);
    bool readable = __all_sync(~0u, access >= READABLE), writable = __all_sync(~0u, access == WRITABLE);
    if (lane == 0) negotiated.failed_peer = failed_peer;
    if (lane == 0) negotiated.access = writable ? WRITABLE : readable ? READABLE : PRIVATE;
  }
  return !__syncthreads_or(!ok);
}

}  // namespace simple

ENTRY(ccl_simple, Simple, MAX_THREADS) {
  using namespace simple;
  __shared__ WorkDescriptor descriptors[SIMPLE_TEAMS];
  __shared__ NegotiatedAccess negotiated;
  Launch launch(p.fused.call);
  static_assert(SIMPLE_TEAMS == 2);
  u32* epochs = launch.state()->epoch;
  u32 first_epoch = __ldcg(&epochs[pipeline_of(p, 0)]), second_epoch = __ldcg(&epochs[pipeline_of(p, 1)]);
  launch.send_handshake(p.access, p.offers);
  if (!launch.failed) prefetch_input(p);
  bool ok = negotiate_access(p, launch, negotiated);
  Team team(teams_of(p, negotiated.access) == 1 ? MAX_THREADS : MAX_THREADS / 2);
  WorkDescriptor& work = descriptors[team.index];
  u32 epoch = team.index ? second_epoch : first_epoch;
#pragma unroll 1
  for (u32 round = 0;; round++) {
    bool has_barrier = round > 0 && is_pipelined(p.fused, negotiated.access);
    epoch += has_barrier;
    if (team.warp() == 1) WorkBuilder(p, negotiated, team.index, round, epoch).write(work);
    if (has_barrier) ok = peer_barrier(p, launch, negotiated, team, epoch) && ok;
    if (!(ok = team.all(ok))) break;
    execute(p.fused.call.arithmetic, work, team);
    if (round == 0 && p.access == PRIVATE) ok = launch.check_handshakes();
    bool last = work.last;
    team.sync();
    if (last) break;
  }
  if (ok && !is_pipelined(p.fused, negotiated.access)) peer_barrier(p, launch, negotiated, team, ++epoch);
  if (team.thread == 0) epochs[pipeline_of(p, team.index)] = epoch;
  if (ok && negotiated.access != PRIVATE && blockIdx.x == 0 && threadIdx.x == WARP) {
    atomicAdd(&launch.state()->direct_reads, 1);
    if (negotiated.access == WRITABLE) atomicAdd(&launch.state()->direct_writes, 1);
  }
  launch.finish();
}
