/* Failures are reported and name their cause, and the ranks that are left can go on. */

#include "harness.h"

#include <pthread.h>

static ncclResult_t all_reduce(ncclComm_t comm, size_t count) {
    static float* data;
    if (!data) data = buffer(64 * sizeof *data);
    return ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, stream);
}

/* NCCL's clients take a finished stream for success. */
static void check_stream_is_held(void) {
    if (!on_gpu) return;
    usleep(100000);
    CHECK(!is_done(stream));
}

static void await_stream(void) {
    while (!is_done(stream)) usleep(100);
}

/* Lets `victim` die while the others wait for it in a call. */
static void lose(ncclComm_t comm, int victim) {
    check_works(comm, rank, ranks);
    process_barrier();
    if (rank == victim) usleep(50000), die();
    char name[32];
    snprintf(name, sizeof name, "rank %d ", victim);
    FAILS(finish(all_reduce(comm, 1), comm), ncclRemoteError, name);
}

TEST(a_mismatch_shows_both_calls, 2) {
    ncclComm_t comm = join();
    FAILS(finish(all_reduce(comm, rank ? 17 : 23), comm), ncclInvalidUsage, "17");
    CONTAINS(ncclGetLastError(comm), "23");
    EQUAL(settle(comm), ncclInvalidUsage);
    EQUAL(all_reduce(comm, 1), ncclInvalidUsage);
    OK(ncclCommAbort(comm));
    await_stream();
}

TEST(a_rank_that_only_sent_learns_of_a_mismatch, 2) {
    ncclComm_t comm = join();
    int* data = buffer(8 * sizeof *data);
    if (rank == 0) ncclSend(data, 8, ncclInt, 1, comm, stream);
    else EQUAL(finish(ncclRecv(data, 4, ncclInt, 0, comm, stream), comm), ncclInvalidUsage);
    EQUAL(await_error(comm), ncclInvalidUsage);
    OK(ncclCommDestroy(comm));
    await_stream();
}

TEST_ON(GPU_ONLY, a_failed_call_holds_its_stream_until_abort_revoke_or_shrink, 4) {
    ncclComm_t comms[] = {join(), join(), join()}, child;
    cudaStream_t streams[] = {new_stream(), new_stream(), new_stream()};
    if (rank == 3) process_barrier(), die();
    for (int i = 0; i < 3; i++) stream = streams[i], OK(all_reduce(comms[i], 1));
    process_barrier();
    for (int i = 0; i < 3; i++) {
        stream = streams[i];
        EQUAL(await_error(comms[i]), ncclRemoteError);
        check_stream_is_held();
        process_barrier();
        if (i == 0) OK(ncclCommAbort(comms[i]));
        if (i == 1) OK(ncclCommRevoke(comms[i], NCCL_REVOKE_DEFAULT));
        if (i == 2) OK(ncclCommShrink(comms[i], (int[]){3}, 1, &child, NULL, NCCL_SHRINK_ABORT));
        await_stream();
    }
    check_works(child, rank, 3);
}

TEST(a_death_is_named_and_logged_unasked, 3) {
    unsetenv("NCCL_DEBUG");
    capture_output();
    ncclComm_t comm = join();
    lose(comm, 1);
    while (!strstr(captured(), "NCCL WARN")) usleep(1000);
    CONTAINS(captured(), "rank 1 ");
    OK(ncclCommAbort(comm));
    await_stream();
}

TEST(survivors_shrink_and_a_newcomer_grows, 4) {
    const int newcomer = 3;
    ncclUniqueId id = new_id();
    ncclComm_t comm, shrunk = NULL, grown;
    if (rank != newcomer) OK(ncclCommInitRank(&comm, 3, id, rank));
    process_barrier();
    if (rank == 0) die();
    if (rank != newcomer) {
        FAILS(finish(all_reduce(comm, 1), comm), ncclRemoteError, "rank 0 ");
        OK(ncclCommShrink(comm, (int[]){0}, 1, &shrunk, NULL, NCCL_SHRINK_ABORT));
        OK(ncclCommDestroy(comm));
        check_works(shrunk, rank - 1, 2);
    }
    if (rank == 2) OK(ncclCommGetUniqueId(shrunk, &id));
    id = share(id, 2);
    OK(ncclCommGrow(shrunk, 3, rank == 1 ? NULL : &id, rank == newcomer ? 2 : -1, &grown, NULL));
    check_works(grown, rank - 1, 3);
}

TEST(survivors_agree_on_who_is_left, 4) {
    ncclComm_t comm = join(), child;
    lose(comm, 2);
    char calls[256];
    OK(cclCommGetRecentCalls(comm, calls, sizeof calls));
    CONTAINS(calls, "all_reduce");
    OK(cclCommGetRecentCalls(comm, calls, 4));
    EQUAL(strlen(calls), 3);
    OK(cclCommShrinkToSurvivors(comm, &child));
    OK(ncclCommDestroy(comm));
    int old;
    OK(cclCommParentRank(child, 2, &old));
    EQUAL(old, 3);
    check_works(child, rank - (rank > 2), 3);
}

TEST(a_plain_shrink_leaves_the_parent_working, 3) {
    ncclComm_t comm = join(), child;
    if (rank != 1) {
        OK(ncclCommShrink(comm, (int[]){1}, 1, &child, NULL, NCCL_SHRINK_DEFAULT));
        check_works(child, rank / 2, 2);
    }
    check_works(comm, rank, ranks);
}

TEST(a_revoked_communicator_can_only_be_split_or_ended, 2) {
    ncclComm_t comm = join(), child;
    process_barrier();
    if (rank == 1) FAILS(finish(all_reduce(comm, 1), comm), ncclRemoteError, "rank 0 ");
    OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    OK(settle(comm));
    await_stream();
    FAILS(all_reduce(comm, 1), ncclInvalidUsage, "revoked");
    EQUAL(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT), ncclInvalidArgument);
    EQUAL(ncclCommFinalize(comm), ncclInvalidArgument);
    OK(ncclCommSplit(comm, 0, 0, &child, NULL));
    OK(ncclCommDestroy(comm));
    check_works(child, rank, ranks);
}

static void* abort_soon(void* place) {
    ncclComm_t volatile* comm = place;
    while (!*comm) usleep(100);
    usleep(200000);
    OK(ncclCommAbort(*comm));
    return NULL;
}

static pthread_t start_aborter(ncclComm_t* comm) {
    pthread_t thread;
    EQUAL(pthread_create(&thread, NULL, abort_soon, comm), 0);
    return thread;
}

TEST(abort_from_another_thread_ends_a_call, 2) {
    ncclComm_t comm = join();
    check_works(comm, rank, ranks);
    process_barrier();
    if (rank == 0) {
        pthread_t aborter = start_aborter(&comm);
        ncclResult_t result = all_reduce(comm, 1);
        if (!on_gpu) CHECK(result != ncclSuccess), CONTAINS(ncclGetLastError(NULL), "aborted");
        pthread_join(aborter, NULL);
        await_stream();
    }
    process_barrier();
    if (rank == 1) FAILS(finish(all_reduce(comm, 2), comm), ncclRemoteError, "rank 0 ");
    if (rank == 1) OK(ncclCommAbort(comm));
}

TEST(abort_ends_a_set_up_that_waits, 1) {
    ncclComm_t comm = NULL;
    pthread_t aborter = start_aborter(&comm);
    CHECK(ncclCommInitRank(&comm, 2, new_id(), 0) != ncclSuccess);
    CONTAINS(ncclGetLastError(NULL), "aborted");
    pthread_join(aborter, NULL);

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    EQUAL(ncclCommInitRankConfig(&comm, 2, new_id(), 0, &config), ncclInProgress);
    OK(ncclCommAbort(comm));
    check_works(join(), 0, 1);
}

TEST(an_idle_rank_may_leave_by_abort, 3) {
    ncclComm_t comm = join();
    int* data = buffer(sizeof *data);
    check_works(comm, rank, ranks);
    if (rank == 2) OK(ncclCommAbort(comm));
    process_barrier();
    usleep(50000);
    *data = rank + 5;
    if (rank == 0) OK(finish(ncclSend(data, 1, ncclInt, 1, comm, stream), comm));
    if (rank == 1) OK(finish(ncclRecv(data, 1, ncclInt, 0, comm, stream), comm)), EQUAL(*data, 5);
    process_barrier();
    if (rank == 2) return;
    FAILS(finish(all_reduce(comm, 1), comm), ncclRemoteError, "rank 2 ");
    OK(ncclCommAbort(comm));
}

TEST_ON(HOST_ONLY, a_timeout_names_the_rank_that_is_missing, 2) {
    cclConfig_t config = CCL_CONFIG_INITIALIZER;
    config.timeout = 1;
    ncclUniqueId id = new_id();
    ncclComm_t comm;
    if (rank == 0) FAILS(cclCommInitRank(&comm, ranks, id, 0, &config), ncclRemoteError, "rank 1");
    check_works(join(), rank, ranks);
}
