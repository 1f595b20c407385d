// Runs any schedule, with the LL protocol or with Simple.
//
// Each block has a team for every lane of every stripe, and handles one piece of every chunk. Stripes
// take the rounds in turn, so while one waits for the network, others work within the host.
//
// A stage is steps that wait together and then move together. The team's last warp waits and
// signals, with a thread for each link.
#pragma once

#include "fifo.cuh"
#include "launch.cuh"
#include "lines.cuh"
#include "move.cuh"
#include "program.cuh"
#include "team.cuh"

namespace interpreter {

// The device's copy of ccl_core::reduce::Reducer::is_copy.
INLINE bool is_copy(const Arithmetic& how, Operand source, Form result) {
  if (source.form == FINAL || how.op < AVG) return true;
  return how.op == AVG ? source.form == result || how.ranks == 1 : source.location != INPUT;
}

// Where a block starts in a buffer, and its length.
struct Extent {
  u64 start;
  u64 bytes;
};

template <bool LL>
struct Kernel {
  const Interpreted& p;
  Tables tables;
  const Launch& launch;
  Team team;
  const Link* links;
  Cursor* cursors;
  // The operands of the step that this warp works on.
  BufferRef* refs;

  INLINE Fifo fifo(u32 link) const { return {launch.state(), links[link], cursors[link], blockIdx.x, gridDim.x}; }
  INLINE bool is_link_warp() const { return team.thread >= team.threads - WARP; }
  INLINE const Operand& operand(u32 index) const { return tables.at<Operand>(p.operands_at)[index]; }
  INLINE const Step& step(u32 index) const { return tables.at<Step>(p.steps_at)[index]; }

  // The device's copy of ccl_core::schedule::Layout, for a step's block number `position`.
  INLINE Extent extent(Location side, const Step& step, u32 position) const {
    u32 block = step.block + position;
    if (block >= p.blocks) block -= p.blocks;
    u64 start = block * p.block_bytes, bytes = start < p.end ? min(p.block_bytes, p.end - start) : 0;
    if (p.ends[side]) {
      const u64* ends = tables.at<u64>(p.ends[side]);
      start = block ? ends[block - 1] : 0;
      bytes = ends[block] - start;
    }
    return {p.has_all_blocks[side] ? start : 0, bytes};
  }

  // A message's chunks lie a whole chunk apart, and it ends with the last one that is not empty.
  INLINE Header header_of(const Stage& stage, const Step& step, u64 round) const {
    Header header{launch.signature(), LL ? 2 * stage.span * p.chunk_bytes : 0};
    for (u32 position = stage.span; !LL && !header.bytes && position--;) {
      u64 block_bytes = extent(step.side, step, position).bytes;
      u32 bytes = remaining(block_bytes, round * p.chunk_bytes, p.chunk_bytes);
      if (bytes) header.bytes = position * p.chunk_bytes + bytes;
      if (p.pair_element_bytes) header.signature.count = block_bytes / p.pair_element_bytes;
    }
    return header;
  }

  // Calls `visit` for those of the stage's links that this thread serves.
  template <class Visit>
  INLINE void each_link(const Stage& stage, u64 round, Visit visit) const {
#pragma unroll 1
    for (u32 k = threadIdx.x % WARP; k < stage.operands; k += WARP) {
      Operand it = operand(stage.first_operand + k);
      if (it.location != LINK) continue;
      Header header = header_of(stage, step(stage.first_step + it.step), round);
      if (round == 0 || header.bytes) visit(fifo(it.index), header);
    }
    __syncwarp();
  }

  // Points `refs` at this block's piece of a step's chunk, and returns the piece's length.
  INLINE u32 locate(const Step& step, u32 position, u64 round) const {
    u32 within = blockIdx.x * p.piece_bytes;
    u64 offset = round * p.chunk_bytes + within;
    __syncwarp();
#pragma unroll 1
    for (u32 k = threadIdx.x % WARP; k < step.sources + step.destinations; k += WARP) {
      Operand it = operand(step.operands + k);
      BufferRef ref{nullptr, it.location < SCRATCH, it.location == INPUT, it.form == RAW};
      if (it.location == LINK) {
        u32 at = links[it.index].flags & PROXIED ? position * p.chunk_bytes + within : position * p.piece_bytes;
        ref.data = cursors[it.index].payload + (LL ? 2 * at : at);
        if (LL) ref.flag = flag_of(cursors[it.index].slots);
      } else if (it.location == SCRATCH) {
        ref.data = p.scratch + (team.index * p.lane_scratch_bytes + (it.index + position) * p.chunk_bytes + within);
      } else {
        ref.data = p.buffers[it.location] + extent(it.location, step, position).start + offset;
      }
      refs[k] = ref;
    }
    __syncwarp();
    return remaining(extent(step.side, step, position).bytes, offset, remaining(p.chunk_bytes, within, p.piece_bytes));
  }

  // The warps take the tiles of all the stage's pieces in turn.
  INLINE bool move(const Stage& stage, u64 round) const {
    const Arithmetic& how = p.call.arithmetic;
    u32 tile_shift = LL ? 8 : stage.tile_shift, tiles = (p.piece_bytes - 1 >> tile_shift) + 1;
    static_assert(WARP * WORD == 1 << 8);
    bool ok = true;
#pragma unroll 1
    for (u32 item = team.warp(); item < stage.steps * stage.span * tiles;) {
      u32 piece = tiles == 1 ? item : item / tiles, index = stage.span == 1 ? piece : piece / stage.span;
      Step it = step(stage.first_step + index);
      u32 bytes = locate(it, piece - index * stage.span, round);
      Move move{it.sources, it.destinations, it.sources == 1 && is_copy(how, operand(it.operands), it.result), it.result == FINAL};
      if (move.copies && it.destinations == 1 && refs[0].data == refs[1].data) bytes = 0;
#pragma unroll 1
      for (; item < (piece + 1) * tiles; item += team.warps()) {
        u32 offset = item - piece * tiles << tile_shift;
        if constexpr (LL) {
          u32 at = offset + threadIdx.x % WARP * WORD;
          auto peer_of = [&](u32 source) { return links[operand(it.operands + source).index].peer; };
          Signature signature = launch.signature();
          if (ok && at < p.piece_bytes) ok = word_mover(launch.state(), signature, refs, bytes, peer_of).move(how, move, at);
        } else if (offset < bytes) {
          move_tile(how, move, refs, offset, min(1u << tile_shift, bytes - offset));
        }
      }
    }
    return ok;
  }

  template <class Visit>
  INLINE void each_link(const Lane& lane, Visit visit) const {
    if (!is_link_warp()) return;
#pragma unroll 1
    for (u32 link = threadIdx.x % WARP; link < lane.links; link += WARP) visit(fifo(link));
    __syncwarp();
  }

  INLINE bool run(const Lane& lane, const Stage& stage, u64 round, bool is_last, bool ok) const {
    if (is_link_warp()) {
      each_link(stage, round, [&](Fifo fifo, const Header& header) {
        if (ok) fifo.begin(LL && !fifo.is_proxied() ? 2 * stage.span * p.piece_bytes : header.bytes, LL);
        ok = ok && fifo.acquire(header);
      });
    }
    if (!team.all(ok)) return false;
    // What the end takes is done while the last data arrives and moves.
    if (is_last) {
      each_link(lane, [&](Fifo fifo) {
        fifo.elect_keeper();
        ok = ok && (lane.ends_with_send || fifo.drain(launch.signature()));
      });
    }
    if (LL && is_link_warp()) each_link(stage, round, [&](Fifo fifo, const Header& header) { ok = ok && fifo.check_late(header); });
    if (!team.all(move(stage, round) && ok)) return false;
    if (is_link_warp()) each_link(stage, round, [&](Fifo fifo, const Header& header) { fifo.release(header); });
    return true;
  }

  // A lane with too many links to hold at once goes through them in several passes.
  INLINE void run(bool ok) {
    u32 stripe = team.index / p.lanes;
#pragma unroll 1
    for (u32 pass = 0; pass < p.passes; pass++) {
      const Lane& lane = tables.at<Lane>(0)[pass * p.lanes + team.index - stripe * p.lanes];
      links = tables.at<Link>(p.links_at) + lane.first_link + stripe * lane.links;
      each_link(lane, [](Fifo fifo) { fifo.open(); });
#pragma unroll 1
      for (u64 round = stripe; round < p.rounds; round += p.stripes) {
#pragma unroll 1
        for (u32 stage = 0; stage < lane.stages; stage++) {
          bool is_last = stage + 1 == lane.stages && round + p.stripes >= p.rounds;
          if (!run(lane, tables.at<Stage>(p.stages_at)[lane.first_stage + stage], round, is_last, ok)) return;
        }
      }
      each_link(lane, [&](Fifo fifo) {
        fifo.close();
        ok = ok && (!lane.ends_with_send || fifo.drain(launch.signature()));
      });
    }
  }
};

template <bool LL>
INLINE void interpret(const Interpreted& p) {
  constexpr u32 LINE = 128;
  Tables tables(p.program);
  // The input is on its way into the cache while the queues' positions are read.
  u64 first = u64(blockIdx.x * blockDim.x + threadIdx.x) * LINE;
  if (first < p.prefetch_bytes) prefetch(p.buffers[INPUT] + first);
  __syncthreads();
  Launch launch(p.call);
  bool ok = !launch.failed;
  // Where there is room, this warp belongs to no team.
  if (Launch::in_last_warp() && p.call.local_peers) {
    launch.send_handshake();
    ok = launch.check_handshakes();
  }
  Team team(p.team_threads);
  u32 teams = p.lanes * p.stripes;
  if (team.index < teams) {
    Cursor* cursors = reinterpret_cast<Cursor*>(dynamic_shared());
    BufferRef* refs = reinterpret_cast<BufferRef*>(cursors + teams * p.most_links) + threadIdx.x / WARP * p.widest_step;
    Kernel<LL>{p, tables, launch, team, nullptr, cursors + team.index * p.most_links, refs}.run(ok);
  }
  launch.finish();
}

}  // namespace interpreter

ENTRY(ccl_interpreter, Interpreted, MAX_THREADS) { interpreter::interpret<false>(p); }
ENTRY(ccl_interpreter_ll, Interpreted, MAX_THREADS) { interpreter::interpret<true>(p); }
