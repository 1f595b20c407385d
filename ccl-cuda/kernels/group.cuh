// Several independent collectives in one launch.
//
// The handshake carries a digest of their signatures. If all ranks have the same, the calls' chunks
// run as one sequence, with LL or with Simple. Otherwise some rank has grouped the calls differently,
// or has made another call. Then each runs alone, as ccl_ll or ccl_simple would run it, and its own
// handshake finds any mismatch.
#pragma once

#include "ll.cuh"
#include "program.cuh"
#include "simple.cuh"

namespace group {

INLINE Work work_of(const GroupCall& call, Routing routing, u32 ranks) {
  u32 bytes = call.count * call.element_bytes;
  bool splits = routing.pattern == TWO_SHOTS;
  u32 longest = splits ? ((bytes + ranks - 1) / ranks + PART_ALIGN - 1) / PART_ALIGN * PART_ALIGN : bytes;
  Arithmetic how{call.scalar, ranks, call.data_type, call.op, call.scalar_is_address};
  return {call.input, call.output, longest, splits ? bytes : ~0ull, how, routing};
}

// Makes `call` the only one in the list.
INLINE void list_alone(const GroupCall& call, u32 ranks, CallList& list, Chunking& chunking) {
  u32 thread = opaque(threadIdx.x);
  if (thread < GROUP_CALLS) list.starts[thread] = thread ? ~0u : 0;
  if (thread != 0) return;
  list.works[0] = work_of(call, call.alone, ranks);
  bool is_ll = call.alone_rows == 0;
  u32 chunk_bytes = is_ll ? LL_ROW_BYTES : call.alone_rows * ROW, chunks = (u32(list.works[0].longest) + chunk_bytes - 1) / chunk_bytes;
  chunking = {chunks, chunk_bytes, call.alone_blocks, call.alone_teams, call.alone.pattern, is_ll, 1};
}

// Waits for the launch's other blocks, as the end of a launch would. `number` differs from the last one.
INLINE bool grid_barrier(const Launch& launch, u32 number) {
  State* state = launch.state();
  bool ok = true;
  __syncthreads();
  if (opaque(threadIdx.x) == 0) {
    fence();
    if (increment_wrapping(&state->barrier_blocks, gridDim.x - 1) == gridDim.x - 1) fence(), store_release(&state->barrier_passed, number);
    ok = await(state, launch.signature(), [&] { return load_acquire(&state->barrier_passed) == number ? NOBODY : state->rank; });
  }
  return !__syncthreads_or(!ok);
}

}  // namespace group

ENTRY(ccl_group, Group, MAX_THREADS) {
  using namespace group;
  __shared__ CallList list;
  __shared__ Chunking chunking;
  __shared__ simple::NegotiatedAccess negotiated;
  Tables tables(p.calls);
  const GroupCall* calls = tables.at<GroupCall>(0);
  u32 count = u32(p.calls.length) / sizeof(GroupCall);
  __syncthreads();
  if (threadIdx.x < GROUP_CALLS) list.starts[threadIdx.x] = threadIdx.x < count ? calls[threadIdx.x].first_chunk : ~0u;
  if (threadIdx.x < count) list.works[threadIdx.x] = work_of(calls[threadIdx.x], calls[threadIdx.x].together, p.domain.ranks);
  if (threadIdx.x == 0) chunking = p.chunking, negotiated.access = PRIVATE;
  Launch launch(p.call);
  launch.send_handshake(nullptr, p.digest);

  // In turn 0 the calls run together. In turn `i + 1`, call `i` runs alone.
#pragma unroll 1
  for (u32 turn = 0;; turn++) {
    __syncthreads();
    simple::Epochs epochs(p.domain, launch.state());
    // Lines are sent before the peers have agreed, so they have a flag that no lone call has now.
    Fold fold;
    ll::Kernel<LL_WIDTH, true, CallList> lines{p.domain, list, chunking, launch, launch.flag() ^ (turn ? 0 : SCRUB_PERIOD), fold};
    bool ok = !launch.failed, differs = false;
    if (chunking.is_ll) lines.send();
    if (Launch::in_last_warp()) ok = launch.compare_groups(turn ? 0 : p.digest, differs);
    if (__syncthreads_or(!ok)) break;

    if (!__syncthreads_or(differs)) {
      if (chunking.is_ll) {
        ok = lines.receive(chunking.pattern);
      } else if (blockIdx.x < chunking.blocks) {
        auto pipeline = epochs.pipeline(p.domain, list, chunking, negotiated, launch);
        ok = pipeline.run(true, [] { return true; }, turn, count, calls, launch.shape, launch.count);
      }
      if (turn == 0) launch.sequence.calls += count - 1;
      if (turn == 0 || turn == count || __syncthreads_or(!ok)) break;
    }

    if (!grid_barrier(launch, 2 * launch.sequence.handshakes + (turn > 0))) break;
    list_alone(calls[turn], p.domain.ranks, list, chunking);
    if (turn == 0) continue;
    launch.sequence.calls++, launch.sequence.handshakes++;
    launch.shape = calls[turn].shape, launch.count = calls[turn].count;
    launch.send_next_handshake();
  }
  launch.finish();
}
