// Large collectives among ranks that all reach each other's memory, in one shot or two.
//
// Each team is a pipeline of its own, with the same team of every other rank. In one round it sends
// a chunk, reduces the chunk before and collects the one before that; then the teams meet once.
// Its staging is two sets of slots, used in turn and small enough to stay in the L2 cache. In a
// rank's arena, slot j receives from rank j, and the rank's own slot is an outbox that all read.
//
// If every rank's greeting offers its input, nothing is sent: ranks read each other's inputs. If
// all offer their outputs too, nothing is collected either, and the teams meet only at the end.
#pragma once

#include "launch.cuh"
#include "move.cuh"
#include "team.cuh"

namespace staged {

// With n ranks, task 0 handles this rank's own span, tasks 1 to n - 1 send, and the rest collect.
constexpr u32 TASKS = 2 * MESH_RANKS;

// What a team does in one round.
struct Agenda {
  Place own[2 * MESH_RANKS];
  Place others[TASKS][2];
  Move moves[TASKS];
  u32 bytes[TASKS];
  // Each task's first tile. The last task is empty.
  u32 starts[TASKS];
  bool last;
};

// What the greetings have settled.
struct Terms {
  Offer offers[MESH_RANKS];
  const u32* abandoned;
  Access access;
};

INLINE bool is_pipelined(const Fused& p, Access access) {
  return access == PRIVATE || (access == READABLE && p.pattern == TWO_SHOTS);
}

INLINE u32 teams_of(const Staged& s, Access access) { return is_pipelined(s.fused, access) ? u32(s.teams) : 1; }

INLINE u32 stage_of(const Staged& s, u32 team) { return team * s.stage_blocks + blockIdx.x; }

// One warp writes the agenda: its first half a task each, its second the own task's places.
class Clerk {
  const Staged& s;
  const Fused& p;
  const Terms& terms;
  u32 team, round, turn;
  u32 ranks, contributors;
  bool pipelined;
  u32 chunk_bytes;

 public:
  INLINE Clerk(const Staged& s, const Terms& terms, u32 team, u32 round, u32 turn)
      : s(s), p(s.fused), terms(terms), team(afresh(team)), round(round), turn(turn),
        ranks(p.call.arithmetic.ranks), contributors(__popc(p.contributors)), pipelined(is_pipelined(p, terms.access)),
        chunk_bytes(pipelined ? s.chunk_bytes : s.direct_chunk_bytes) {}

  INLINE void write(Agenda& agenda) const {
    u32 index = afresh(threadIdx.x) % WARP, bytes = 0;
    Move move{1, 1, true, true};
    if (index == 0) {
      move = {u16(contributors), u16(ranks), contributors == 1, true};
      bytes = remaining(own_bytes(), position(own_lag()), chunk_bytes);
    } else if (index < ranks) {
      move.copies = p.call.arithmetic.op != PREMULSUM;
      bytes = send(peer_of(index), agenda.others[index]);
    } else if (index < 2 * ranks - 1) {
      bytes = collect(peer_of(index - ranks + 1), agenda.others[index]);
    } else if (index >= TASKS && index - TASKS < contributors) {
      agenda.own[index - TASKS] = source(__ffs(p.contributors) - 1 + index - TASKS);
    } else if (index >= TASKS && index - TASKS < contributors + ranks) {
      agenda.own[index - TASKS] = destination(index - TASKS - contributors);
    }

    u32 tile = tile_bytes(move), tiles = (bytes + tile - 1) >> (__ffs(tile) - 1), end = tiles;
#pragma unroll
    for (u32 distance = 1; distance < TASKS; distance *= 2) {
      u32 before = __shfl_up_sync(~0u, end, distance);
      if (index >= distance) end += before;
    }
    if (index < TASKS) agenda.moves[index] = move, agenda.bytes[index] = bytes, agenda.starts[index] = end - tiles;
    if (index == 0) {
      u32 lag = p.pattern == ONE_SHOT ? own_lag() : collect_lag();
      bool idle = round == 0 && position(0) >= p.longest;
      agenda.last = idle || (round >= lag && chunk_start(round + 1 - lag) >= p.longest);
    }
  }

 private:
  // Each rank starts at a different peer.
  INLINE u32 peer_of(u32 distance) const { return p.rank + distance - (p.rank + distance >= ranks ? ranks : 0); }

  // How many rounds after its sending a chunk is reduced, and collected.
  INLINE u32 own_lag() const { return terms.access == PRIVATE && p.pattern >= ONE_SHOT; }
  INLINE u32 collect_lag() const { return pipelined ? own_lag() + 1 : 0; }

  INLINE u64 chunk_start(u32 number) const {
    return (u64(number) * (teams_of(s, terms.access) * gridDim.x) + team * gridDim.x + blockIdx.x) * chunk_bytes;
  }

  INLINE u64 position(u32 lag) const { return round < lag ? ~0ull : chunk_start(round - lag); }

  // What is written in one turn is read in the next.
  INLINE Place slot(u32 owner, u32 slot, u32 written) const {
    u32 offset = ((stage_of(s, team) * 2 + written % 2) * ranks + slot) * p.slot_bytes;
    return {p.region + owner * p.arena_stride + offset, false, false, true};
  }

  INLINE bool is_in_place() const { return contributors == 1 && p.send[p.rank].data == p.receive[p.rank].data; }

  INLINE u64 own_bytes() const {
    if (p.pattern == TWO_SHOTS && p.receive[p.rank].data) return p.receive[p.rank].bytes;
    bool serves_peers = p.pattern == SPREAD && terms.access != READABLE;
    return is_in_place() && !serves_peers ? 0 : p.send[p.rank].bytes;
  }

  INLINE Place source(u32 rank) const {
    u64 at = position(own_lag());
    // What is spread is soon read by peers too.
    if (rank == p.rank) return {p.send[rank].data + at, terms.access != READABLE || p.pattern != SPREAD, true, true};
    if (terms.access == PRIVATE) return slot(p.rank, rank, turn - 1);
    return {terms.offers[rank].source + at, true, false, true};
  }

  INLINE Place destination(u32 rank) const {
    u64 at = position(own_lag());
    char* output = p.receive[rank].data;
    if (rank == p.rank) return {output && !is_in_place() ? output + at : nullptr, true};
    if (terms.access == WRITABLE) return {p.listeners >> rank & 1 ? terms.offers[rank].target + at : nullptr, true};
    return pipelined && p.listeners && rank == peer_of(1) ? slot(p.rank, p.rank, turn) : Place{};
  }

  INLINE u32 send(u32 peer, Place* places) const {
    if (terms.access != PRIVATE || p.pattern == SPREAD) return 0;
    u64 at = position(0);
    places[0] = {p.send[peer].data + at, true, true, true};
    places[1] = slot(peer, p.rank, turn);
    return remaining(p.send[peer].bytes, at, chunk_bytes);
  }

  INLINE u32 collect(u32 peer, Place* places) const {
    if (terms.access == WRITABLE) return 0;
    u64 at = position(collect_lag());
    if (pipelined) places[0] = slot(p.pattern == EXCHANGE ? p.rank : peer, peer, turn - 1);
    else places[0] = {terms.offers[peer].source + at, p.pattern != SPREAD};
    places[1] = {p.receive[peer].data + at, true};
    return remaining(p.receive[peer].bytes, at, chunk_bytes);
  }
};

// Deals the agenda's tiles to the team's warps.
INLINE void work(const Arithmetic& how, const Agenda& agenda, const Team& team) {
#pragma unroll 1
  for (u32 tile = team.warp();; tile += team.warps()) {
    u32 lane = threadIdx.x % WARP;
    u32 index = __popc(__ballot_sync(~0u, lane < TASKS && agenda.starts[lane % TASKS] <= tile)) - 1;
    if (index == TASKS - 1) return;
    Move move = agenda.moves[index];
    u32 offset = (tile - agenda.starts[index]) * tile_bytes(move);
    u32 bytes = min(tile_bytes(move), agenda.bytes[index] - offset);
    move_tile(how, move, index ? agenda.others[index] : agenda.own, offset, bytes);
  }
}

// Tells each peer that the team has reached `turn`, and waits until the peer's team has too.
INLINE bool meet(const Staged& s, const Launch& launch, const Terms& terms, const Team& team, u32 turn) {
  const Fused& p = s.fused;
  u32 peer = afresh(team.thread);
  if (peer >= p.call.arithmetic.ranks || peer == p.rank) return true;
  // What was read from a rank that has given up must not count as done. The fence hides this load.
  u32 culprit = terms.access == PRIVATE ? 0 : peek(terms.abandoned);
  // A team that has only read needs no fence, since its loads have all returned.
  if (terms.access == WRITABLE || is_pipelined(p, terms.access)) fence();
  if (culprit) return sources_held(launch.state(), launch.signature());
  char* turns = s.turns + stage_of(s, team.index) * TURN_BYTES;
  poke(turns + peer * p.arena_stride + p.rank * sizeof(u32), turn);
  const char* theirs = turns + p.rank * p.arena_stride + peer * sizeof(u32);
  return await(launch.state(), launch.signature(), [&] { return int(acquire(theirs) - turn) >= 0 ? NOBODY : peer; });
}

// Memory is idle while ranks greet, so a warp for each span fetches the start of the block's input.
// More than this much would only push other lines out of the cache.
INLINE void fetch_early(const Staged& s) {
  constexpr u32 BLOCK_BYTES = 32 << 10, LINE = 128;
  const Fused& p = s.fused;
  // The first two warps have the receipt and the agenda to see to.
  u32 peer = threadIdx.x / WARP - 2, ranks = p.call.arithmetic.ranks;
  if (peer >= ranks || (peer > 0 && p.send[peer].data == p.send[peer - 1].data)) return;
  u32 chunk_bytes = is_pipelined(p, s.access) ? s.chunk_bytes : s.direct_chunk_bytes;
  u64 start = u64(blockIdx.x) * chunk_bytes;
  u32 bytes = remaining(p.send[peer].bytes, start, min(chunk_bytes, BLOCK_BYTES / ranks));
  for (u32 at = threadIdx.x % WARP * LINE; at < bytes; at += WARP * LINE) prefetch(p.send[peer].data + start + at);
}

// A rank that offers nothing knows the outcome, and starts without waiting for greetings.
INLINE bool settle(const Staged& s, const Launch& launch, Terms& terms) {
  bool ok = !launch.failed;
  if (Launch::in_last_warp()) {
    Access access = s.access;
    const u32* abandoned = access == PRIVATE ? nullptr : launch.state()->abandoned;
    u32 lane = threadIdx.x % WARP;
    if (ok && access != PRIVATE && lane < s.fused.call.neighbours) ok = launch.take_offer(access, terms.offers, abandoned);
    bool readable = __all_sync(~0u, access >= READABLE), writable = __all_sync(~0u, access == WRITABLE);
    if (lane == 0) terms.abandoned = abandoned;
    if (lane == 0) terms.access = writable ? WRITABLE : readable ? READABLE : PRIVATE;
  }
  return !__syncthreads_or(!ok);
}

}  // namespace staged

ENTRY(ccl_staged, Staged, MAX_THREADS) {
  using namespace staged;
  __shared__ Agenda agendas[STAGE_TEAMS];
  __shared__ Terms terms;
  Launch launch(p.fused.call);
  static_assert(STAGE_TEAMS == 2);
  u32* turns = launch.state()->turn;
  u32 first_turn = __ldcg(&turns[stage_of(p, 0)]), second_turn = __ldcg(&turns[stage_of(p, 1)]);
  launch.greet(p.access, p.offers);
  if (!launch.failed) fetch_early(p);
  bool ok = settle(p, launch, terms);
  Team team(teams_of(p, terms.access) == 1 ? MAX_THREADS : MAX_THREADS / 2);
  Agenda& agenda = agendas[team.index];
  u32 turn = team.index ? second_turn : first_turn;
#pragma unroll 1
  for (u32 round = 0;; round++) {
    bool meets = round > 0 && is_pipelined(p.fused, terms.access);
    turn += meets;
    if (team.warp() == 1) Clerk(p, terms, team.index, round, turn).write(agenda);
    if (meets) ok = meet(p, launch, terms, team, turn) && ok;
    if (!(ok = team.all(ok))) break;
    work(p.fused.call.arithmetic, agenda, team);
    if (round == 0 && p.access == PRIVATE) ok = launch.check_greetings();
    bool last = agenda.last;
    team.sync();
    if (last) break;
  }
  if (ok && !is_pipelined(p.fused, terms.access)) meet(p, launch, terms, team, ++turn);
  if (team.thread == 0) turns[stage_of(p, team.index)] = turn;
  launch.finish();
}
