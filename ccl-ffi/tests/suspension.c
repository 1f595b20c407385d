/* Suspension, as its callers in reinforcement learning use it. */

#include "harness.h"

static uint64_t statistic(ncclComm_t comm, ncclCommMemStat_t which) {
    uint64_t value;
    OK(ncclCommMemStats(comm, which, &value));
    return value;
}

TEST(a_suspended_communicator_refuses_calls_until_it_resumes, 2) {
    ncclComm_t comm = join();
    check_works(comm, rank, ranks);
    uint64_t suspendable = statistic(comm, ncclStatGpuMemSuspend);
    EQUAL(suspendable > 0, on_gpu);
    EQUAL(statistic(comm, ncclStatGpuMemTotal), suspendable + statistic(comm, ncclStatGpuMemPersist));
    REFUSED(ncclCommMemStats(comm, 4, &suspendable), "no statistic");
    FAILS(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
    OK(ncclCommSuspend(comm, 0));
    EQUAL(statistic(comm, ncclStatGpuMemSuspended), 0);

    OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    EQUAL(statistic(comm, ncclStatGpuMemSuspended), 1);
    EQUAL(statistic(comm, ncclStatGpuMemSuspend), suspendable);
    FAILS(cclBarrier(comm, stream), ncclInvalidUsage, "ncclCommResume");
    FAILS(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "already");
    OK(ncclCommResume(comm));
    check_works(comm, rank, ranks);
    OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    OK(ncclCommDestroy(comm));
}

TEST(one_thread_suspends_several_ranks_in_a_group, 1) {
    ncclComm_t comms[2];
    int* data = buffer(2 * sizeof *data);
    cudaStream_t streams[] = {stream, new_stream()};
    OK(ncclCommInitAll(comms, 2, (int[]){0, 0}));
    data[0] = 3, data[1] = 4;
    for (int step = 0; step < 3; step++) {
        OK(ncclGroupStart());
        for (int i = 0; i < 2; i++) {
            if (step == 0) OK(ncclCommSuspend(comms[i], NCCL_SUSPEND_MEM));
            if (step == 1) OK(ncclCommResume(comms[i]));
            if (step == 2) OK(ncclAllReduce(data + i, data + i, 1, ncclInt, ncclSum, comms[i], streams[i]));
        }
        OK(ncclGroupEnd());
    }
    for (int i = 0; i < 2; i++) OK(ncclCommDestroy(comms[i]));
    CHECK(data[0] == 7 && data[1] == 7);
}
