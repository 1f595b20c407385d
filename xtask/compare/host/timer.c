// Times one library's collective on floats in host memory, and checks the results.
// Usage: timer SYNC_FILE CORE CORE DISTANCE plain|own rotate|reuse COLLECTIVE BYTES...
//
// It prints "time BYTES MICROSECONDS MOVED" for each size. BYTES is the size of the longer buffer,
// and must divide into whole blocks. A hypervisor may move cores between chiplets, which outweighs
// any difference between libraries. So a batch counts only if the two cores are about DISTANCE
// nanoseconds apart before and after it, and MOVED says how many had to count all the same.
// DISTANCE 0 takes every batch. Without sizes it prints "distance NANOSECONDS", the usual one.
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "sync.h"
#include "library.h"

#define BATCH_SECONDS 0.008
#define SLOW_CALL_SECONDS 0.05
#define BATCHES 7
#define BATCHES_OF_SLOW_CALLS 3
#define MOST_REPEATS 20
#define MAX_SLEEPS 600
#define DISTANCE_SAMPLES 41
#define DISTANCE_FACTOR 1.7
#define POOL_FLOATS ((size_t)32 << 20)
#define PAGE_FLOATS 1024
#define LINE_FLOATS 16
#define PERIOD 509

static int me, ranks, cores[2];
static double distance;
static float *input, *output;

// Whole numbers, whose sum over 200 ranks a float still holds exactly.
static float value(int rank, size_t index) { return (float)(1 + index % PERIOD + PERIOD * rank); }

static float total(size_t index) { return ranks * value(0, index) + PERIOD * (ranks * (ranks - 1) / 2); }

// Element i of the output, for blocks of n elements in buffers that start at `at` of the pools.
static float all_reduced(size_t at, size_t i, size_t n) { return (void)n, total(at + i); }
static float gathered(size_t at, size_t i, size_t n) { return value(i / n, at + i % n); }
static float scattered(size_t at, size_t i, size_t n) { return total(at + me * n + i); }
static float from_root(size_t at, size_t i, size_t n) { return (void)n, me ? value(0, at + i) : -1; }
static float transposed(size_t at, size_t i, size_t n) { return value(i / n, at + me * n + i % n); }
static float shifted(size_t at, size_t i, size_t n) {
    return (void)n, value((me + ranks - 1) % ranks, at + i);
}

static const struct collective {
    const char *name;
    library_call *call;
    float (*expected)(size_t at, size_t i, size_t n);
    int input_per_rank, output_per_rank;
} collectives[] = {
    {"all_reduce", library_all_reduce, all_reduced, 0, 0},
    {"all_gather", library_all_gather, gathered, 0, 1},
    {"reduce_scatter", library_reduce_scatter, scattered, 1, 0},
    {"broadcast", library_broadcast, from_root, 0, 0},
    {"alltoall", library_alltoall, transposed, 1, 1},
    {"sendrecv", library_sendrecv, shifted, 0, 0},
};

// Calls of one size, which take the slots of the pools in turn.
struct series {
    const struct collective *collective;
    size_t n, stride, slots, next, calls;
};

// Seconds for each call, on the slowest rank.
static double time_batch(struct series *series, long calls) {
    library_barrier();
    double start = seconds_now();
    for (long left = calls; left > 0; left--) {
        size_t at = series->next * series->stride;
        series->collective->call(input + at, output + at, series->n);
        if (++series->next == series->slots) series->next = 0;
    }
    series->calls += calls;
    return sync_max(seconds_now() - start) / calls;
}

static int is_in_place(void) {
    double now = distance ? sync_core_latency(cores) : 0;
    return now <= DISTANCE_FACTOR * distance && distance <= DISTANCE_FACTOR * now;
}

// Sleeps for a random time, so that the hypervisor may move the idle core.
static void random_sleep(void) { usleep(500 << rand() % 8); }

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, int count) {
    qsort(values, count, sizeof *values, ascending);
    return values[count / 2];
}

static double median_time(struct series *series, int *moved) {
    long calls = 1;
    double times[BATCHES], first;
    time_batch(series, 1);
    while ((first = time_batch(series, calls)) * calls < BATCH_SECONDS) calls *= 2;
    int batches = first < SLOW_CALL_SECONDS ? BATCHES : BATCHES_OF_SLOW_CALLS;
    int is_placed = is_in_place(), is_warm = is_placed, repeats = 0, sleeps = 0;
    for (int done = 0; done < batches;) {
        for (; !is_placed && sleeps < MAX_SLEEPS; sleeps++) {
            random_sleep();
            is_placed = is_in_place();
        }
        // Cores that have moved have cold caches.
        if (!is_warm) time_batch(series, calls);
        times[done] = time_batch(series, calls);
        int was_placed = is_placed;
        is_placed = is_in_place();
        is_warm = was_placed && is_placed;
        if (is_warm || ++repeats > MOST_REPEATS) done++, *moved += !is_warm;
    }
    return median(times, batches);
}

static void report(const struct collective *collective, size_t bytes, size_t pool) {
    size_t floats = bytes / sizeof(float);
    size_t n = floats / (collective->input_per_rank || collective->output_per_rank ? ranks : 1);
    require(n > 0 && n <= INT_MAX, "a block must have 1 to INT_MAX elements");
    size_t stride = (floats + LINE_FLOATS - 1) / LINE_FLOATS * LINE_FLOATS;
    struct series series = {collective, n, stride, pool > stride ? pool / stride : 1, 0, 0};
    int moved = 0;
    double seconds = median_time(&series, &moved);
    size_t outputs = collective->output_per_rank ? n * ranks : n;
    for (size_t slot = 0; slot < series.slots && slot < series.calls; slot++) {
        for (size_t at = slot * stride, i = 0; i < outputs; i++) {
            require(output[at + i] == collective->expected(at, i, n), "a result is wrong");
            output[at + i] = -1;
        }
    }
    if (me == 0) printf("time %zu %.4f %d\n", bytes, seconds * 1e6, moved);
}

static void report_distance(void) {
    double samples[DISTANCE_SAMPLES];
    for (int i = 0; i < DISTANCE_SAMPLES; i++) {
        random_sleep();
        samples[i] = sync_core_latency(cores);
    }
    if (me == 0) printf("distance %.0f\n", median(samples, DISTANCE_SAMPLES));
}

static void report_sizes(int is_own, size_t pool, const char *name, char **sizes) {
    const struct collective *chosen = NULL;
    for (size_t i = 0; i < sizeof collectives / sizeof *collectives; i++)
        if (strcmp(name, collectives[i].name) == 0) chosen = &collectives[i];
    require(chosen != NULL, "there is no such collective");
    size_t capacity = pool;
    for (char **size = sizes; *size; size++)
        while (capacity * sizeof(float) < strtoull(*size, NULL, 10)) capacity += PAGE_FLOATS;
    for (float **buffer = &input; !output; buffer = &output) {
        *buffer = is_own ? library_allocate(capacity)
                         : aligned_alloc(PAGE_FLOATS * sizeof(float), capacity * sizeof(float));
        require(*buffer != NULL, "out of memory");
    }
    for (size_t i = 0; i < capacity; i++) input[i] = value(me, i), output[i] = -1;
    for (char **size = sizes; *size; size++) report(chosen, strtoull(*size, NULL, 10), pool);
}

int main(int argc, char **argv) {
    require(argc == 4 || argc > 8, "see the usage at the top of timer.c");
    library_start(&me, &ranks);
    sync_open(argv[1], me, ranks);
    cores[0] = atoi(argv[2]);
    cores[1] = atoi(argv[3]);
    if (argc == 4) {
        report_distance();
    } else {
        distance = atof(argv[4]);
        size_t pool = strcmp(argv[6], "rotate") == 0 ? POOL_FLOATS : 0;
        report_sizes(strcmp(argv[5], "own") == 0, pool, argv[7], argv + 8);
    }
    library_finish();
    return 0;
}
