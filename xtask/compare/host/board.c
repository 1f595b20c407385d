#define _GNU_SOURCE
#include "board.h"

#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define RALLIES 5
#define TRIPS 50

static struct {
    _Alignas(128) atomic_long ball;
    _Alignas(128) atomic_long arrivals;
    // A quick rank writes its next value while a slow one still reads the last.
    double values[2][MOST_RANKS];
} *board;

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

void board_open(const char *path, int rank, int ranks) {
    me = rank;
    size = ranks;
    require(ranks >= 2 && ranks <= MOST_RANKS, "there must be 2 to 200 ranks");
    int file = open(path, O_RDWR);
    require(file >= 0 && ftruncate(file, sizeof *board) == 0, "cannot open the board");
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(board != MAP_FAILED, "cannot map the board");
}

// No rank sleeps, since a hypervisor moves a core that has been idle.
double board_most(double value) {
    static long meetings;
    double *values = board->values[++meetings % 2];
    values[me] = value;
    board->arrivals++;
    while (board->arrivals < meetings * size) sched_yield();
    for (int rank = 0; rank < size; rank++)
        if (values[rank] > value) value = values[rank];
    return value;
}

// The quickest rally counts, as other ranks may take a turn on either core.
static double play(void) {
    static long trips;
    double quickest = 1;
    for (int rally = 0; rally < RALLIES; rally++) {
        double start = seconds_now();
        for (long end = trips + TRIPS; trips < end; trips++) {
            for (int spins = 1; board->ball != 2 * trips + me; spins++)
                if (spins % 4096 == 0) sched_yield();
            atomic_store_explicit(&board->ball, 2 * trips + me + 1, memory_order_release);
        }
        double seconds = seconds_now() - start;
        if (seconds < quickest) quickest = seconds;
    }
    return quickest * 1e9 / (2 * TRIPS);
}

double board_distance(const int cores[2]) {
    double distance = 0;
    if (me < 2) {
        cpu_set_t allowed, only;
        CPU_ZERO(&only);
        CPU_SET(cores[me], &only);
        require(sched_getaffinity(0, sizeof allowed, &allowed) == 0 &&
                    sched_setaffinity(0, sizeof only, &only) == 0,
                "cannot move to a core");
        distance = play();
        sched_setaffinity(0, sizeof allowed, &allowed);
    }
    return board_most(distance);
}
