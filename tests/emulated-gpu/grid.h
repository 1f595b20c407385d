// Runs a kernel. Each block is a thread of the host, and its threads are fibers.
#pragma once

#include <vector_types.h>

#include <cstddef>
#include <cstdint>

namespace emulated {

constexpr unsigned WARP_THREADS = 32;
constexpr unsigned SHARED_BYTES = 48 << 10;

struct Kernel {
  const char* name;
  void (*entry)(const void* parameters);
  size_t parameter_bytes;
  unsigned max_threads;
  const Kernel* next;

  // Enters the kernel in the list that `find` searches.
  Kernel(const char* name, void (*entry)(const void*), size_t parameter_bytes, unsigned max_threads);
  static const Kernel* find(const char* name);
  void run(unsigned blocks, unsigned threads, const void* parameters) const;
};

// The rest is for kernels.

struct Position {
  uint3 thread, block, threads, blocks;
  char* shared;
};
extern __thread Position position;

// Waits for `threads` at barrier `number`, or with 0 for all that are alive. Counts their votes.
unsigned barrier(unsigned number, unsigned threads, bool vote);
// Waits for the warp, and returns what each of its threads passed.
const uint64_t* exchange(unsigned mask, uint64_t value);
// Called by loads that may be in a spin, so that other threads get to run.
void polled();
// Called by stores that others may be waiting for.
void progressed();
// Called before a block counts itself as ended, which is after the host has been told.
void delay_exit();
// What a real GPU reports as an error of the context ends the process here.
[[noreturn]] void fault(const char* what);

}  // namespace emulated
