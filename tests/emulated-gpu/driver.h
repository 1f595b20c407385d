// What the parts of the emulated driver share. One lock guards all its state.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "machine.h"

#define API extern "C" CUresult
#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error
#define TRY(call) \
  if (CUresult failure = (call)) return failure
#define LOCK std::unique_lock guard(emulated::lock)
#define NEEDS_CONTEXT REQUIRE(emulated::context(), INVALID_CONTEXT)

struct CUctx_st {
  int device;
  unsigned references;
};

namespace emulated {

using Guard = std::unique_lock<std::mutex>;
using Work = std::function<void()>;

inline std::mutex lock;

// State is never destroyed, since streams may still be running when the process exits.
template <class T>
T& immortal() {
  return *new T;
}

template <class Out, class Value>
CUresult give(Out* out, Value value) {
  REQUIRE(out, INVALID_VALUE);
  *out = Out(value);
  return CUDA_SUCCESS;
}

// The calling thread's context, or null.
CUcontext context();
CUcontext primary_context(int device);

// These take the lock themselves.
CUresult enqueue(CUstream stream, Work work);
// Fails, as a real driver does, for calls that an ongoing capture forbids.
CUresult check_not_capturing();
// Waits for all streams of the current context.
void wait_for_context();

}  // namespace emulated
