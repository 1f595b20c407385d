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
#include "registers.cuh"
#include "team.cuh"

namespace interpreter {

// Where a block starts in a buffer, and its length.
struct Extent {
  u64 start;
  u64 bytes;
};

// A warp's part of one step.
struct Task {
  Move move;
  u32 bytes;
  u32 operands;
  // The stage's tiles that belong to it.
  u32 first_tile;
};

// With Simple it is read from shared memory, or all that follows from it would be kept in registers.
INLINE Operator& arithmetic() {
  __shared__ Operator copy;
  return copy;
}

// What a warp needs to know of its piece while it moves the tiles, for the same reason.
struct Piece {
  Move move;
  u32 bytes;
  u32 tile_bytes;
  u32 stride;
};

INLINE Piece& current_piece() {
  __shared__ Piece pieces[MAX_THREADS / WARP];
  return pieces[opaque(threadIdx.x) / WARP];
}

template <bool LL>
struct Kernel {
  const Interpreted& p;
  Tables tables;
  Launch& launch;
  Team team;
  // The team's entry in the table of lanes, how many of its stripe's rounds it has done, and how many of the round's stages.
  u32 lane_index;
  u32 turn;
  u32 stage_index;
  Lane kept_lane;

  // With Simple, these are worked out where they are used, since moving data takes most of the registers.
  INLINE static u32 fresh(u32 value) { return LL ? value : opaque(value); }
  INLINE const Lane& lane() const { return LL ? kept_lane : tables.at<Lane>(0)[opaque(lane_index)]; }
  INLINE u64 round() const { return LL ? 0 : u64(turn) * p.stripes + lane().stripe; }
  INLINE const Link& link(u32 index) const { return tables.at<Link>(p.links_at)[lane().first_link + index]; }
  INLINE Cursor& cursor(u32 link) const { return reinterpret_cast<Cursor*>(dynamic_shared())[fresh(team.index) * p.most_links + link]; }
  // The operands of the step that this warp works on.
  INLINE BufferRef* refs() const { return reinterpret_cast<BufferRef*>(dynamic_shared() + p.refs_at) + fresh(threadIdx.x) / WARP * p.widest_step; }

  INLINE Fifo fifo(u32 index) const { return {launch.state(), link(index), cursor(index), blockIdx.x, gridDim.x}; }
  INLINE bool is_link_warp() const { return team.first_thread == team.threads - WARP; }
  INLINE Operand operand(u32 index) const { return tables.at<Operand>(p.operands_at)[index]; }
  INLINE u32 ll_bytes(const Link& link, u32 span) const { return 2 * span * (link.flags & PROXIED ? p.chunk_bytes : p.piece_bytes); }

  // The device's copy of ccl_core::schedule::Layout.
  INLINE Extent extent(Location side, u32 block) const {
    if (block >= p.blocks) block -= p.blocks;
    u64 start = block * p.block_bytes, bytes = start < p.end ? min(p.block_bytes, p.end - start) : 0;
    if (p.ends[0]) {
      const u64* ends = tables.at<u64>(side == INPUT ? p.ends[0] : p.ends[1]);
      start = block ? ends[block - 1] : 0;
      bytes = ends[block] - start;
    }
    return {p.whole_sides >> side & 1 ? start : 0, bytes};
  }

  // A message's chunks lie a whole chunk apart, and it ends with the last one that is not empty.
  INLINE Header header_of(const Stage& stage, const Transfer& transfer) const {
    Header header{launch.signature(), LL ? 2 * stage.span * p.chunk_bytes : 0};
#pragma unroll 1
    for (u32 position = stage.span; !LL && !header.bytes && position--;) {
      u64 block_bytes = extent(transfer.side, transfer.block + position).bytes;
      u32 bytes = remaining(block_bytes, round() * p.chunk_bytes, p.chunk_bytes);
      if (bytes) header.bytes = position * p.chunk_bytes + bytes;
      if (p.pair_element_bytes) header.signature.count = block_bytes >> __ffs(p.pair_element_bytes) - 1;
    }
    return header;
  }

  // Where each pair has a count of its own, the ranks' rounds differ, so a pair stops at its end.
  INLINE bool has_message(const Header& header) const { return LL || header.bytes || !p.pair_element_bytes || round() == 0; }

  INLINE Transfer transfer(const Stage& stage, u32 index) const { return tables.at<Transfer>(p.transfers_at)[stage.first_transfer + index]; }

  template <class Visit>
  INLINE void each_link(Visit visit) const {
#pragma unroll 1
    for (u32 link = fresh(threadIdx.x) % WARP; link < lane().links; link += WARP) visit(fifo(link));
    __syncwarp();
  }

  INLINE bool acquire(const Stage& stage, bool ok) const {
#pragma unroll 1
    for (u32 first = 0; first < stage.transfers; first += WARP) {
      u32 k = first + fresh(threadIdx.x) % WARP;
      Transfer it = transfer(stage, k < stage.transfers ? k : 0);
      Header header = header_of(stage, it);
      Fifo queue = fifo(it.link);
      bool is_used = ok && k < stage.transfers && has_message(header);
      if (is_used) queue.begin(LL ? ll_bytes(queue.link, stage.span) : header.bytes, LL);
      __syncwarp();
      if (is_used) ok = queue.acquire(header);
    }
    __syncwarp();
    return ok;
  }

  // Ends the stage with a barrier, and hands its slots over. False on failure.
  INLINE bool release(const Stage& stage, bool ok) const {
    if (!is_link_warp() || !stage.transfers) return team.all(ok);
    // All that can be done before the barrier is, since peers wait for what follows it.
#pragma unroll 1
    for (u32 first = 0; first < stage.transfers; first += WARP) {
      u32 k = first + fresh(threadIdx.x) % WARP;
      Transfer it = transfer(stage, k < stage.transfers ? k : 0);
      Header header = header_of(stage, it);
      Fifo queue = fifo(it.link);
      if (first == 0 && !team.all(ok)) return false;
      if (k < stage.transfers && has_message(header)) queue.release(header);
    }
    __syncwarp();
    return true;
  }

  // Stores the links' positions, and waits for the proxy to take the sends unless more follow. With
  // `is_early`, the last stage has yet to acquire its messages.
  INLINE bool close(bool is_early, bool ok) const {
    each_link([&](Fifo fifo) {
      if (ok) fifo.close(is_early), ok = lane().ends_with_send || fifo.drain(launch.signature());
    });
    return ok;
  }

  // Points `refs` at this block's piece of the chunk that the stage's tile number `tile` is in.
  INLINE Task locate(const Stage& stage, u32 tile, u32 tiles) const {
    u32 piece = tiles == 1 ? tile : tile / tiles, index = stage.span == 1 ? piece : piece / stage.span;
    Step step = tables.at<Step>(p.steps_at)[stage.first_step + index];
    u32 position = piece - index * stage.span, within = blockIdx.x * p.piece_bytes;
    u64 offset = round() * p.chunk_bytes + within;
    __syncwarp();
#pragma unroll 1
    for (u32 k = fresh(threadIdx.x) % WARP; k < step.sources + step.destinations; k += WARP) {
      Operand it = operand(step.operands + k);
      // What will be read again stays in the cache.
      bool streamed = k < step.sources ? it.location != SCRATCH : it.location == OUTPUT && step.result == FINAL;
      BufferRef ref{nullptr, streamed, it.location == INPUT, it.form == RAW};
      if (it.location == LINK) {
        Link link = this->link(it.index);
        u32 number = cursor(it.index).first + turn * link.messages + it.message;
        u32 at = link.flags & PROXIED ? position * p.chunk_bytes + within : position * p.piece_bytes;
        ref.data = slot_of(link, blockIdx.x, number) + (HEADER_BYTES + (LL ? 2 * at : at));
        if (LL) ref.flag = flag_of(number);
      } else if (it.location == SCRATCH) {
        ref.data = p.scratch + (team.index * p.lane_scratch_bytes + (it.index + position) * p.chunk_bytes + within);
      } else {
        ref.data = (it.location == INPUT ? p.buffers[0] : p.buffers[1]) + extent(it.location, step.block + position).start + offset;
      }
      refs()[k] = ref;
    }
    u32 bytes = remaining(extent(step.side, step.block + position).bytes, offset, remaining(p.chunk_bytes, within, p.piece_bytes));
    __syncwarp();
    if (step.copies && step.destinations == 1 && refs()[0].data == refs()[1].data) bytes = 0;
    return {{step.sources, step.destinations, step.copies, step.result == FINAL}, bytes, step.operands, piece * tiles};
  }

  // The warps take the tiles of all the stage's pieces in turn. With LL the last one only serves the
  // links, and if those are all `ready`, the others do not wait for it.
  INLINE bool run(const Stage* stage, bool is_last, bool ready, bool ok) {
    static_assert(WARP * WORD == 1 << 8);
    auto shift = [&] { return LL ? 8u : stage->tile_shift; };
    u32 tiles = (p.piece_bytes - 1 >> shift()) + 1;
    u32 end = LL && is_link_warp() ? 0 : stage->steps * stage->span * tiles, tile = team.warp();
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      Task task{};
      if (tile < end) task = locate(*stage, tile, tiles);
      if (is_first) {
        // The lane is closed while its last data is on the way, or else while that is moved.
        bool is_early = ready && !lane().ends_with_send;
        if (is_link_warp()) ok = acquire(*stage, is_last && is_early ? close(true, ok) : ok);
        if (!ready && !team.all(ok)) return false;
        if (is_last && !is_early && is_link_warp()) ok = close(false, ok);
      }
      if (tile >= end) break;
      u32 tile_shift = shift(), offset = tile - task.first_tile << tile_shift, warps = team.warps() - LL;
      if constexpr (LL) {
        auto peer_of = [&](u32 source) { return link(operand(task.operands + source).index).peer; };
        Signature signature = launch.signature();
        auto mover = word_mover(launch.state(), signature, refs(), task.bytes, peer_of);
#pragma unroll 1
        for (u32 at = offset + threadIdx.x % WARP * WORD; ok && at < p.piece_bytes; at += warps << tile_shift) {
          ok = mover.move(p.arithmetic, task.move, at);
        }
      } else {
        if (threadIdx.x % WARP == 0) current_piece() = {task.move, task.bytes, 1u << tile_shift, warps << tile_shift};
        __syncwarp();
        auto move_tiles = [&]() INLINE_LAMBDA {
#pragma unroll 1
          for (u32 at = offset; at < current_piece().bytes; at += current_piece().stride) {
            const Piece& it = current_piece();
            move_tile<MAX_SOURCES>(arithmetic(), it.move, refs(), at, min(it.tile_bytes, it.bytes - at));
          }
        };
        ok = __all_sync(~0u, ok);
        with_saved(move_tiles, tables, team, lane_index, turn, stage_index, launch.sequence, stage, is_last, ok, tiles, end, tile, task.first_tile);
      }
      while (tile < task.first_tile + tiles) tile += team.warps() - LL;
    }
    return release(*stage, ok);
  }

  // A lane with too many links to hold at once goes through them in several passes.
  INLINE void run(bool ok) {
#pragma unroll 1
    for (lane_index = team.index; lane_index < p.passes * p.teams; lane_index += p.teams) {
      if (LL) kept_lane = tables.at<Lane>(0)[lane_index];
      bool ready = LL;
      if (is_link_warp()) each_link([&](Fifo fifo) { fifo.open(), ready = ready && fifo.is_ready(ll_bytes(fifo.link, fifo.link.span)); });
      ready = team.all(ready && ok) && LL;
#pragma unroll 1
      for (turn = 0; LL ? !turn : round() < p.rounds; turn++) {
#pragma unroll 1
        for (stage_index = 0; stage_index < lane().stages; stage_index++) {
          bool is_last = stage_index + 1 == lane().stages && (LL || round() + p.stripes >= p.rounds);
          const Stage* stage = tables.at<Stage>(p.stages_at) + lane().first_stage + stage_index;
          Stage kept_stage = *stage;
          if (!run(LL ? &kept_stage : stage, is_last, ready, ok)) return;
          ok = true;
        }
      }
      if (is_link_warp() && lane().ends_with_send && turn) each_link([&](Fifo fifo) { ok = ok && fifo.drain(launch.signature()); });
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
  if (!LL && threadIdx.x == 0) arithmetic() = Operator::of(p.arithmetic);
  __syncthreads();
  Launch launch(p.call);
  bool ok = !launch.failed;
  // Where there is room, this warp belongs to no team.
  if (Launch::in_last_warp() && p.call.local_peers) {
    launch.send_handshake();
    ok = launch.check_handshakes();
  }
  Team team = Team::between(p.team_bounds);
  if (team.index < p.teams) Kernel<LL>{p, tables, launch, team}.run(ok);
  launch.finish();
}

}  // namespace interpreter

ENTRY(ccl_interpreter, Interpreted, MAX_THREADS) { interpreter::interpret<false>(p); }
ENTRY(ccl_interpreter_ll, Interpreted, MAX_THREADS) { interpreter::interpret<true>(p); }
