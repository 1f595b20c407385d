/* Collectives that hold no multiprocessor, under NCCL_CTA_POLICY_ZERO. */

#include "harness.h"

#include <dlfcn.h>

enum { COUNT = 5003, SEGMENT = COUNT * sizeof(int), HALF = 1 << 20 };
enum { ALL_GATHER, ALL_TO_ALL, GATHER, SCATTER, KINDS };

static ncclComm_t comm;
static int *input, *output;

/* Both buffers are in one window. */
static void join_with_window(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
    OK(ncclCommInitRankConfig(&comm, ranks, new_id(), rank, &config));
    input = shareable(2 * HALF), output = input + HALF / sizeof *input;
    ncclWindow_t window;
    OK(ncclCommWindowRegister(comm, input, 2 * HALF, &window, NCCL_WIN_COLL_SYMMETRIC));
}

/* The kernels that this thread has launched since it last asked. Only the emulated GPU says. */
static int launches(void) {
    int (*take)(const char**, unsigned*) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "emulatedTakeLaunch");
    int count = 0;
    while (take && take(&(const char*){0}, &(unsigned){0}) == 0) count++;
    return count;
}

static int value(int turn, int owner, int at) { return (turn * 8 + owner) * 100000 + at; }

static void load(int turn) {
    static int values[8 * COUNT];
    for (int at = 0; at < ranks * COUNT; at++) values[at] = value(turn, rank, at);
    copy(input, values, ranks * SEGMENT);
    copy(output, values, ranks * SEGMENT);
}

/* The root is the last rank. In place, `output` is the only buffer. */
static ncclResult_t call(int kind, bool in_place) {
    int *own = output + rank * COUNT, root = ranks - 1;
    if (kind == ALL_GATHER) return ncclAllGather(in_place ? own : input, output, COUNT, ncclInt, comm, stream);
    if (kind == ALL_TO_ALL) return ncclAlltoAll(input, output, COUNT, ncclInt, comm, stream);
    if (kind == GATHER) return ncclGather(in_place ? own : input, output, COUNT, ncclInt, root, comm, stream);
    return ncclScatter(in_place ? output : input, in_place ? own : output, COUNT, ncclInt, root, comm, stream);
}

static void check(int kind, bool in_place, int turn) {
    static int got[8 * COUNT];
    copy(got, output, ranks * SEGMENT);
    for (int at = 0; at < ranks * COUNT; at++) {
        int segment = at / COUNT, i = at % COUNT, wanted = value(turn, rank, at);
        if (kind == ALL_GATHER || (kind == GATHER && rank == ranks - 1)) wanted = value(turn, segment, in_place ? at : i);
        if (kind == ALL_TO_ALL) wanted = value(turn, segment, rank * COUNT + i);
        if (kind == SCATTER && segment == (in_place ? rank : 0)) wanted = value(turn, ranks - 1, rank * COUNT + i);
        EQUAL(got[at], wanted);
    }
}

static void await_stream(void) {
    while (!is_done(stream)) usleep(100);
}

TEST_ON(GPU_ONLY, four_collectives_on_windows_need_no_kernel, 5) {
    join_with_window();
    for (int turn = 0; turn < 2 * KINDS; turn++) {
        int kind = turn / 2, in_place = turn % 2;
        load(turn);
        launches();
        OK(finish(call(kind, in_place), comm));
        check(kind, in_place, turn);
        begin_capture(stream);
        OK(call(kind, in_place));
        void* graph = end_capture(stream);
        EQUAL(launches(), 0);
        /* One rank calls afresh what the others replay. */
        for (int again = 0; again < 3; again++) {
            load(turn + again + 1);
            if (rank == again) OK(call(kind, in_place));
            else OK(DRIVER(cuGraphLaunch, void*, cudaStream_t)(graph, stream));
            OK(finish(ncclSuccess, comm));
            check(kind, in_place, turn + again + 1);
        }
        OK(DRIVER(cuGraphExecDestroy, void*)(graph));
        check_works(comm, rank, ranks);
    }
    OK(ncclCommDestroy(comm));
}

TEST_ON(GPU_ONLY, copies_keep_their_order_among_kernels_groups_and_streams, 2) {
    join_with_window();
    const cudaStream_t streams[] = {new_stream(), NULL, stream};
    int one = 1, sum;
    copy(input, &one, sizeof one);
    /* Each turn gathers the value, and then adds up the other rank's copy of it. */
    for (int turn = 0; turn < 9; turn++) {
        if (turn % 2) OK(ncclGroupStart());
        OK(ncclAllGather(input, output, 1, ncclInt, comm, streams[turn % 3]));
        OK(ncclAllReduce(output + 1 - rank, input, 1, ncclInt, ncclSum, comm, streams[(turn + 1) % 3]));
        if (turn % 2) OK(ncclGroupEnd());
    }
    OK(ncclCommFinalize(comm));
    copy(&sum, input, sizeof sum);
    EQUAL(sum, 1 << 9);
}

TEST_ON(GPU_ONLY, an_abort_releases_copies_and_no_peer_takes_them_for_success, 3) {
    join_with_window();
    for (int turn = 0; rank < 2 && turn < 3; turn++) OK(call(ALL_GATHER, false));
    process_barrier();
    if (rank == 0) OK(ncclCommAbort(comm)), await_stream();
    process_barrier();
    if (rank == 0) return;
    EQUAL(await_error(comm), ncclRemoteError);
    usleep(50000);
    CHECK(rank == 2 || !is_done(stream));
    OK(ncclCommAbort(comm));
    await_stream();
}

TEST_ON(GPU_ONLY, copies_name_a_dead_peer, 2) {
    join_with_window();
    if (rank == 0) OK(call(ALL_TO_ALL, false));
    process_barrier();
    if (rank == 1) die();
    FAILS(await_error(comm), ncclRemoteError, "rank 1 died");
    OK(ncclCommAbort(comm));
    await_stream();
}

TEST_ON(GPU_ONLY, a_replay_of_copies_names_a_peer_that_has_left, 2) {
    join_with_window();
    begin_capture(stream);
    if (rank == 0) OK(call(ALL_GATHER, false));
    void* graph = end_capture(stream);
    process_barrier();
    if (rank == 1) return OK(ncclCommDestroy(comm));
    OK(DRIVER(cuGraphLaunch, void*, cudaStream_t)(graph, stream));
    FAILS(await_error(comm), ncclRemoteError, "rank 1 exited");
    OK(ncclCommAbort(comm));
    await_stream();
}

TEST_ON(GPU_ONLY, ranks_that_disagree_about_copies_get_an_error, 2) {
    for (int way = 0; way < 2; way++) {
        join_with_window();
        int* outputs[] = {output + rank, rank ? buffer(8) : output};
        OK(ncclAllGather(input, outputs[way], 1, ncclInt, comm, stream));
        FAILS(await_error(comm), ncclInvalidUsage, "NCCL_CTA_POLICY_ZERO");
        CHECK(!is_done(stream));
        process_barrier();
        OK(ncclCommAbort(comm));
        await_stream();
    }
}

TEST_ON(GPU_ONLY, a_replay_of_copies_ends_at_the_timeout, 2) {
    setenv("CCL_TIMEOUT", "2", true);
    join_with_window();
    begin_capture(stream);
    OK(call(ALL_GATHER, false));
    void* graph = end_capture(stream);
    if (rank == 0) OK(DRIVER(cuGraphLaunch, void*, cudaStream_t)(graph, stream));
    FAILS(await_error(comm), ncclRemoteError, "rank 1 has not arrived");
    OK(ncclCommAbort(comm));
    await_stream();
}

TEST_ON(GPU_ONLY, a_local_window_keeps_to_kernels, 2) {
    setenv("NCCL_CTA_POLICY", "2", true);
    comm = join();
    int *data = shareable(2 * sizeof *data), got[2];
    ncclWindow_t window;
    if (rank == 0) OK(ncclCommWindowRegister(comm, data, sizeof got, &window, 0));
    copy(data + rank, &(int){7 + rank}, sizeof *data);
    OK(finish(ncclAllGather(data + rank, data, 1, ncclInt, comm, stream), comm));
    copy(got, data, sizeof got);
    CHECK(got[0] == 7 && got[1] == 8);
    OK(ncclCommDestroy(comm));
}
