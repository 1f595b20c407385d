/* Windows, puts and signals. */

#include "harness.h"

static ncclWindow_t window_on(ncclComm_t comm, void* memory, size_t bytes) {
    ncclWindow_t window;
    OK(ncclCommWindowRegister(comm, memory, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
    return window;
}

static ncclResult_t wait_for(ncclComm_t comm, int peer, int count) {
    return ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = count, .peer = peer}, comm, stream);
}

TEST_ON(HOST_ONLY, every_rank_puts_to_every_rank, 3) {
    enum { COUNT = 700001 };
    ncclComm_t comm = join();
    int *sent = buffer(COUNT * sizeof(int)), *received = buffer(3 * COUNT * sizeof(int));
    ncclWindow_t window = window_on(comm, received, 3 * COUNT * sizeof(int));
    void* start;
    OK(ncclWinGetUserPtr(comm, window, &start));
    CHECK(start == received);
    for (int i = 0; i < COUNT; i++) sent[i] = rank * COUNT + i;
    ncclWaitSignalDesc_t awaited[3];
    for (int peer = 0; peer < 3; peer++) {
        size_t offset = rank * COUNT * sizeof(int);
        OK(ncclPutSignal(sent, COUNT, ncclInt, peer, window, offset, 31, 7, 0, comm, stream));
        OK(ncclSignal(peer, 31, 7, 0, comm, stream));
        awaited[peer] = (ncclWaitSignalDesc_t){.opCnt = 2, .peer = peer, .sigIdx = 31, .ctx = 7};
    }
    OK(finish(ncclWaitSignal(3, awaited, comm, stream), comm));
    for (int i = 0; i < 3 * COUNT; i++) EQUAL(received[i], i);
    OK(ncclCommWindowDeregister(comm, window));
    OK(ncclCommDestroy(comm));
}

TEST_ON(HOST_ONLY, a_group_puts_first_and_waits_last, 2) {
    ncclComm_t comm = join();
    int *data = buffer(3 * sizeof *data), peer = 1 - rank;
    ncclWindow_t window = window_on(comm, data, sizeof *data);
    data[1] = 10 + rank, data[2] = 1;
    OK(ncclGroupStart());
    OK(wait_for(comm, peer, 1));
    /* Rank 1 joins the all-reduce only once it has the signal. */
    if (rank == 0) OK(ncclAllReduce(data + 2, data + 2, 1, ncclInt, ncclSum, comm, stream));
    if (rank == 0) OK(ncclPutSignal(data + 1, 1, ncclInt, peer, window, 0, 0, 0, 0, comm, stream));
    OK(finish(ncclGroupEnd(), comm));
    if (rank == 1) {
        OK(ncclAllReduce(data + 2, data + 2, 1, ncclInt, ncclSum, comm, stream));
        OK(finish(ncclPutSignal(data + 1, 1, ncclInt, peer, window, 0, 0, 0, 0, comm, stream), comm));
    }
    EQUAL(data[0], 10 + peer);
    EQUAL(data[2], 2);
    OK(ncclCommDestroy(comm));
}

TEST_ON(HOST_ONLY, one_thread_puts_for_several_ranks, 1) {
    ncclComm_t comms[2];
    ncclWindow_t windows[2];
    int* data = buffer(4 * sizeof *data);
    OK(ncclCommInitAll(comms, 2, (int[]){0, 0}));
    /* Outside a group, registration must not wait for the other rank. */
    for (int i = 0; i < 2; i++) windows[i] = window_on(comms[i], data + i, sizeof *data);
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) {
        data[2 + i] = 5 + i;
        OK(wait_for(comms[i], 1 - i, 1));
        OK(ncclPutSignal(data + 2 + i, 1, ncclInt, 1 - i, windows[i], 0, 0, 0, 0, comms[i], stream));
    }
    OK(finish(ncclGroupEnd(), comms[0]));
    CHECK(data[0] == 6 && data[1] == 5);
    for (int i = 0; i < 2; i++) OK(ncclCommDestroy(comms[i]));
}

TEST(a_window_on_one_rank_alone_is_a_local_registration, 2) {
    ncclComm_t comm = join();
    ncclWindow_t window = rank == 0 ? window_on(comm, buffer(4096), 4096) : NULL;
    check_works(comm, rank, 2);
    OK(ncclCommWindowDeregister(comm, window));
    if (rank == 0) FAILS(ncclCommWindowDeregister(comm, window), ncclInvalidUsage, "not registered");
    OK(ncclCommDestroy(comm));
}

TEST_ON(HOST_ONLY, bad_one_sided_calls_are_refused_and_write_nothing, 2) {
#define PUT(source, count, target, offset) \
    ncclPutSignal(source, count, ncclInt, peer, target, offset, 0, 0, 0, comm, stream)
    ncclComm_t comm = join();
    int *data = buffer(16 * sizeof *data), *ones = data + 8, peer = 1 - rank;
    ncclWindow_t window = window_on(comm, data, (2 + rank) * sizeof *data);
    for (int i = 0; i < 8; i++) ones[i] = 1;
    REFUSED(PUT(ones, 3 + peer, window, 0), peer ? "of 12 bytes" : "of 8 bytes");
    REFUSED(PUT(ones, 1, window, (size_t)-1), "outside");
    REFUSED(PUT(ones, (size_t)-1 / 2, window, 0), "overflows");
    REFUSED(PUT(NULL, 1, window, 0), "null");
    REFUSED(PUT(ones, 1, NULL, 0), "not registered");
    REFUSED(ncclSignal(2, 0, 0, 0, comm, stream), "no rank 2");
    REFUSED(ncclSignal(peer, 32, 0, 0, comm, stream), "numRmaSig");
    REFUSED(ncclSignal(peer, 0, -1, 0, comm, stream), "`ctx` is -1");
    REFUSED(ncclSignal(peer, 0, 0, 1, comm, stream), "`flags` is 1");
    REFUSED(wait_for(comm, peer, 0), "`opCnt` is 0");
    REFUSED(ncclWaitSignal(1, NULL, comm, stream), "NULL");
    REFUSED(ncclWinGetUserPtr(comm, window, NULL), "NULL");

    OK(ncclGroupStart());
    ncclResult_t outcomes[] = {PUT(ones, 1, window, 0), PUT(ones, 8, window, 0), ncclGroupEnd()};
    EQUAL(outcomes[2], ncclInvalidArgument);

    OK(PUT(ones, 1, window, sizeof *data));
    OK(finish(wait_for(comm, peer, 1), comm));
    for (int i = 0; i < 8; i++) EQUAL(data[i], i == 1);
    check_works(comm, rank, 2);
}

TEST(a_wait_names_a_dead_peer, 2) {
    ncclComm_t comm = join();
    check_works(comm, rank, 2);
    process_barrier();
    if (rank == 1) usleep(50000), die();
    FAILS(finish(wait_for(comm, 1, 1), comm), ncclRemoteError, "rank 1 died");
    OK(ncclCommAbort(comm));
}

TEST(a_group_signals_on_all_communicators_before_it_waits_on_any, 2) {
    ncclComm_t comms[] = {join(), join()};
    OK(ncclGroupStart());
    OK(wait_for(comms[rank], 1 - rank, 1));
    OK(ncclSignal(1 - rank, 0, 0, 0, comms[1 - rank], stream));
    OK(finish(ncclGroupEnd(), comms[rank]));
    for (int i = 0; i < 2; i++) check_works(comms[i], rank, 2);
}
