#include "grid.h"

#include <setjmp.h>
#include <sys/prctl.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "machine.h"

namespace emulated {

__thread Position position;

namespace {

constexpr unsigned MAX_THREADS = 1024;
// The odd size spreads the tops of the stacks over the cache.
constexpr size_t STACK_BYTES = (32 << 10) + 576;
constexpr unsigned POLLS_PER_TURN = 16;
constexpr unsigned NO_THREAD = ~0u;

struct Fiber {
  jmp_buf registers;
  bool started = false;
  unsigned polls = 0;
};

struct Barrier {
  std::vector<unsigned> waiting;
  unsigned votes = 0, result = 0;
};

struct Warp {
  Barrier barrier;
  unsigned alive = 0;
  // Two sets, since a thread may reach the next exchange before others have read this one.
  uint64_t values[2][WARP_THREADS];
  unsigned exchanges = 0;
  // As on Pascal, a thread that spins holds up the warp's other threads.
  unsigned spinning = NO_THREAD;
  std::vector<unsigned> held;
};

// Runs one block at a time. These are pooled, as touching a thousand new stacks is slow.
struct Processor {
  std::unique_ptr<char[]> stacks{new char[MAX_THREADS * STACK_BYTES]};
  alignas(16) char shared[SHARED_BYTES];
  Fiber fibers[MAX_THREADS];
  Warp warps[MAX_THREADS / WARP_THREADS];
  Barrier barriers[16];
  std::deque<unsigned> ready;
  jmp_buf scheduler;
  const Kernel* kernel;
  const void* parameters;
  unsigned alive, idle_turns, nap_us;

  void run(bool backwards);
  void resume(unsigned thread);
  void suspend();
  void release(Barrier& barrier);
  void wait(Barrier& barrier, unsigned threads);
  void run_thread();
};

__thread Processor* processor;
const Kernel* kernels;

void fiber_main() {
  for (Processor* own = processor;;) own->run_thread();
}

__attribute__((noinline)) void Processor::run_thread() {
  kernel->entry(parameters);
  Warp& warp = warps[position.thread.x / WARP_THREADS];
  if (warp.barrier.waiting.size() == --warp.alive) release(warp.barrier);
  if (barriers[0].waiting.size() == --alive) release(barriers[0]);
  progressed();
  suspend();
}

__attribute__((noinline)) void Processor::suspend() {
  if (!_setjmp(fibers[position.thread.x].registers)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) void Processor::resume(unsigned thread) {
  position.thread.x = thread;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].started) _longjmp(fibers[thread].registers, 1);
  fibers[thread].started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {&stacks[thread * STACK_BYTES], 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

void Processor::run(bool backwards) {
  alive = position.threads.x;
  for (unsigned thread = 0; thread < alive; thread++) {
    warps[thread / WARP_THREADS].alive++;
    ready.push_back(backwards ? alive - 1 - thread : thread);
  }
  progressed();
  while (alive) {
    if (ready.empty()) fault("all threads of a block wait at barriers");
    if (idle_turns > ready.size()) {
      usleep(nap_us);
      nap_us = std::min(nap_us + nap_us / 4, 500u);
      idle_turns = 0;
    }
    unsigned thread = ready.front();
    ready.pop_front();
    Warp& warp = warps[thread / WARP_THREADS];
    if (warp.spinning != NO_THREAD && warp.spinning != thread) {
      warp.held.push_back(thread);
      continue;
    }
    warp.spinning = NO_THREAD;
    resume(thread);
    if (warp.spinning != NO_THREAD) continue;
    ready.insert(ready.end(), warp.held.begin(), warp.held.end());
    warp.held.clear();
  }
}

void Processor::release(Barrier& barrier) {
  ready.insert(ready.end(), barrier.waiting.begin(), barrier.waiting.end());
  barrier.waiting.clear();
  barrier.result = barrier.votes;
  barrier.votes = 0;
  progressed();
}

void Processor::wait(Barrier& barrier, unsigned threads) {
  barrier.waiting.push_back(position.thread.x);
  if (barrier.waiting.size() == threads) release(barrier);
  suspend();
}

void run_block(const Kernel* kernel, const void* parameters, Position where, bool backwards) {
  static std::mutex lock;
  static auto& idle = *new std::vector<Processor*>;
  {
    std::lock_guard guard(lock);
    if (idle.empty()) idle.push_back(new Processor);
    processor = idle.back();
    idle.pop_back();
  }
  prctl(PR_SET_TIMERSLACK, 1000);
  position = where;
  position.shared = processor->shared;
  processor->kernel = kernel;
  processor->parameters = parameters;
  processor->run(backwards);
  std::lock_guard guard(lock);
  idle.push_back(processor);
}

}  // namespace

Kernel::Kernel(const char* name, void (*entry)(const void*), size_t parameter_bytes, unsigned max_threads)
    : name(name), entry(entry), parameter_bytes(parameter_bytes), max_threads(max_threads), next(kernels) {
  kernels = this;
}

const Kernel* Kernel::find(const char* name) {
  const Kernel* kernel = kernels;
  while (kernel && strcmp(kernel->name, name)) kernel = kernel->next;
  return kernel;
}

void Kernel::run(unsigned blocks, unsigned threads, const void* parameters) const {
  // A missing barrier tends to show in one order of threads and not in the other.
  static std::atomic<unsigned> launches;
  bool backwards = launches++ % 3 == 1;
  auto run = [&](unsigned block) {
    run_block(this, parameters, {{}, {block}, {threads, 1, 1}, {blocks, 1, 1}}, backwards);
  };
  std::vector<std::thread> others;
  for (unsigned block = 1; block < blocks; block++) others.emplace_back(run, block);
  run(0);
  for (auto& other : others) other.join();
}

unsigned barrier(unsigned number, unsigned threads, bool vote) {
  if (number >= 16 || threads % WARP_THREADS) fault("illegal barrier");
  Barrier& barrier = processor->barriers[number];
  barrier.votes += vote;
  processor->wait(barrier, threads ? threads : processor->alive);
  return barrier.result;
}

const uint64_t* exchange(unsigned mask, uint64_t value) {
  if (mask != ~0u) fault("only whole warps are emulated");
  Warp& warp = processor->warps[position.thread.x / WARP_THREADS];
  uint64_t* values = warp.values[warp.exchanges % 2];
  if (warp.barrier.waiting.empty()) std::fill_n(values, WARP_THREADS, 0);
  values[position.thread.x % WARP_THREADS] = value;
  if (warp.barrier.waiting.size() + 1 == warp.alive) warp.exchanges++;
  processor->wait(warp.barrier, warp.alive);
  return values;
}

void polled() {
  if (++processor->fibers[position.thread.x].polls % POLLS_PER_TURN) return;
  processor->idle_turns++;
  processor->warps[position.thread.x / WARP_THREADS].spinning = position.thread.x;
  processor->ready.push_back(position.thread.x);
  processor->suspend();
}

void progressed() {
  processor->idle_turns = 0;
  processor->nap_us = 16;
}

void delay_exit() {
  static const int milliseconds = setting("EMULATED_EXIT_DELAY_MS", 0);
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

void fault(const char* what) {
  fprintf(stderr, "emulated GPU: %s in %s, block %u, thread %u\n", what, processor->kernel->name,
          position.block.x, position.thread.x);
  abort();
}

}  // namespace emulated
