// Puts, signals and waits.
//
// A signal is a counter in the target's memory that only its origin writes, so no atomic operation
// crosses cards. The target counts what it has consumed. Both wrap.
#pragma once

#include "launch.cuh"

namespace one_sided {

// Thread `index` of `threads` takes its share. Both addresses are alike modulo the unit's size.
template <class Unit>
INLINE void copy_in(const Put& put, u32 index, u32 threads) {
  constexpr u32 IN_FLIGHT = 4;
  u32 head = remaining(put.bytes, 0, -low_bits(put.target) % sizeof(Unit));
  u64 end = head + (put.bytes - head) / sizeof(Unit) * sizeof(Unit), stride = u64(threads) * sizeof(Unit);
#pragma unroll 1
  for (u64 at = head + u64(index) * sizeof(Unit); at < end; at += IN_FLIGHT * stride) {
    Unit units[IN_FLIGHT] = {};
#pragma unroll
    for (u32 k = 0; k < IN_FLIGHT; k++) {
      if (at + k * stride < end) units[k] = load<Unit>(put.source + at + k * stride);
    }
#pragma unroll
    for (u32 k = 0; k < IN_FLIGHT; k++) {
      if (at + k * stride < end) store(put.target + at + k * stride, units[k]);
    }
  }
  u64 edge = index < head ? index : end + index - head;
  if (edge < put.bytes) store(put.target + edge, load<u8>(put.source + edge));
}

INLINE void copy(const Put& put, u32 index, u32 threads) {
  u32 skew = low_bits(put.target) ^ low_bits(put.source);
  if (skew % sizeof(uint4) == 0) copy_in<uint4>(put, index, threads);
  else if (skew % sizeof(u32) == 0) copy_in<u32>(put, index, threads);
  else copy_in<u8>(put, index, threads);
}

// Its waits are reported under this in place of a call's signature.
INLINE Signature signature_of(u32 sequence, OneSidedShape shape, u32 signal, u64 count) { return {sequence, signal << SIGNAL_SHIFT | shape, count}; }

INLINE void finish(const Completion& completion) {
  __syncthreads();
  timing::Timer::end(completion, MESSAGES);
  Reporter::end(completion);
}

// Run by one warp, once all data is on its way. A thread has one signal and one wait at most.
INLINE void signal_and_wait(const OneSided& p, u32 sent) {
  if (threadIdx.x < p.signals) {
    const Counter& signal = p.signal[threadIdx.x];
    store_release(signal.arrived, sent + signal.count);
    __stcg(signal.own, sent + signal.count);
  }
  __syncwarp();
  if (threadIdx.x < p.waits) {
    const Counter& wait = p.wait[threadIdx.x];
    u32 consumed = load_relaxed(wait.own);
    Signature signature = signature_of(consumed, DIRECT_WAIT, wait.index, wait.count);
    auto awaited = [&] { return load_acquire(wait.arrived) - consumed >= wait.count ? NOBODY : wait.peer; };
    if (await(p.completion.state, signature, awaited)) store_relaxed(wait.own, consumed + wait.count);
  }
}

}  // namespace one_sided

// Puts to the peers whose windows are mapped, then signals to them, then waits for them.
ENTRY(ccl_one_sided, OneSided, MAX_THREADS) {
  State* state = p.completion.state;
  Reporter::begin(p.completion);
  // All threads must agree, and this block's own waits may fail later.
  bool failed = __syncthreads_or(__ldcg(&state->failed));
  u32 sent = threadIdx.x < p.signals ? __ldcg(p.signal[threadIdx.x].own) : 0;
  if (!failed) {
#pragma unroll 1
    for (u32 i = 0; i < p.puts; i++) one_sided::copy(p.put[i], blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
    __syncthreads();
    bool is_last = true;
    if (gridDim.x > 1) {
      is_last = threadIdx.x == 0 && (fence(), increment_wrapping(&state->put_blocks, gridDim.x - 1) == gridDim.x - 1);
      if (is_last) fence_device();
      is_last = __syncthreads_or(is_last);
    }
    if (is_last && threadIdx.x < WARP) one_sided::signal_and_wait(p, sent);
  }
  one_sided::finish(p.completion);
}
