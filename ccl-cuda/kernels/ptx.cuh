// Every line of PTX. The tests' emulated GPU defines CCL_PTX and brings these functions itself.
#ifndef CCL_PTX
#define CCL_PTX

#include "abi.cuh"

#define INLINE __device__ __forceinline__
#define OUTLINED static __device__ __noinline__
#define KERNEL(name, max_threads) extern "C" __global__ void __launch_bounds__(max_threads, 1) name

#if __CUDA_ARCH__ >= 700
#define ENTRY(name, Params, max_threads) KERNEL(name, max_threads)(const __grid_constant__ Params p)
#else
// Pascal has no address for a kernel's arguments, so each thread would make a copy of its own.
#define ENTRY(name, Params, max_threads)                                                         \
  INLINE void name##_body(const Params& p);                                                      \
  KERNEL(name, max_threads)(const Params p) {                                                    \
    __shared__ Params copy;                                                                      \
    for (u32 word = threadIdx.x; word < sizeof(Params) / sizeof(u64); word += blockDim.x) {      \
      reinterpret_cast<u64*>(&copy)[word] = reinterpret_cast<const u64*>(&p)[word];              \
    }                                                                                            \
    __syncthreads();                                                                             \
    name##_body(copy);                                                                           \
  }                                                                                              \
  INLINE void name##_body(const Params& p)
#endif

// Pascal has no scopes, acquires or releases. There, volatile accesses and fences give the same order.
#if __CUDA_ARCH__ >= 700
#define RELAXED "relaxed.sys"
#define LOAD_ACQUIRE(operands) "ld.acquire.sys.global." operands
#define STORE_RELEASE "st.release.sys"
#define REDUCE_RELEASE "red.release.gpu"
#define FENCE(scope, level) "fence.acq_rel." scope ";"
#else
#define RELAXED "volatile"
#define LOAD_ACQUIRE(operands) "ld.volatile.global." operands " membar.sys;"
#define STORE_RELEASE "membar.sys; st.volatile"
#define REDUCE_RELEASE "membar.gl; red"
#define FENCE(scope, level) "membar." level ";"
#endif

INLINE char* dynamic_shared() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

// Whatever another rank or the host looks at is ordered at system scope.

INLINE u32 load_relaxed(const void* at) {
  u32 value;
  asm volatile("ld." RELAXED ".global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

INLINE u32 load_acquire(const void* at) {
  u32 value;
  asm volatile(LOAD_ACQUIRE("u32 %0, [%1];") : "=r"(value) : "l"(at) : "memory");
  return value;
}

INLINE void store_relaxed(void* at, u32 value) {
  asm volatile("st." RELAXED ".global.u32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}

INLINE void store_release(void* at, u32 value) {
  asm volatile(STORE_RELEASE ".global.u32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}

INLINE u64 load_relaxed_64(const void* at) {
  u64 value;
  asm volatile("ld." RELAXED ".global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}

INLINE void store_relaxed_64(void* at, u64 value) {
  asm volatile("st." RELAXED ".global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

// One access of sixteen bytes, of which each half arrives whole.

INLINE void load_relaxed_pair(const void* at, u64& low, u64& high) {
  asm volatile("ld." RELAXED ".global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(at) : "memory");
}

INLINE void load_acquire_pair(const void* at, u64& low, u64& high) {
  asm volatile(LOAD_ACQUIRE("v2.u64 {%0, %1}, [%2];") : "=l"(low), "=l"(high) : "l"(at) : "memory");
}

INLINE void store_relaxed_pair(void* at, u64 low, u64 high) {
  asm volatile("st." RELAXED ".global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(low), "l"(high) : "memory");
}

INLINE void fence() { asm volatile(FENCE("sys", "sys") ::: "memory"); }

// Orders only for this GPU's other threads, which costs less.
INLINE void fence_device() { asm volatile(FENCE("gpu", "gl") ::: "memory"); }

// Adds one, or goes from `last` back to 0. Returns the old value.
INLINE u32 increment_wrapping(u32* at, u32 last) {
  u32 old;
  asm volatile("atom.global.inc.u32 %0, [%1], %2;" : "=r"(old) : "l"(at), "r"(last) : "memory");
  return old;
}

// Adds one after all earlier stores have reached the GPU's memory.
INLINE void increment_release(u32* at) { asm volatile(REDUCE_RELEASE ".global.add.u32 [%0], 1;" ::"l"(at) : "memory"); }

// Unlike after an atomicAdd, the kernel may end without waiting for an answer.
INLINE void add_relaxed(u64* at, u64 value) { asm volatile("red.global.add.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory"); }
INLINE void increment_relaxed(u32* at) { asm volatile("red.global.add.u32 [%0], 1;" ::"l"(at) : "memory"); }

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

// Gives `otherwise` unless it is `needed`. A branch would keep the next load from starting.
INLINE uint4 load_vector(const char* at, bool streamed, bool needed, uint4 otherwise) {
  uint4 value = otherwise;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %6, 0; @p ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5; }"
               : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
               : "l"(at), "l"(cache_policy(streamed)), "r"(u32(needed)));
  return value;
}

INLINE void store_vector(char* at, uint4 value, bool streamed) {
  asm volatile("st.global.cg.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(at), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w), "l"(cache_policy(streamed)));
}
#else
INLINE uint4 load_vector(const char* at, bool, bool needed, uint4 otherwise) {
  return needed ? __ldcg(reinterpret_cast<const uint4*>(at)) : otherwise;
}

INLINE void store_vector(char* at, uint4 value, bool) { __stcg(reinterpret_cast<uint4*>(at), value); }
#endif

// Starts to bring one line into the L2 cache.
INLINE void prefetch(const char* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// What `lane` of the warp passes.
INLINE uint4 shuffle(uint4 value, u32 lane) {
  auto word = [&](u32 own) { return __shfl_sync(~0u, own, lane); };
  return {word(value.x), word(value.y), word(value.z), word(value.w)};
}

// A NaN loses to a number, and -0 to +0.
INLINE float larger(float a, float b) { return fmaxf(a, b); }
INLINE double larger(double a, double b) { return fmax(a, b); }

// Lets other warps run for a while.
INLINE void nap() {
#if __CUDA_ARCH__ >= 700
  __nanosleep(100000);
#endif
}

// A barrier among `threads` threads of the block, which also says whether `ok` holds on all.
INLINE bool barrier_all(u32 barrier, u32 threads, bool ok) {
  u32 result;
#if __CUDA_ARCH__ < 700
  // Pascal counts whole warps.
  __syncwarp();
#endif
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
