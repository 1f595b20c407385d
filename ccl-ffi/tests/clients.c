/* The calls that PyTorch, XLA and vLLM make of NCCL 2.32, in their order. */

#include "device_api.h"

#include <pthread.h>

enum { COUNT = 20000, BYTES = COUNT * sizeof(int), SIGNAL_PAD_BYTES = 9216 };

static void check_properties(ncclComm_t comm, unsigned release) {
    properties found = STARTING_AS(properties, release);
    OK(ncclCommQueryProperties(comm, &found));
    CHECK(found.rank == rank && found.ranks == ranks && found.has_one_sided_calls);
    CHECK(!found.has_multimem && found.gin == 0 && found.railed_gin == 0);
    if (on_gpu) CHECK(found.has_device_api && found.lsa_teams == 1);
}

static void wait_for(int peer, int signals, ncclComm_t comm) {
    OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = signals, .peer = peer}, comm, stream));
}

static int after(void) { return (rank + 1) % ranks; }
static int before(void) { return (rank + ranks - 1) % ranks; }

/* Room for `parts` times COUNT numbers, which only copy() may touch. */
static int* allocate(int parts) { return shareable(parts * BYTES); }

static int* staging(void) {
    static int* numbers;
    return numbers ? numbers : (numbers = buffer(BYTES));
}

/* Counts up from `first`. */
static void fill(int* part, int first) {
    for (int i = 0; i < COUNT; i++) staging()[i] = first + i;
    copy(part, staging(), BYTES);
}

/* Whether `part` counts up from `first` by `step`, once the stream has finished. */
static bool holds(const int* part, int first, int step, ncclComm_t comm) {
    OK(finish(ncclSuccess, comm));
    copy(staging(), part, BYTES);
    for (int i = 0; i < COUNT; i++) {
        if (staging()[i] != first + step * i) return false;
    }
    return true;
}

/* Whether `part` is the sum of all ranks' fill(part, rank + extra). */
static bool holds_sum(const int* part, int extra, ncclComm_t comm) {
    return holds(part, ranks * (ranks - 1) / 2 + ranks * extra, ranks, comm);
}

static ncclWindow_t symmetric(ncclComm_t comm, void* start, size_t bytes) {
    ncclWindow_t window = NULL;
    OK(finish(ncclCommWindowRegister(comm, start, bytes, &window, NCCL_WIN_COLL_SYMMETRIC), comm));
    CHECK(window);
    return window;
}

static void on_another_thread(void* (*work)(void*), void* argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, argument) == 0 && pthread_join(thread, NULL) == 0);
}

/* ProcessGroupNCCL, built against NCCL 2.28, with symmetric memory and the zero policy. */
TEST(pytorch_2_11, 2) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.size = offsetof(ncclConfig_t, graphUsageMode), config.version = NCCL_VERSION(2, 28, 9);
    config.blocking = 1, config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
    ncclComm_t world, comm;
    OK(ncclCommInitRankConfig(&world, ranks, new_id(), rank, &config));
    OK(ncclCommSplit(world, 0, rank, &comm, &config));

    int *sent = allocate(2 * ranks), *received = sent + ranks * COUNT;
    void* signal_pad;
    symmetric(comm, sent, 2 * ranks * BYTES);
    OK(ncclMemAlloc(&signal_pad, SIGNAL_PAD_BYTES));
    symmetric(comm, signal_pad, SIGNAL_PAD_BYTES);
    /* It asks for barriers across hosts even within one. */
    requirements wanted = {.barriers = 32, .rail_barriers = 32};
    device_comm device;
    if (on_gpu) {
        OK(ncclDevCommCreate(comm, &wanted.resources, &device));
        /* The rank and the size, in the job and then in the LSA team. */
        for (int at = 0; at <= 3; at += 3) EQUAL(device.words[at], rank), EQUAL(device.words[at + 1], ranks);
    }

    for (int peer = 0; peer < ranks; peer++) fill(sent + peer * COUNT, 10 * peer + rank);
    OK(ncclAllGather(sent, received, COUNT, ncclInt, comm, stream));
    CHECK(holds(received + after() * COUNT, after(), 1, comm));
    OK(ncclAlltoAll(sent, received, COUNT, ncclInt, comm, stream));
    CHECK(holds(received + after() * COUNT, 10 * rank + after(), 1, comm));
    OK(ncclAllReduce(sent, sent, COUNT, ncclInt, ncclSum, comm, stream));
    CHECK(holds_sum(sent, 0, comm));

    /* The windows are never deregistered, and their memory may go first. */
    OK(ncclMemFree(sent));
    check_works(comm, rank, ranks);
    for (int i = 0; i < 2; i++) OK(ncclCommFinalize(i ? world : comm));
    for (int i = 0; i < 2; i++) OK(ncclCommDestroy(i ? world : comm));
    /* A static destructor does this, and ignores the result. */
    if (on_gpu) REFUSED(ncclDevCommDestroy(comm, &device), "is no communicator");
}

typedef struct {
    ncclComm_t comm;
    int* start;
    void* registration;
} Segment;

static void* register_segment(void* argument) {
    Segment* segment = argument;
    OK(ncclCommRegister(segment->comm, segment->start, ranks * BYTES, &segment->registration));
    return NULL;
}

/* ProcessGroupNCCL2, whose allocator registers every segment, from any thread. */
TEST(pytorch_2_16, 3) {
    setenv("NCCL_ALGO", "^NVLS", true);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0, config.commName = "default_pg";
    ncclComm_t comm, pair = NULL;
    EQUAL(ncclCommInitRankConfig(&comm, ranks, new_id(), rank, &config), ncclInProgress);
    OK(settle(comm));
    Segment segments[] = {{comm, allocate(ranks), NULL}, {comm, allocate(ranks), NULL}};
    ncclWindow_t windows[2];
    for (int i = 0; i < 2; i++) on_another_thread(register_segment, segments + i);
    for (int i = 0; i < 2; i++) windows[i] = symmetric(comm, segments[i].start, ranks * BYTES);
    int *sent = segments[0].start, *received = segments[1].start;

    ncclCollConfig_t options = NCCL_COLLCONFIG_INITIALIZER;
    options.CTAPolicy = NCCL_CTA_POLICY_ZERO, options.maxCTAs = 4;
    fill(sent, rank);
    OK(ncclAllGatherConfig(sent, received, COUNT, ncclInt, comm, stream, &options));
    CHECK(holds(received + before() * COUNT, before(), 1, comm));

    /* Symmetric memory asks for every peer's address, and does without multimem. */
    for (int peer = 0; on_gpu && peer < ranks; peer++) {
        void *theirs, *multimem = NULL;
        OK(ncclGetPeerDevicePointer(windows[0], 0, peer, &theirs));
        CHECK(holds(theirs, peer, 1, comm));
        CHECK(ncclGetLsaMultimemDevicePointer(windows[0], 0, &multimem) || !multimem);
    }

    /* Its windows put, signal and wait one by one. */
    check_works(comm, rank, ranks);
    fill(sent, 100 + rank);
    OK(ncclPutSignal(sent, COUNT, ncclInt, after(), windows[1], BYTES, 0, 0, 0, comm, stream));
    OK(ncclSignal(after(), 0, 0, 0, comm, stream));
    for (int i = 0; i < 2; i++) wait_for(before(), 1, comm);
    CHECK(holds(received + COUNT, 100 + before(), 1, comm));

    uint64_t stats[4];
    for (int is_suspended = 1; is_suspended >= 0; is_suspended--) {
        OK(finish(is_suspended ? ncclCommSuspend(comm, NCCL_SUSPEND_MEM) : ncclCommResume(comm), comm));
        for (int stat = 0; stat < 4; stat++) OK(ncclCommMemStats(comm, stat, stats + stat));
        EQUAL(stats[ncclStatGpuMemSuspended], is_suspended);
        EQUAL(stats[ncclStatGpuMemTotal], stats[ncclStatGpuMemSuspend] + stats[ncclStatGpuMemPersist]);
    }

    int color = rank == 1 ? NCCL_SPLIT_NOCOLOR : 0;
    OK(finish(ncclCommSplit(comm, color, rank, &pair, &config), comm));
    if (pair) check_works(pair, rank / 2, 2);
    if (pair) OK(ncclCommDestroy(pair));
    OK(ncclCommWindowDeregister(comm, windows[0]));
    OK(ncclCommDeregister(comm, segments[0].registration));
    check_works(comm, rank, ranks);

    /* To reconfigure, it aborts with a segment still registered, and registers that anew. */
    process_barrier();
    OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    OK(settle(comm));
    OK(ncclCommAbort(comm));
    comm = segments[1].comm = join();
    register_segment(segments + 1);
    fill(received, rank);
    OK(ncclAllReduce(received, received, COUNT, ncclInt, ncclSum, comm, stream));
    CHECK(holds_sum(received, 0, comm));
    OK(ncclCommDestroy(comm));
}

/* XLA, under JAX. */
TEST(xla, 3) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1, config.splitShare = 1, config.maxCTAs = 32;
    ncclUniqueId ids[] = {new_id(), {{0}}};
    if (rank == 2) OK(ncclGetUniqueId(ids + 1));
    ids[1] = share(ids[1], 2);
    ncclComm_t clique, comm;
    OK(ncclCommInitRankScalable(&clique, ranks, rank, 2, ids, &config));
    OK(ncclCommSplit(clique, 0, rank, &comm, &config));
    check_properties(comm, NCCL_VERSION(2, 29, 7));

    /* One allocation is the window of several cliques. */
    int *sent = allocate(4), *received = sent + 2 * COUNT;
    ncclWindow_t outer = symmetric(clique, sent, 4 * BYTES), window = symmetric(comm, sent, 4 * BYTES);
    for (int i = 0; i < 2; i++) fill(sent + i * COUNT, rank + i);
    OK(ncclGroupStart());
    for (int at = 0; at < 2 * COUNT; at += COUNT) {
        OK(ncclAllReduce(sent + at, received + at, COUNT, ncclInt, ncclSum, clique, stream));
    }
    OK(ncclGroupEnd());
    CHECK(holds_sum(received, 0, clique) && holds_sum(received + COUNT, 1, clique));

    /* In a permutation, a rank may lack a source or a target. */
    OK(ncclGroupStart());
    if (rank < 2) OK(ncclSend(sent, COUNT, ncclInt, rank + 1, comm, stream));
    if (rank > 0) OK(ncclRecv(received, COUNT, ncclInt, rank - 1, comm, stream));
    OK(ncclGroupEnd());
    CHECK(rank == 0 || holds(received, rank - 1, 1, comm));

    /* The one-sided permutation: a rank tells its source that it is ready, and gets two puts. */
    for (int turn = 0; turn < 2; turn++) {
        for (int i = 0; i < 2; i++) fill(sent + i * COUNT, 100 * turn + 10 * i + rank);
        OK(ncclSignal(before(), 0, 0, 0, comm, stream));
        wait_for(after(), 1, comm);
        OK(ncclGroupStart());
        for (int i = 0; i < 2; i++) {
            size_t at = (2 + i) * BYTES;
            OK(ncclPutSignal(sent + i * COUNT, BYTES, ncclInt8, after(), window, at, 0, 0, 0, comm, stream));
        }
        OK(ncclGroupEnd());
        wait_for(before(), 2, comm);
        for (int i = 0; i < 2; i++) CHECK(holds(received + i * COUNT, 100 * turn + 10 * i + before(), 1, comm));
    }

    OK(ncclCommWindowDeregister(clique, outer));
    OK(ncclCommWindowDeregister(comm, window));
    OK(ncclCommDestroy(clique));
    check_works(comm, rank, ranks);
    OK(ncclCommDestroy(comm));
    OK(ncclMemFree(sent));
}

static void* abort_communicator(void* comm) {
    OK(ncclCommAbort(comm));
    return NULL;
}

/* vLLM, in its batch-invariant mode. */
TEST(vllm, 3) {
    const char* pins[][2] = {{"NCCL_ALGO", "ring,tree;allreduce:tree"}, {"NCCL_PROTO", "Simple"},
                             {"NCCL_MIN_NCHANNELS", "1"}, {"NCCL_MAX_NCHANNELS", "1"}};
    setenv("NCCL_NO_CACHE", "NCCL_ALGO,NCCL_PROTO,NCCL_MIN_NCHANNELS,NCCL_MAX_NCHANNELS", true);
    for (int i = 0; i < 4; i++) setenv(pins[i][0], pins[i][1], true);
    ncclComm_t comm = join();
    check_works(comm, rank, ranks);
    check_properties(comm, NCCL_VERSION(2, 31, 2));

    /* Its uneven gather and scatter are groups of rooted calls, in which one part is empty. */
    int *own = allocate(1), *all = allocate(ranks);
    fill(own, rank);
    OK(ncclGroupStart());
    for (int root = 0; root < ranks; root++) {
        OK(ncclBroadcast(own, all + root * COUNT, root == 1 ? 0 : COUNT, ncclInt, root, comm, stream));
    }
    OK(ncclGroupEnd());
    CHECK(holds(all, 0, 1, comm) && holds(all + 2 * COUNT, 2, 1, comm));
    for (int root = 0; root < ranks; root++) fill(all + root * COUNT, rank + root);
    OK(ncclGroupStart());
    for (int root = 0; root < ranks; root++) {
        OK(ncclReduce(all + root * COUNT, own, root == 1 ? 0 : COUNT, ncclInt, ncclSum, root, comm, stream));
    }
    OK(ncclGroupEnd());
    CHECK(rank == 1 ? holds(own, 1, 1, comm) : holds_sum(own, rank, comm));

    /* It allocates and registers a window while it captures the graph that uses it. */
    if (on_gpu) begin_capture(stream);
    int* sum = allocate(1);
    ncclWindow_t window;
    OK(ncclCommWindowRegister(comm, sum, BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
    if (on_gpu) OK(ncclAllReduce(own, sum, COUNT, ncclInt, ncclSum, comm, stream));
    void* graph = on_gpu ? end_capture(stream) : NULL;
    for (int turn = 0; turn < 2; turn++) {
        fill(own, rank + turn);
        if (on_gpu) OK(DRIVER(cuGraphLaunch, void*, cudaStream_t)(graph, stream));
        if (!on_gpu) OK(ncclAllReduce(own, sum, COUNT, ncclInt, ncclSum, comm, stream));
        CHECK(holds_sum(sum, turn, comm));
        OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
        OK(ncclCommResume(comm));
    }

    /* Weights come from a trainer that never had the pins, so it lifts them for that. */
    for (int i = 0; i < 4; i++) unsetenv(pins[i][0]);
    const char* protocols;
    OK(ncclParamGetParameter("NCCL_PROTO", &protocols, &(int){0}));
    CHECK(*protocols == 0);
    ncclComm_t weights = join();
    fill(own, rank);
    OK(ncclBroadcast(own, own, COUNT, ncclInt, 0, weights, stream));
    CHECK(holds(own, 0, 1, weights));

    /* It ends by abort, from a thread, while the graph lives. */
    on_another_thread(abort_communicator, weights);
    on_another_thread(abort_communicator, comm);
    if (on_gpu) OK(DRIVER(cuGraphExecDestroy, void*)(graph));
}
