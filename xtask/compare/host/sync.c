#define _GNU_SOURCE
#include "sync.h"

#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define ROUNDS 5
#define TRIPS 50

static struct {
    _Alignas(128) atomic_long turn;
    _Alignas(128) atomic_long arrivals;
    // Double-buffered: a fast rank writes its next value while a slow one still reads the last.
    double values[2][MAX_RANKS];
} *shared;

static int me, size;

void require(int holds, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "timer: rank %d: %s\n", me, complaint);
    exit(1);
}

double seconds_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void sync_open(const char *path, int rank, int ranks) {
    me = rank;
    size = ranks;
    require(ranks >= 2 && ranks <= MAX_RANKS, "there must be 2 to 200 ranks");
    int file = open(path, O_RDWR);
    require(file >= 0 && ftruncate(file, sizeof *shared) == 0, "cannot open the shared file");
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(shared != MAP_FAILED, "cannot map the shared file");
}

// No rank sleeps, since a hypervisor moves a core that has been idle.
double sync_max(double value) {
    static long barriers;
    double *values = shared->values[++barriers % 2];
    values[me] = value;
    shared->arrivals++;
    while (shared->arrivals < barriers * size) sched_yield();
    for (int rank = 0; rank < size; rank++)
        if (values[rank] > value) value = values[rank];
    return value;
}

// Ping-pongs a cache line. The quickest round counts, since other ranks may preempt either core.
static double ping_pong(void) {
    static long trips;
    double quickest = 1;
    for (int round = 0; round < ROUNDS; round++) {
        double start = seconds_now();
        for (long end = trips + TRIPS; trips < end; trips++) {
            for (int spins = 1; shared->turn != 2 * trips + me; spins++)
                if (spins % 4096 == 0) sched_yield();
            atomic_store_explicit(&shared->turn, 2 * trips + me + 1, memory_order_release);
        }
        double seconds = seconds_now() - start;
        if (seconds < quickest) quickest = seconds;
    }
    return quickest * 1e9 / (2 * TRIPS);
}

double sync_core_latency(const int cores[2]) {
    double distance = 0;
    if (me < 2) {
        cpu_set_t allowed, only;
        CPU_ZERO(&only);
        CPU_SET(cores[me], &only);
        require(sched_getaffinity(0, sizeof allowed, &allowed) == 0 &&
                    sched_setaffinity(0, sizeof only, &only) == 0,
                "cannot move to a core");
        distance = ping_pong();
        sched_setaffinity(0, sizeof allowed, &allowed);
    }
    return sync_max(distance);
}
