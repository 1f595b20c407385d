// Lets the ranks meet in shared memory, so that they need not use the library that is timed.
#include "timer.h"

struct shared *shared;

void barrier(void) {
    static long expected;
    expected += ranks;
    for (shared->arrived++; shared->arrived < expected;) sched_yield();
}

double largest(double value) {
    shared->values[me] = value;
    barrier();
    for (int rank = 0; rank < ranks; rank++) {
        if (shared->values[rank] > value) value = shared->values[rank];
    }
    barrier();
    return value;
}
