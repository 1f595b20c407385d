// Every line of PTX. The tests' emulated GPU defines CCL_PTX and brings these functions itself.
#ifndef CCL_PTX
#define CCL_PTX

#include "abi.cuh"

#define INLINE __device__ __forceinline__
#define OUTLINED static __device__ __noinline__
#define ENTRY(name, Params, max_threads) \
  extern "C" __global__ void __launch_bounds__(max_threads, 1) name(const __grid_constant__ Params p)

INLINE char* dynamic_shared() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

// Whatever another rank or the host looks at is ordered at system scope.

INLINE u32 load_relaxed(const void* at) {
  u32 value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

INLINE u32 load_acquire(const void* at) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

INLINE void store_relaxed(void* at, u32 value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}

INLINE void store_release(void* at, u32 value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}

INLINE u64 load_relaxed_64(const void* at) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}

INLINE void store_relaxed_64(void* at, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

// One access of sixteen bytes, of which each half arrives whole.

INLINE void load_relaxed_pair(const void* at, u64& low, u64& high) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(at) : "memory");
}

INLINE void load_acquire_pair(const void* at, u64& low, u64& high) {
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(at) : "memory");
}

INLINE void store_relaxed_pair(void* at, u64 low, u64 high) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(low), "l"(high) : "memory");
}

INLINE void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Orders only for this GPU's other threads, which costs less.
INLINE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Adds one, or goes from `last` back to 0. Returns the old value.
INLINE u32 increment_wrapping(u32* at, u32 last) {
  u32 old;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(old) : "l"(at), "r"(last) : "memory");
  return old;
}

// Adds one after all earlier stores have reached the GPU's memory.
INLINE void increment_release(u32* at) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(at) : "memory"); }

// Starts to copy sixteen bytes into shared memory. Nothing waits for them before `await_fetch`.
INLINE void start_fetch(uint4* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(to))), "l"(from) : "memory");
#else
  *to = __ldcv(static_cast<const uint4*>(from));
#endif
}

INLINE void await_fetch() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Bulk data bypasses the L1 cache, which other ranks' stores do not reach. Data that is `streamed`
// is the first to leave the L2 cache, so that staging buffers stay there.

#if __CUDA_ARCH__ >= 800
INLINE u64 cache_policy(bool streamed) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return streamed ? first : normal;
}

INLINE uint4 load_vector(const char* at, bool streamed) {
  uint4 value;
  asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(at), "l"(cache_policy(streamed)));
  return value;
}

INLINE void store_vector(char* at, uint4 value, bool streamed) {
  asm volatile("st.global.cg.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(at), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w), "l"(cache_policy(streamed)));
}
#else
INLINE uint4 load_vector(const char* at, bool) { return __ldcg(reinterpret_cast<const uint4*>(at)); }
INLINE void store_vector(char* at, uint4 value, bool) { __stcg(reinterpret_cast<uint4*>(at), value); }
#endif

// Starts to bring one line into the L2 cache.
INLINE void prefetch(const char* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// A barrier among `threads` threads of the block, which also says whether `ok` holds on all.
INLINE bool barrier_all(u32 barrier, u32 threads, bool ok) {
  u32 result;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.and.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(result)
               : "r"(u32(ok)), "r"(barrier), "r"(threads)
               : "memory");
  return result;
}

// The host lets a launch start while its predecessor drains, so it must wait here.
INLINE void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Hides a value from the optimiser. What depends on it is then recomputed in each iteration of a
// loop, and not kept in registers that the loop needs.
INLINE u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

#endif
