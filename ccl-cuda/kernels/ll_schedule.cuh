// Runs a ring's or a tree's schedule within one P2P domain, with the LL protocol.
//
// Every message has a place of its own in the LL buffers, and the handshake has shown that those are
// free. So a hop needs no header, credit or barrier: each thread takes its word through all steps.
#pragma once

#include "launch.cuh"
#include "lines.cuh"
#include "program.cuh"

ENTRY(ccl_ll_schedule, LlSchedule, MAX_THREADS) {
  constexpr u32 LINE = 128;
  Tables tables(p.program);
  const LlOperand* operands = tables.at<LlOperand>(p.operands_at);
  BufferRef* refs = reinterpret_cast<BufferRef*>(dynamic_shared());
  // Later steps then find their input in the cache.
  for (u32 at = (blockIdx.x * blockDim.x + threadIdx.x) * LINE; at < p.input_bytes; at += gridDim.x * blockDim.x * LINE) {
    prefetch(p.buffers[INPUT] + at);
  }
  __syncthreads();
  Launch launch(p.call);
  launch.send_handshake();
  for (u32 k = threadIdx.x; k < p.operands; k += blockDim.x) {
    LlOperand it = operands[k];
    char* lines = p.domain.ll + it.owner * p.domain.rank_stride + launch.parity() * 2 * p.domain.ranks * p.domain.ll_slot_bytes;
    char* start = it.location == LINK ? lines : it.location == INPUT ? p.buffers[INPUT] : p.buffers[OUTPUT];
    refs[k] = {start + it.offset, false, it.location == INPUT, it.form == RAW, it.location == LINK ? launch.flag() : 0};
  }
  __syncthreads();

  if (Launch::in_last_warp()) {
    launch.check_handshakes();
  } else {
    u32 warp = threadIdx.x / WARP, lane = warp % p.lanes, warps = (blockDim.x / WARP - 1) / p.lanes;
    u32 first = (warp / p.lanes * gridDim.x + blockIdx.x) * LL_ROW_BYTES + threadIdx.x % WARP * WORD;
    const u16* lane_starts = tables.at<u16>(0);
    Signature signature = launch.signature();
    bool ok = !launch.failed;
#pragma unroll 1
    for (u32 index = lane_starts[lane]; index < lane_starts[lane + 1]; index++) {
      LlStep step = tables.at<LlStep>(p.steps_at)[index];
      auto peer_of = [&](u32 source) { return u32(operands[step.operands + source].peer); };
      auto mover = word_mover(launch.state(), signature, refs + step.operands, step.bytes, peer_of);
#pragma unroll 1
      for (u32 at = first; ok && at < step.bytes; at += warps * gridDim.x * LL_ROW_BYTES) {
        ok = mover.move(p.arithmetic, {step.sources, step.destinations, step.copies, step.result == FINAL}, at);
      }
      __syncwarp();
    }
  }
  launch.finish();
}
