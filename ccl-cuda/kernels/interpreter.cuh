// Runs any schedule. A block is a stripe, and each of its teams is a lane.
#pragma once

#include "launch.cuh"
#include "move.cuh"
#include "program.cuh"
#include "queue.cuh"
#include "team.cuh"

namespace interpreter {

struct Chunk {
  u64 start;
  u32 bytes;
  u64 segment_bytes;
};

// The device's copy of ccl_core::schedule::Layout.
OUTLINED Chunk chunk_of(const Interpreted& p, Tables tables, Location side, u32 block, u64 round) {
  u32 index = block / p.parts, part = block % p.parts;
  u64 start = index * p.segment_bytes, bytes = p.segment_bytes;
  if (p.ends[side]) {
    const u64* ends = tables.at<u64>(p.ends[side]);
    start = index ? ends[index - 1] : 0;
    bytes = ends[index] - start;
  }
  if (!p.per_rank[side]) start = 0;
  u64 part_bytes = bytes;
  if (p.parts > 1) part_bytes = ((bytes + p.parts - 1) / p.parts + CHUNK_ALIGN - 1) / CHUNK_ALIGN * CHUNK_ALIGN;
  u64 end = min(bytes, (part + 1) * part_bytes);
  u64 first = min(end, part * part_bytes + round * p.chunk_bytes);
  return {start + first, remaining(end, first, p.chunk_bytes), bytes};
}

// The device's copy of ccl_core::reduce::Reducer::is_copy.
INLINE bool is_copy(const Arithmetic& how, Operand source, Form result) {
  if (source.form == FINAL || how.op < AVG) return true;
  return how.op == AVG ? source.form == result || how.ranks == 1 : source.location != INPUT;
}

struct Kernel {
  const Interpreted& p;
  Tables tables;
  const Launch& launch;
  Team team;
  // Where each operand of the current step is.
  BufferRef* refs;

  INLINE Queue queue(u32 link) const { return {launch.state(), tables.at<Link>(p.links_at)[link], blockIdx.x}; }

  INLINE u32 block_of(const Step& step, u32 piece) const {
    u32 block = step.block + piece;
    return block >= p.blocks ? block - p.blocks : block;
  }

  INLINE Header header_of(const Step& step, u64 round) const {
    Header header{launch.signature(), 0};
    for (u32 piece = 0; piece < step.span; piece++) {
      Chunk chunk = chunk_of(p, tables, step.side, block_of(step, piece), round);
      header.bytes += chunk.bytes;
      if (p.pair_element_bytes) header.signature.count = chunk.segment_bytes / p.pair_element_bytes;
    }
    return header;
  }

  INLINE void move(const Step& step, Operand first, u32 bytes) const {
    bool copies = step.sources == 1 && is_copy(p.call.arithmetic, first, step.result);
    if (copies && step.destinations == 1 && refs[0].data == refs[1].data) return;
    Move move{step.sources, step.destinations, copies, step.result == FINAL};
    u32 tile = tile_bytes(move);
#pragma unroll 1
    for (u32 offset = team.warp() * tile; offset < bytes; offset += team.warps() * tile) {
      move_tile(p.call.arithmetic, move, refs, offset, min(tile, bytes - offset));
    }
  }

  INLINE bool run(const Step& step, u64 round) const {
    Header header = header_of(step, round);
    if (round > 0 && header.bytes == 0) return true;
    const Operand* operands = tables.at<Operand>(p.operands_at) + step.operands;
#define EACH_OPERAND for (u32 k = team.thread; k < step.sources + step.destinations; k += team.threads)

    bool ok = true;
    EACH_OPERAND {
      Operand operand = operands[k];
      refs[k] = {nullptr, operand.location < SCRATCH, operand.location == INPUT, operand.form == RAW};
      if (!ok || operand.location < INCOMING) continue;
      Queue link = queue(operand.index);
      ok = refs[k].data = operand.location == INCOMING ? link.receive(header) : link.reserve(header, link.link.depth);
    }
#pragma unroll 1
    for (u32 piece = 0; piece < step.span; piece++) {
      u32 block = block_of(step, piece);
      EACH_OPERAND {
        Operand operand = operands[k];
        if (operand.location == SCRATCH) {
          u64 lane = blockIdx.x * p.lanes + team.index;
          refs[k].data = p.scratch + lane * p.lane_scratch_bytes + u64(operand.index + piece) * p.chunk_bytes;
        } else if (operand.location < SCRATCH) {
          refs[k].data = p.buffers[operand.location] + chunk_of(p, tables, operand.location, block, round).start;
        }
      }
      u32 bytes = step.span == 1 ? header.bytes : chunk_of(p, tables, step.side, block, round).bytes;
      if (!team.all(ok)) return false;
      move(step, operands[0], bytes);
      team.sync();
      EACH_OPERAND refs[k].data += bytes;
    }
    EACH_OPERAND {
      if (operands[k].location == INCOMING) queue(operands[k].index).release();
      if (operands[k].location == OUTGOING) queue(operands[k].index).send(header);
    }
    // The next step may give these queues to other threads.
    team.sync();
    return true;
  }

  INLINE void run() const {
    const Lane& lane = tables.at<Lane>(0)[team.index];
    const Step* steps = tables.at<Step>(p.steps_at) + lane.first_step;
    for (u64 round = blockIdx.x; round < p.rounds; round += gridDim.x) {
      for (u32 step = 0; step < lane.steps; step++) {
        if (!run(steps[step], round)) return;
      }
    }
    // The process may exit after the call, so the proxy must be done by then.
    for (u32 link = team.thread; link < lane.links; link += team.threads) {
      Queue outgoing = queue(lane.first_link + link);
      if (outgoing.link.proxied) outgoing.drain(launch.signature());
    }
  }
};

}  // namespace interpreter

ENTRY(ccl_interpreter, Interpreted, INTERPRETER_THREADS + WARP) {
  Tables tables(p.program);
  Launch launch(p.call);
  launch.failed = __syncthreads_or(launch.failed);
  // The warp after the last lane only does the handshake.
  if (Launch::in_last_warp()) {
    launch.send_handshake();
    launch.check_handshakes();
  } else if (!launch.failed) {
    Team team(p.team_threads);
    BufferRef* refs = reinterpret_cast<BufferRef*>(dynamic_shared()) + team.index * p.widest_step;
    interpreter::Kernel{p, tables, launch, team, refs}.run();
  }
  launch.finish();
}
