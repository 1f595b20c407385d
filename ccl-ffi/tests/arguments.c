/* Bad arguments get NCCL's codes and an explanation, and leave the communicator usable. */

#include "harness.h"

#define MISUSED(call, text) FAILS(call, ncclInvalidUsage, text)

TEST(null_corrupt_and_freed_handles_are_refused, 1) {
    ncclComm_t freed = join(), made;
    OK(ncclCommDestroy(freed));
    int number = 0;
    void* handle;
    ncclWindow_t window;
    ncclUniqueId id;
    ncclResult_t state;
    ncclRedOp_t op;
    const ncclComm_t bad[] = {NULL, freed, (ncclComm_t)&number, (ncclComm_t)1};
    for (int i = 0; i < 4; i++) {
        ncclComm_t comm = bad[i];
        const char* text = comm ? "is no communicator" : "the communicator is NULL";
        REFUSED(ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, comm, stream), text);
        REFUSED(ncclSend(&number, 0, ncclInt, 0, comm, stream), text);
        REFUSED(cclAllGatherV(&number, &number, NULL, ncclInt, comm, stream), text);
        REFUSED(ncclCommCount(comm, &number), text);
        REFUSED(ncclCommGetAsyncError(comm, &state), text);
        REFUSED(ncclCommSplit(comm, 0, 0, &made, NULL), text);
        REFUSED(ncclCommShrink(comm, &number, 1, &made, NULL, 0), text);
        REFUSED(ncclCommGetUniqueId(comm, &id), text);
        REFUSED(ncclCommRegister(comm, &number, 4, &handle), text);
        REFUSED(ncclCommWindowRegister(comm, &number, 4, &window, 0), text);
        REFUSED(ncclRedOpCreatePreMulSum(&op, &number, ncclInt, ncclScalarDevice, comm), text);
        ncclResult_t ending = comm ? ncclInvalidArgument : ncclSuccess;
        EQUAL(ncclCommFinalize(comm), ending);
        EQUAL(ncclCommRevoke(comm, 0), ending);
        EQUAL(ncclCommDestroy(comm), ending);
        EQUAL(ncclCommAbort(comm), ending);
    }
}

TEST(null_outputs_are_refused, 1) {
    ncclComm_t comm = join();
    REFUSED(ncclGetVersion(NULL), "`version` is NULL");
    REFUSED(ncclGetUniqueId(NULL), "`uniqueId` is NULL");
    REFUSED(ncclCommInitRank(NULL, 1, new_id(), 0), "`comm` is NULL");
    REFUSED(ncclCommInitAll(NULL, 1, NULL), "`comms` is NULL");
    REFUSED(ncclCommUserRank(comm, NULL), "`rank` is NULL");
    REFUSED(ncclCommGetAsyncError(comm, NULL), "`asyncError` is NULL");
    REFUSED(ncclCommSplit(comm, 0, 0, NULL, NULL), "`newcomm` is NULL");
    REFUSED(ncclMemAlloc(NULL, 8), "`ptr` is NULL");
    OK(ncclMemFree(NULL));
    OK(ncclCommDeregister(comm, NULL));
    OK(ncclCommWindowDeregister(comm, NULL));
}

TEST(bad_set_ups_are_refused, 1) {
    ncclComm_t comm;
    ncclUniqueId id = new_id(), zeros = {0};
    REFUSED(ncclCommInitRank(&comm, 0, id, 0), "0 ranks");
    REFUSED(ncclCommInitRank(&comm, INT_MAX, id, 0), "2147483647 ranks");
    REFUSED(ncclCommInitRank(&comm, 2, id, 2), "rank 2 is not");
    REFUSED(ncclCommInitRank(&comm, 2, id, -1), "rank -1 is not");
    REFUSED(ncclCommInitRank(&comm, 2, zeros, 1), "not made by ccl");
    CHECK(comm == NULL);
    REFUSED(ncclCommInitRankScalable(&comm, 1, 0, 2, &id, NULL), "2 ids");
    REFUSED(ncclCommInitAll(&comm, 1, (int[]){-1}), "`devlist`");
    if (on_gpu) REFUSED(ncclCommInitAll(&comm, 1, (int[]){999}), "999");
    REFUSED(ncclCommGrow(NULL, 2, NULL, 1, &comm, NULL), "`uniqueId` is NULL");

    const ncclConfig_t good = NCCL_CONFIG_INITIALIZER;
    ncclConfig_t config = {0};
    REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "NCCL_CONFIG_INITIALIZER");
    config = good, config.blocking = 2;
    REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "blocking is 2");
    config = good, config.minCTAs = 8, config.maxCTAs = 4;
    REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "maxCTAs is 4");
    cclConfig_t ours = {0};
    REFUSED(cclCommInitRank(&comm, 1, id, 0, &ours), "CCL_CONFIG_INITIALIZER");
    ours = (cclConfig_t)CCL_CONFIG_INITIALIZER, ours.timeout = -1;
    REFUSED(cclCommInitRank(&comm, 1, id, 0, &ours), "timeout is -1");

    ncclComm_t other;
    config = good, config.blocking = 0;
    OK(ncclGroupStart());
    OK(ncclCommInitRank(&other, 2, id, 0));
    REFUSED(ncclCommInitRankConfig(&comm, 2, id, 1, &config), "non-blocking");
    REFUSED(ncclGroupEnd(), "non-blocking");
    REFUSED(settle(other), "non-blocking");
    OK(ncclCommDestroy(other));

    config = good, config.netName = "Pigeon";
    MISUSED(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config), "Pigeon");
    setenv("CCL_TIMEOUT", "soon", true);
    MISUSED(ncclCommInitRank(&comm, 1, id, 0), "CCL_TIMEOUT");
}

TEST(bad_calls_are_refused_and_the_communicator_goes_on, 2) {
    ncclComm_t comm = join(), other = join(), made;
    int* data = buffer(64);
    ncclWindow_t window;
    REFUSED(ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, comm, stream), "12 is no data");
    REFUSED(ncclAllReduce(data, data, 1, -1, ncclSum, comm, stream), "-1 is no data");
    REFUSED(ncclAllReduce(data, data, 1, ncclInt, ncclNumOps, comm, stream), "5 is no operator");
    REFUSED(ncclAllReduce(NULL, data, 1, ncclInt, ncclSum, comm, stream), "null");
    REFUSED(ncclAllReduce(data, data + 1, 2, ncclInt, ncclSum, comm, stream), "overlap");
    REFUSED(ncclAllGather(data, data, SIZE_MAX / 2, ncclInt, comm, stream), "overflows");
    REFUSED(ncclBcast(data, 1, ncclInt, 2, comm, stream), "root 2");
    REFUSED(ncclRecv(data, 1, ncclInt, -1, comm, stream), "`peer` is -1");
    REFUSED(cclAllGatherV(data, data, NULL, ncclInt, comm, stream), "`counts` is NULL");
    REFUSED(ncclCommWindowRegister(comm, data, 0, &window, 0), "empty");
    MISUSED(ncclSend(data, 1, ncclInt, rank, comm, stream), "to itself");
    MISUSED(ncclGroupEnd(), "no group");

    ncclRedOp_t op;
    REFUSED(ncclRedOpCreatePreMulSum(&op, data, ncclInt, 2, comm), "`residence` is 2");
    OK(ncclRedOpCreatePreMulSum(&op, data, ncclInt, ncclScalarHostImmediate, comm));
    REFUSED(ncclAllReduce(data, data, 1, ncclFloat, op, comm, stream), "for int32");
    REFUSED(ncclAllReduce(data, data, 1, ncclInt, op, other, stream), "no operator");
    OK(ncclRedOpDestroy(op, comm));
    REFUSED(ncclRedOpDestroy(op, comm), "no operator");
    REFUSED(ncclRedOpDestroy(ncclAvg, comm), "built in");

    REFUSED(ncclCommShrink(comm, &rank, 0, &made, NULL, NCCL_SHRINK_ABORT), "no rank");
    REFUSED(ncclCommShrink(comm, &rank, 1, &made, NULL, NCCL_SHRINK_ABORT), "the caller's");
    REFUSED(ncclCommShrink(comm, &ranks, 1, &made, NULL, NCCL_SHRINK_ABORT), "rank 2");
    REFUSED(ncclCommGrow(comm, 2, NULL, -1, &made, NULL), "2 ranks already");
    REFUSED(ncclCommRevoke(comm, 1), "`revokeFlags`");
    check_works(comm, rank, ranks);

    OK(ncclCommFinalize(comm));
    REFUSED(ncclCommFinalize(comm), "already");
    MISUSED(cclBarrier(comm, stream), "finalized");
    OK(ncclCommDestroy(comm));
}

TEST(a_refused_call_drops_its_whole_group, 2) {
    ncclComm_t comm = join();
    int* data = buffer(sizeof *data);
    if (rank == 0) {
        OK(ncclGroupStart());
        OK(ncclBcast(data, 1, ncclInt, 1, comm, stream));
        REFUSED(ncclBcast(data, 1, ncclInt, 5, comm, stream), "root 5");
        REFUSED(ncclGroupEnd(), "root 5");
    }
    check_works(comm, rank, ranks);
}

ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t window, size_t offset, int peer, void* id, size_t* at);

TEST_ON(HOST_ONLY, a_later_call_says_that_it_is_missing, 1) {
    MISUSED(ncclGetPeerDeviceLeInfo(NULL, 0, 0, NULL, NULL), "ncclGetPeerDeviceLeInfo: ccl does not have");
}
