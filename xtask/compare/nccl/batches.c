// Times batches of calls or groups, launched one by one or as a graph.
#include "timer.h"

#include <time.h>

#define BATCH_SECONDS 0.003
#define MAX_CALLS 200
// Up to this size, a batch has at least this many calls, counting each member of a group.
#define SMALL_BYTES (64 << 10)
#define SMALL_CALLS 100
// A call that takes longer than a batch should is timed alone, this many times.
#define SLOW_BATCHES 3

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Seconds for each call, on the slowest rank. A graph, if there is one, holds the calls.
double batch(int calls, void *graph) {
    CUDA(cuStreamSynchronize, stream);
    barrier();
    double start = now();
    if (graph) CUDA(cuGraphLaunch, graph, stream);
    for (int i = 0; !graph && i < calls; i++) call();
    CUDA(cuStreamSynchronize, stream);
    return largest(now() - start) / calls;
}

static void *capture(int calls) {
    void *graph, *replayable;
    CUDA(cuStreamBeginCapture_v2, stream, 1);
    for (int i = 0; i < calls; i++) call();
    CUDA(cuStreamEndCapture, stream, &graph);
    CUDA(cuGraphInstantiateWithFlags, &replayable, graph, 0ull);
    CUDA(cuGraphDestroy, graph);
    batch(calls, replayable);
    return replayable;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

double median(double *times, int count) {
    qsort(times, count, sizeof *times, ascending);
    return times[count / 2];
}

double batched_seconds(size_t bytes) {
    // The first call may open links, so only the second tells how long one takes.
    batch(1, NULL);
    int is_small = bytes <= SMALL_BYTES, calls = 1, batches = SLOW_BATCHES;
    if (batch(1, NULL) < BATCH_SECONDS || is_small) {
        int fewest = s.members > 1 ? 1 : 4;
        double wanted = fewest + BATCH_SECONDS / batch(MAX(fewest, 2), NULL);
        calls = MIN(wanted, MAX_CALLS), batches = BATCHES;
        if (is_small) calls = MAX(calls, (SMALL_CALLS + s.members - 1) / s.members);
    }
    void *graph = s.launch == GRAPH ? capture(calls) : NULL;
    size_t last = next_slot - 1 + (graph ? 0 : batches * calls), first = last + 1 - calls;
    int is_one_slot = slot_at(first) == slot_at(last);
    double times[BATCHES];
    for (int i = 0; i < batches; i++) {
        if (i == batches - 1) clear(last);
        if (i == batches - 1 && !is_one_slot) clear(first);
        times[i] = batch(calls, graph);
    }
    check(last);
    if (!is_one_slot) check(first);
    if (graph) CUDA(cuGraphExecDestroy, graph);
    return median(times, batches);
}
