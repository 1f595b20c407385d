// Lets a host compiler read the kernels. It replaces ptx.cuh, and what CUDA C++ has built in.
#pragma once
#define CCL_PTX

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <math.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "grid.h"

using std::max;
using std::min;

#define INLINE inline
#define OUTLINED static __attribute__((noinline))
#define ENTRY(name, Params, max_threads)                                                                     \
  static void name(const Params& p);                                                                         \
  static emulated::Kernel name##_entry(#name, [](const void* p) { name(*static_cast<const Params*>(p)); }, \
                                       sizeof(Params), max_threads);                                         \
  static void name(const Params& p)

#undef __shared__
#define __shared__ static thread_local
#define threadIdx emulated::position.thread
#define blockIdx emulated::position.block
#define blockDim emulated::position.threads
#define gridDim emulated::position.blocks

namespace emulated {

using Word = unsigned;
using Wide = unsigned long long;

template <class T, size_t ALIGNMENT = sizeof(T)>
T* aligned(const void* at) {
  if (reinterpret_cast<uintptr_t>(at) % ALIGNMENT) fault("misaligned address");
  return static_cast<T*>(const_cast<void*>(at));
}

template <class T>
T poll(const void* at) {
  polled();
  return __atomic_load_n(aligned<T>(at), __ATOMIC_ACQUIRE);
}

template <class T>
void publish(void* at, T value) {
  __atomic_store_n(aligned<T>(at), value, __ATOMIC_RELEASE);
  progressed();
}

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace emulated

inline char* dynamic_shared() { return emulated::position.shared; }
inline auto load_relaxed(const void* at) { return emulated::poll<emulated::Word>(at); }
inline auto load_relaxed_64(const void* at) { return emulated::poll<emulated::Wide>(at); }
inline auto load_acquire(const void* at) { return load_relaxed(at); }
inline void store_relaxed(void* at, emulated::Word value) { emulated::publish(at, value); }
inline void store_relaxed_64(void* at, emulated::Wide value) { emulated::publish(at, value); }
inline void store_release(void* at, emulated::Word value) { store_relaxed(at, value); }
inline void fence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline unsigned atomicAdd(unsigned* at, unsigned value) { return __atomic_fetch_add(at, value, __ATOMIC_SEQ_CST); }
inline emulated::Wide atomicAdd(emulated::Wide* at, emulated::Wide value) { return __atomic_fetch_add(at, value, __ATOMIC_SEQ_CST); }

inline emulated::Wide atomicMax(emulated::Wide* at, emulated::Wide value) {
  emulated::Wide old = __atomic_load_n(at, __ATOMIC_RELAXED);
  while (old < value && !__atomic_compare_exchange_n(at, &old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) {}
  return old;
}

inline void fence_device() { fence(); }

inline unsigned increment_wrapping(unsigned* at, unsigned last) {
  unsigned old = __atomic_load_n(at, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(at, &old, old >= last ? 0 : old + 1, false, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) {}
  return old;
}

inline void add_relaxed(emulated::Wide* at, emulated::Wide value) { atomicAdd(at, value); }
inline void increment_relaxed(unsigned* at) { atomicAdd(at, 1); }
inline void increment_release(unsigned* at) { emulated::delay_exit(), atomicAdd(at, 1), emulated::progressed(); }
inline void start_fetch(uint4* to, const void* from) { *to = *emulated::aligned<uint4>(from); }
inline void await_fetch() {}
inline void prefetch(const char*) {}
inline bool barrier_all(unsigned number, unsigned threads, bool ok) { return !emulated::barrier(number, threads, !ok); }
inline void await_predecessor() {}
inline unsigned opaque(unsigned value) { return value; }

inline emulated::Wide nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void load_relaxed_pair(const void* at, emulated::Wide& low, emulated::Wide& high) {
  auto halves = emulated::aligned<emulated::Wide, 16>(at);
  low = load_relaxed_64(halves), high = __atomic_load_n(halves + 1, __ATOMIC_ACQUIRE);
}

inline void load_acquire_pair(const void* at, emulated::Wide& low, emulated::Wide& high) { load_relaxed_pair(at, low, high); }

inline void store_relaxed_pair(void* at, emulated::Wide low, emulated::Wide high) {
  auto halves = emulated::aligned<emulated::Wide, 16>(at);
  store_relaxed_64(halves, low), store_relaxed_64(halves + 1, high);
}

template <class T>
T __ldcg(const T* at) {
  return *emulated::aligned<T>(at);
}

template <class T>
void __stcg(T* at, T value) {
  *emulated::aligned<T>(at) = value;
}

inline uint4 load_vector(const char* at, bool, bool needed, uint4 otherwise) { return needed ? *emulated::aligned<uint4>(at) : otherwise; }
inline void store_vector(char* at, uint4 value, bool) { *emulated::aligned<uint4>(at) = value; }
inline unsigned atomicExch(unsigned* at, unsigned value) { return __atomic_exchange_n(at, value, __ATOMIC_SEQ_CST); }
inline void nap() { emulated::polled(); }

template <class Float>
Float larger(Float a, Float b) {
  return a != a || (a == b ? signbit(a) : a < b) ? b : a;
}

inline void __syncthreads() { emulated::barrier(0, 0, false); }
inline bool __syncthreads_or(bool vote) { return emulated::barrier(0, 0, vote); }
inline void __syncwarp(unsigned mask = ~0u) { emulated::exchange(mask, 0); }

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const uint64_t* votes = emulated::exchange(mask, vote);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < emulated::WARP_THREADS; lane++) bits |= votes[lane] << lane;
  return bits;
}

inline bool __all_sync(unsigned mask, bool vote) { return !__ballot_sync(mask, !vote); }

inline unsigned __shfl_sync(unsigned mask, unsigned value, unsigned lane) { return emulated::exchange(mask, value)[lane]; }

inline uint4 shuffle(uint4 value, unsigned lane) {
  uint64_t halves[2];
  memcpy(halves, &value, sizeof value);
  for (uint64_t& half : halves) half = emulated::exchange(~0u, half)[lane];
  return emulated::same_bits<uint4>(ulonglong2{halves[0], halves[1]});
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned bits) { return (uint64_t(high) << 32 | low) >> bits % 32; }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(unsigned bits) { return emulated::same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulated::same_bits<unsigned>(value); }
inline double __longlong_as_double(long long bits) { return emulated::same_bits<double>(bits); }
inline long long __double_as_longlong(double value) { return emulated::same_bits<long long>(value); }
