/* The ways to make a communicator, and to end one in good order. */

#include "harness.h"

#include <dirent.h>
#include <sys/mman.h>

/* Drives `count` ranks of `size`, from `first` on, through grouped calls on this thread. */
static void drive_and_destroy(ncclComm_t* comms, int count, int first, int size) {
    int* data = buffer(3 * count * sizeof *data);
    cudaStream_t streams[count];
    OK(ncclGroupStart());
    for (int i = 0; i < count; i++) {
        int own = first + i, *sum = data + 3 * i, *sent = sum + 1, *received = sum + 2;
        streams[i] = new_stream(), *sum = 1 << own, *sent = own;
        OK(ncclAllReduce(sum, sum, 1, ncclInt, ncclSum, comms[i], streams[i]));
        OK(ncclSend(sent, 1, ncclInt, (own + 1) % size, comms[i], streams[i]));
        OK(ncclRecv(received, 1, ncclInt, (own + size - 1) % size, comms[i], streams[i]));
    }
    OK(ncclGroupEnd());
    /* Destroying waits for the rank's work, and for no other rank to be destroyed. */
    for (int i = 0; i < count; i++) {
        OK(ncclCommDestroy(comms[i]));
        EQUAL(data[3 * i], (1 << size) - 1);
        EQUAL(data[3 * i + 2], (first + i + size - 1) % size);
    }
}

TEST(one_thread_makes_splits_and_drives_all_ranks, 1) {
    ncclComm_t comms[3], reversed[3];
    OK(ncclCommInitAll(comms, 3, (int[]){0, 0, 0}));
    OK(ncclGroupStart());
    for (int i = 0; i < 3; i++) OK(ncclCommSplit(comms[i], 0, -i, &reversed[2 - i], NULL));
    OK(ncclGroupEnd());
    drive_and_destroy(comms, 3, 0, 3);
    drive_and_destroy(reversed, 3, 0, 3);
}

TEST(two_hosts_each_drive_two_ranks_from_one_thread, 2) {
    setenv("NCCL_HOSTID", rank ? "east" : "west", true);
    ncclUniqueId id = new_id();
    ncclComm_t comms[2];
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) OK(ncclCommInitRank(&comms[i], 4, id, 2 * rank + i));
    OK(ncclGroupEnd());
    drive_and_destroy(comms, 2, 2 * rank, 4);
}

TEST(ranks_meet_through_several_ids, 4) {
    ncclUniqueId ids[2] = {new_id()};
    if (rank == 2) OK(ncclGetUniqueId(&ids[1]));
    ids[1] = share(ids[1], 2);
    ncclComm_t comm;
    OK(ncclCommInitRankScalable(&comm, ranks, rank, 2, ids, NULL));
    check_works(comm, rank, ranks);
}

TEST_ON(HOST_ONLY, a_config_chooses_the_host_and_variables_the_ranks, 2) {
    char* root;
    CHECK(asprintf(&root, "file:%s", temporary("root")) > 0);
    setenv("CCL_ROOT", root, true);
    setenv("CCL_RANK", rank ? "1" : "0", true);
    setenv("CCL_WORLD_SIZE", "2", true);
    unsetenv("CCL_DEVICE");
    cclConfig_t config = CCL_CONFIG_INITIALIZER;
    config.device = cclDeviceCpu;
    ncclComm_t comm;
    OK(cclCommInitFromEnv(&comm, &config));
    check_works(comm, rank, ranks);
    int device;
    OK(ncclCommCuDevice(comm, &device));
    EQUAL(device, -1);
}

TEST_ON(HOST_ONLY, without_a_gpu_init_says_why_it_fails, 1) {
    unsetenv("CCL_DEVICE");
    setenv("CUDA_VISIBLE_DEVICES", "", true);
    ncclComm_t comm = (ncclComm_t)&comm;
    FAILS(ncclCommInitRank(&comm, 1, new_id(), 0), ncclUnhandledCudaError, "CCL_DEVICE=cpu");
    CHECK(comm == NULL);
}

TEST(configs_of_every_version_are_read_within_their_size, 1) {
    static const struct {
        unsigned version;
        size_t used, size;
    } versions[] = {{21400, 20, 24}, {21700, 40, 40}, {21800, 44, 48},
                    {22600, 48, 48}, {22700, 72, 72}, {22800, 80, 80},
                    {22900, 88, 88}, {23000, 92, 96}, {23203, 116, 120}, {24000, 116, 160}};
    size_t page = getpagesize();
    char* end = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    end += page;
    EQUAL(mprotect(end, page, PROT_NONE), 0);
    for (size_t i = 0; i < sizeof versions / sizeof *versions; i++) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.size = versions[i].size, config.version = versions[i].version;
        /* Padding and later fields hold what would be refused as a known field. */
        void* placed = memset(end - config.size, 0xfe, config.size);
        ncclComm_t comm;
        OK(ncclCommInitRankConfig(&comm, 1, new_id(), 0, memcpy(placed, &config, versions[i].used)));
        OK(ncclCommDestroy(comm));
    }
}

TEST(a_non_blocking_communicator_is_polled, 2) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclUniqueId id = new_id();
    ncclComm_t comm, child;
    ncclResult_t state;
    if (rank == 1) process_barrier();
    EQUAL(ncclCommInitRankConfig(&comm, ranks, id, rank, &config), ncclInProgress);
    if (rank == 0) {
        OK(ncclCommGetAsyncError(comm, &state));
        EQUAL(state, ncclInProgress);
        FAILS(cclBarrier(comm, stream), ncclInvalidArgument, "in progress");
        FAILS(ncclCommDestroy(comm), ncclInvalidArgument, "in progress");
        process_barrier();
    }
    OK(settle(comm));
    check_works(comm, rank, ranks);

    if (rank == 1) process_barrier();
    EQUAL(ncclCommSplit(comm, 0, -rank, &child, NULL), ncclInProgress);
    if (rank == 0) CHECK(child == NULL), process_barrier();
    OK(settle(comm));
    check_works(child, 1 - rank, ranks);
    OK(finish(ncclCommFinalize(child), child));
    OK(ncclCommDestroy(child));
}

TEST(a_variable_overrides_nccls_config, 1) {
    setenv("NCCL_COMM_BLOCKING", "1", true);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm;
    OK(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config));
}

TEST(split_orders_by_key_and_leaves_out_no_color, 4) {
    ncclComm_t comm = join(), child = comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.maxCTAs = 2;
    const int colors[] = {7, NCCL_SPLIT_NOCOLOR, 7, 7}, keys[] = {5, 0, 5, -1}, places[] = {1, 0, 2, 0};
    OK(ncclCommSplit(comm, colors[rank], keys[rank], &child, &config));
    check_works(comm, rank, ranks);
    OK(ncclCommDestroy(comm));
    if (rank == 1) CHECK(child == NULL);
    else check_works(child, places[rank], 3);
}

TEST(allocated_and_registered_memory_carries_calls, 2) {
    enum { COUNT = 1 << 18, BYTES = COUNT * sizeof(int) };
    ncclComm_t comm = join();
    int* data = buffer(BYTES);
    void *memory, *handle;
    ncclWindow_t window;
    OK(ncclGroupStart());
    OK(ncclMemAlloc(&memory, BYTES));
    OK(ncclCommRegister(comm, memory, BYTES, &handle));
    OK(ncclCommWindowRegister(comm, memory, BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclGroupEnd());
    EQUAL((uintptr_t)memory % NCCL_WIN_REQUIRED_ALIGNMENT, 0);
    for (int i = 0; i < COUNT; i++) data[i] = i + rank;
    OK(ncclAllReduce(data, memory, COUNT, ncclInt, ncclSum, comm, stream));
    OK(finish(ncclAllReduce(memory, data, COUNT, ncclInt, ncclSum, comm, stream), comm));
    for (int i = 0; i < COUNT; i++) EQUAL(data[i], 4 * i + 2);
    OK(ncclCommWindowDeregister(comm, window));
    OK(ncclCommDeregister(comm, handle));
    FAILS(ncclCommDeregister(comm, handle), ncclInvalidUsage, "not registered");
    OK(ncclMemFree(memory));
    FAILS(ncclMemFree(memory), ncclInvalidArgument, "not an allocation");
}

static int open_files(void) {
    struct dirent** entries;
    return scandir("/proc/self/fd", &entries, NULL, NULL);
}

TEST_ON(HOST_ONLY, ended_communicators_leave_no_files_open, 2) {
    int before = 0;
    for (int round = 0; round < 30; round++) {
        ncclComm_t comm = join();
        check_works(comm, rank, ranks);
        OK(round % 2 ? ncclCommAbort(comm) : ncclCommDestroy(comm));
        if (round == 0) before = open_files();
    }
    /* Sockets close in the background, and the deadline ends the wait if they never do. */
    while (open_files() > before) usleep(1000);
}

static ncclComm_t kept_until_exit;

static void end_at_exit(void) {
    OK(ncclGroupStart());
    OK(ncclCommDestroy(kept_until_exit));
    OK(ncclGroupEnd());
}

TEST(a_communicator_can_be_destroyed_by_an_exit_handler, 2) {
    OK(ncclGroupStart());
    OK(ncclGroupEnd());
    kept_until_exit = join();
    check_works(kept_until_exit, rank, ranks);
    atexit(end_at_exit);
}
