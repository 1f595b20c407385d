/* The options of a communicator, and those of one call. */

#include "harness.h"

enum { COUNT = 1001, NO_TIMING = 2 };

static void run_every_collective(ncclComm_t comm, const ncclCollConfig_t* config) {
    int *in = buffer(2 * ranks * COUNT * sizeof *in), *out = in + ranks * COUNT;
    int root = 1, last = ranks * COUNT - 1, rank_sum = ranks * (ranks - 1) / 2;
    for (int i = 0; i <= last; i++) in[i] = 10 * i + rank;
#define RUN(call, ...) \
    OK(finish(nccl##call##Config(in, out, COUNT, __VA_ARGS__, stream, config), comm))
    RUN(AllReduce, ncclInt, ncclMax, comm);
    EQUAL(out[COUNT - 1], 10 * (COUNT - 1) + ranks - 1);
    RUN(Reduce, ncclInt, ncclSum, root, comm);
    EQUAL(out[1], rank == root ? 10 * ranks + rank_sum : 10 + ranks - 1);
    RUN(Broadcast, ncclInt, root, comm);
    EQUAL(out[COUNT - 1], 10 * (COUNT - 1) + root);
    RUN(AllGather, ncclInt, comm);
    for (int peer = 0; peer < ranks; peer++) EQUAL(out[peer * COUNT + 1], 10 + peer);
    RUN(ReduceScatter, ncclInt, ncclMin, comm);
    EQUAL(out[1], 10 * (rank * COUNT + 1));
    RUN(AlltoAll, ncclInt, comm);
    for (int peer = 0; peer < ranks; peer++) EQUAL(out[peer * COUNT], 10 * rank * COUNT + peer);
    RUN(Gather, ncclInt, root, comm);
    if (rank == root) EQUAL(out[last], 10 * (COUNT - 1) + ranks - 1);
    RUN(Scatter, ncclInt, root, comm);
    EQUAL(out[0], 10 * rank * COUNT + root);
#undef RUN
}

TEST(every_collective_takes_a_config_or_none, 3) {
    ncclComm_t comm = join();
    run_every_collective(comm, NULL);
    ncclConfigExt_t extension = {.key = {77, 1}, .val.i = 5};
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.ext = &extension, config.userProfilerTag = 9, config.algSelection = "";
    config.minCTAs = 1, config.maxCTAs = 2, config.nvlsCTAs = 4, config.cgaClusterSize = 2;
    config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
    run_every_collective(comm, &config);
    /* NCCL 2.31's struct ends before the event. */
    config.size = offsetof(ncclCollConfig_t, launchCompletionEvent);
    config.launchCompletionEvent = (cudaEvent_t)1;
    config.algSelection = "no such kernel", config.forceAlgSelection = 0;
    run_every_collective(comm, &config);
}

TEST(a_bad_config_refuses_its_call_and_its_group, 1) {
    ncclComm_t comm = join();
    int* data = buffer(sizeof *data);
    const ncclCollConfig_t fresh = NCCL_COLLCONFIG_INITIALIZER;
    ncclCollConfig_t config = {0};
#define SUM() ncclAllReduceConfig(data, data, 1, ncclInt, ncclSum, comm, stream, &config)
    REFUSED(SUM(), "NCCL_COLLCONFIG_INITIALIZER");
    config = fresh, config.CTAPolicy = 4;
    REFUSED(SUM(), "CTAPolicy is 4");
    config = fresh, config.forceAlgSelection = 2;
    OK(ncclGroupStart());
    REFUSED(SUM(), "forceAlgSelection is 2");
    REFUSED(ncclGroupEnd(), "forceAlgSelection is 2");

    config = fresh;
    const char* unmet[] = {"spiral", "ring,spiral", "PAT", "^", ",", "RING+TREE", "SIMPLE", "\xff"};
    for (size_t i = 0; i < sizeof unmet / sizeof *unmet; i++) {
        config.algSelection = unmet[i];
        REFUSED(SUM(), "names nothing for all_reduce");
    }
    const char* met[] = {"RING", " ring_ll , PAT", "^NVLS", "RING+^RING_LL", "SYMK_RSxLD_AGxST"};
    for (size_t i = 0; i < sizeof met / sizeof *met; i++) {
        config.algSelection = met[i];
        OK(SUM());
    }
#undef SUM
    check_works(comm, 0, 1);
}

/* Sums rows whose result depends on the order, and checks that all have the first row's bits. */
static void check_one_order(ncclComm_t comm, const ncclCollConfig_t* config) {
    enum { ROW = 256, MOST_ROWS = 300 };
    float *in = buffer(2 * MOST_ROWS * ROW * sizeof *in), *out = in + MOST_ROWS * ROW, first[ROW];
    for (int i = 0; i < MOST_ROWS * ROW; i++) in[i] = 1.0f / (1 + (i % ROW * (rank + 3)) % 97);
    for (int rows = 1; rows <= MOST_ROWS; rows = 12 * rows + 12) {
        ncclResult_t result =
            ncclAllReduceConfig(in, out, rows * ROW, ncclFloat, ncclSum, comm, stream, config);
        OK(finish(result, comm));
        if (rows == 1) memcpy(first, out, sizeof first);
        for (int row = 0; row < rows; row++) CHECK(!memcmp(out + row * ROW, first, sizeof first));
    }
}

TEST(a_selected_tree_sums_in_one_order_or_says_that_it_cannot, 3) {
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.algSelection = "tree, PAT";
    setenv("CCL_ALGO", "one-shot,two-shot", true);
    check_one_order(join(), &config);
    unsetenv("CCL_ALGO");
    setenv("CCL_REPRODUCIBLE", "1", true);
    check_one_order(join(), &config);
    unsetenv("CCL_REPRODUCIBLE");
    setenv("NCCL_ALGO", "allreduce:tree", true);
    check_one_order(join(), &config);

    setenv("NCCL_ALGO", "ring", true);
    ncclComm_t comm = join();
    int* data = buffer(sizeof *data);
    REFUSED(ncclAllReduceConfig(data, data, 1, ncclInt, ncclSum, comm, stream, &config), "ring lacks");
    unsetenv("NCCL_DEBUG");
    capture_output();
    ncclResetDebugInit();
    *data = 1, config.forceAlgSelection = 0;
    OK(finish(ncclAllReduceConfig(data, data, 1, ncclInt, ncclSum, comm, stream, &config), comm));
    EQUAL(*data, ranks);
    CONTAINS(captured(), "CCL_REPRODUCIBLE=1");
}

TEST(a_communicator_takes_every_option, 2) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm, child;
    config.launchOrderImplicit = 2;
    REFUSED(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config), "launchOrderImplicit is 2");
    config.launchOrderImplicit = 1, config.numRmaCtx = -1;
    REFUSED(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config), "numRmaCtx is -1");
    config.numRmaCtx = 2, config.numRmaSig = 3, config.rmaEagerInit = 1;
    config.CTAPolicy = NCCL_CTA_POLICY_ZERO, config.nChannelsPerNetPeer = 2;
    config.nvlinkCentricSched = 1, config.graphUsageMode = 0, config.maxP2pPeers = 1;
    config.graphStreamOrdering = 0, config.hostCftMode = ncclHostCftFallback;
    config.nvlsHostMode = ncclNvlsHostModeDisable;
    OK(ncclCommInitRankConfig(&comm, ranks, new_id(), rank, &config));
    OK(ncclCommSplit(comm, 0, 0, &child, NULL));
    run_every_collective(child, NULL);
}

static cudaEvent_t new_event(void) {
    cudaEvent_t event;
    OK(DRIVER(cuEventCreate, cudaEvent_t*, unsigned)(&event, NO_TIMING));
    return event;
}

/* A new stream that waits for `event`. */
static cudaStream_t stream_after(cudaEvent_t event) {
    cudaStream_t waiter = new_stream();
    OK(DRIVER(cuStreamWaitEvent, cudaStream_t, cudaEvent_t, unsigned)(waiter, event, 0));
    return waiter;
}

/* Rank 0 waits for the events, while rank 1 holds back each call in turn. */
TEST_ON(GPU_ONLY, a_launch_event_follows_earlier_calls_but_not_its_own, 2) {
    ncclComm_t comm = join();
    int* data = buffer(sizeof *data);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.launchCompletionEvent = new_event();
    check_works(comm, rank, ranks);
    for (size_t count = 0; count < 2; count++) {
        *data = 1;
        if (rank == 1) process_barrier();
        OK(cclBarrier(comm, new_stream()));
        if (rank == 1) process_barrier();
        OK(ncclAllReduceConfig(data, data, count, ncclInt, ncclSum, comm, stream, &config));
        if (rank == 0) {
            cudaStream_t waiter = stream_after(config.launchCompletionEvent);
            usleep(20000);
            CHECK(!is_done(waiter));
            process_barrier();
            while (!is_done(waiter)) usleep(100);
            process_barrier();
        }
        OK(finish(ncclSuccess, comm));
        EQUAL(*data, count + 1);
    }
    OK(ncclGroupStart());
    OK(ncclAllGatherConfig(data, data, 0, ncclInt, comm, stream, &config));
    EQUAL(ncclAllGatherConfig(data, data, 0, ncclInt, comm, stream, &config), ncclInvalidUsage);
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "two launchCompletionEvents");
}

TEST_ON(GPU_ONLY, a_launch_event_draws_its_waiter_into_a_graph, 2) {
    ncclComm_t comm = join(), other = join();
    int* data = buffer(2 * sizeof *data);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.launchCompletionEvent = new_event();
    cudaEvent_t ended = new_event();
    cudaStream_t waiter = new_stream();
    int (*await)(cudaStream_t, cudaEvent_t, unsigned) = driver_function("cuStreamWaitEvent");
    begin_capture(stream);
    OK(ncclAllReduceConfig(data, data, 1, ncclInt, ncclSum, comm, stream, &config));
    OK(await(waiter, config.launchCompletionEvent, 0));
    OK(ncclAllReduce(data + 1, data + 1, 1, ncclInt, ncclSum, other, waiter));
    OK(DRIVER(cuEventRecord, cudaEvent_t, cudaStream_t)(ended, waiter));
    OK(await(stream, ended, 0));
    void* graph = end_capture(stream);
    data[0] = 1, data[1] = 3;
    for (int turn = 0; turn < 2; turn++) OK(DRIVER(cuGraphLaunch, void*, cudaStream_t)(graph, stream));
    OK(finish(ncclSuccess, comm));
    CHECK(data[0] == 4 && data[1] == 12);
}

/* Ordered communicators cannot share a context with a rank of their own, and say so. */
TEST_ON(GPU_ONLY, the_config_asks_for_launch_order_unless_the_variable_says_otherwise, 1) {
    setenv("NCCL_DEBUG", "WARN", true);
    capture_output();
    ncclResetDebugInit();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.launchOrderImplicit = 1;
    for (int is_overridden = 1; is_overridden >= 0; is_overridden--) {
        setenv("NCCL_LAUNCH_ORDER_IMPLICIT", is_overridden ? "0" : "", true);
        ncclComm_t comms[2];
        ncclUniqueId id = new_id();
        OK(ncclGroupStart());
        for (int own = 0; own < 2; own++) OK(ncclCommInitRankConfig(comms + own, 2, id, own, &config));
        OK(ncclGroupEnd());
        EQUAL(!strstr(captured(), "NCCL_LAUNCH_ORDER_IMPLICIT does not apply"), is_overridden);
    }
}

/* Ranks that differ in the zero policy get an error, so rank 0 simply has what rank 1 should get. */
TEST_ON(GPU_ONLY, the_policy_is_the_variables_then_the_calls_then_the_parents, 2) {
    enum { UNSET = NCCL_CONFIG_UNDEF_INT, ZERO = NCCL_CTA_POLICY_ZERO, PART = 1 << 16 };
    const struct {
        const char* variable;
        int of_parent, of_call, outcome;
    } cases[] = {{"", ZERO, UNSET, ZERO},
                 {"", UNSET, ZERO, ZERO},
                 {"", ZERO, 0, 0},
                 {"default|zero", 0, 0, ZERO},
                 {"1", ZERO, ZERO, 0}};
    char* data = shareable(2 * PART);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        ncclCollConfig_t options = NCCL_COLLCONFIG_INITIALIZER;
        config.CTAPolicy = rank == 0 ? cases[i].outcome : cases[i].of_parent;
        if (rank == 1) options.CTAPolicy = cases[i].of_call;
        if (rank == 1) setenv("NCCL_CTA_POLICY", cases[i].variable, true);
        ncclComm_t parent, comm;
        ncclWindow_t window;
        OK(ncclCommInitRankConfig(&parent, ranks, new_id(), rank, &config));
        OK(ncclCommSplit(parent, 0, 0, &comm, rank == 0 ? &config : NULL));
        OK(ncclCommWindowRegister(comm, data, 2 * PART, &window, NCCL_WIN_COLL_SYMMETRIC));
        const char* own = data + rank * PART;
        OK(finish(ncclAllGatherConfig(own, data, PART, ncclChar, comm, stream, &options), comm));
        OK(ncclCommDestroy(comm));
        OK(ncclCommDestroy(parent));
    }
}
