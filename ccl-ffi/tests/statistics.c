/* Counts of calls and of waits. */

#include "harness.h"

TEST(calls_and_waits_are_counted, 2) {
    ncclComm_t comm = join();
    int* data = buffer(10 * sizeof *data);
    for (int call = 0; call < 3; call++) {
        process_barrier();
        if (rank == 1 && call == 2) usleep(400000);
        OK(finish(ncclAllReduce(data, data, 10, ncclInt, ncclSum, comm, stream), comm));
    }
    unsigned long long calls, bytes;
    double seconds, waits[2];
    OK(cclCommGetCallTotals(comm, "AllReduce", &calls, &bytes, &seconds));
    EQUAL(calls, 3);
    EQUAL(bytes, 120);
    OK(cclCommGetWaitTimes(comm, waits, 2));
    EQUAL(waits[rank], 0);
    if (rank == 0) CHECK(waits[1] > 0.1 && seconds > 0.1);
    OK(cclCommGetCallTotals(comm, "broadcast", &calls, NULL, NULL));
    EQUAL(calls, 0);

    FAILS(cclCommGetCallTotals(comm, "sum", &calls, NULL, NULL), ncclInvalidArgument, "all_gather");
    FAILS(cclCommGetCallTotals(comm, NULL, &calls, NULL, NULL), ncclInvalidArgument, "no collective");
    FAILS(cclCommGetWaitTimes(comm, waits, 1), ncclInvalidArgument, "the number of ranks, 2");
    FAILS(cclCommGetWaitTimes(comm, NULL, 2), ncclInvalidArgument, "NULL");
    process_barrier();
}
