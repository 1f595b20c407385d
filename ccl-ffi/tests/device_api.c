/* The device API. In place of kernels, the host follows the same fields, and copies. */

#include "device_api.h"

/* What an ncclWindow_t points to. */
typedef struct {
    char *host, *base;
    int member, rank;
    uint32_t stride, others[17];
    const int* distances;
} window_record;

/* Each release's length, and the offsets of its ranks, resource base, resource stride and barriers. */
static const struct release {
    unsigned version;
    int bytes, ranks, base, stride, barriers;
} RELEASES[] = {
    {22809, 200, 0, 48, 64, 120}, {22903, 200, 0, 48, 64, 120}, {22907, 224, 0, 48, 64, 120},
    {23007, 240, 8, 56, 72, 128}, {23102, 248, 8, 48, 56, 80},  {23207, 248, 8, 48, 56, 80},
};

static char* member_at(char* base, uint32_t stride, int member) { return base + ((size_t)member * stride << 32); }

static window_record record_of(ncclWindow_t window) {
    window_record record;
    copy(&record, window, sizeof record);
    return record;
}

/* Each member stores its rank in every member's array at `offset`, and checks its own. */
static void check_reachable(char* base, uint32_t stride, size_t offset, team lsa) {
    int found[8];
    for (int member = 0; member < lsa.ranks; member++) {
        copy(member_at(base, stride, member) + offset + lsa.rank * sizeof rank, &(int){rank + 1}, sizeof rank);
    }
    process_barrier();
    copy(found, member_at(base, stride, lsa.rank) + offset, lsa.ranks * sizeof *found);
    for (int member = 0; member < lsa.ranks; member++) EQUAL(found[member], rank - lsa.rank + member + 1);
    process_barrier();
}

TEST_ON(GPU_ONLY, each_release_gets_a_device_communicator_in_its_layout, 3) {
    ncclComm_t comm = join();
    team lsa = ncclTeamLsa(comm);
    CHECK(lsa.ranks == 3 && lsa.rank == rank && lsa.stride == 1);
    for (const struct release* it = RELEASES; it < RELEASES + sizeof RELEASES / sizeof *RELEASES; it++) {
        resource_handle own_barriers, exchange;
        resource first, second;
        OK(ncclLsaBarrierCreateRequirement(lsa, 5, &own_barriers, &first));
        OK(ncclLLA2ACreateRequirement(2, ncclLLA2ACalcSlots(3, 12), &exchange, &second));
        CHECK(first.bytes == 5 * 6 * 4 && exchange.count == 6 && second.bytes == 2 * 13 * 16);
        first.next = &second;
        requirements wanted = STARTING_AS(requirements, it->version);
        wanted.barriers = 40, wanted.resources = &first;
        device_comm made;
        memset(&made, 0xee, sizeof made);
        OK(ncclDevCommCreate(comm, it->version < 22900 ? (void*)&wanted.resources : &wanted, &made));

        const uint32_t expected[] = {rank, 3, 0x55555555, rank, 3, 0x55555555};
        CHECK(!memcmp(made.words + it->ranks / 4, expected, sizeof expected));
        CHECK(made.words[it->bytes / 4 - 1] != 0xeeeeeeee && made.words[it->bytes / 4] == 0xeeeeeeee);
        CHECK(it->ranks == 0 || (made.words[0] == NCCL_API_MAGIC && made.words[1] == it->version));
        EQUAL(made.words[it->barriers / 4 + 1], 40);
        uint32_t buffers[] = {made.words[it->barriers / 4], own_barriers.buffer, exchange.buffer};
        CHECK(buffers[0] * 128 + 40 * 6 * 4 <= buffers[1] * 128 && buffers[1] * 128 + first.bytes <= buffers[2] * 128);
        char* base = made.pointers[it->base / 8];
        for (int i = 0; i < 3; i++) check_reachable(base, made.words[it->stride / 4], buffers[i] * 128, lsa);
        CHECK(record_of((ncclWindow_t)made.pointers[it->ranks / 8 + 4]).base == base);
        OK(ncclDevCommDestroy(comm, &made));
        REFUSED(ncclDevCommDestroy(comm, &made), "no device communicator");
    }
    OK(ncclCommDestroy(comm));
}

TEST_ON(GPU_ONLY, windows_are_laid_out_for_the_team_of_each_host, 4) {
    enum { WINDOWS = 35, LAST = WINDOWS - 1, BYTES = 4096 };
    setenv("NCCL_HOSTID", rank < 2 ? "first" : "second", true);
    ncclComm_t comm = join();
    team lsa = ncclTeamLsa(comm), rail = ncclTeamRail(comm);
    CHECK(lsa.ranks == 2 && lsa.rank == rank % 2 && rail.ranks == 2 && rail.rank == rank / 2);
    EQUAL(ncclTeamRankToWorld(comm, rail, 1 - rail.rank), rank ^ 2);
    /* The ranks' allocations differ in length, and their windows start in different pages of them. */
    char* memory = (char*)shareable((4 + 2 * rank) << 20) + (rank << 21);
    ncclWindow_t windows[WINDOWS];
    device_comm made;
    requirements wanted = STARTING_AS(requirements, NCCL_VERSION_CODE);
    for (int i = 0; i < WINDOWS; i++) {
        if (i == 2) OK(ncclDevCommCreate(comm, &wanted, &made));
        /* With a device communicator, a registration waits for a peer however late it is. */
        if (i == LAST && lsa.rank == 1) usleep(1200000);
        OK(ncclCommWindowRegister(comm, memory + i * BYTES, BYTES, &windows[i], NCCL_WIN_COLL_SYMMETRIC));
    }
    for (int i = LAST; i >= 0; i -= LAST) {
        window_record record = record_of(windows[i]);
        CHECK(record.member == lsa.rank && record.rank == rank);
        check_reachable(record.base, record.stride, 8, lsa);
        int own, distances[4];
        copy(&own, memory + i * BYTES + 8 + lsa.rank * sizeof own, sizeof own);
        EQUAL(own, rank + 1);
        copy(distances, record.distances, sizeof distances);
        CHECK(distances[rank | 1] == (int)record.stride && distances[rank & 2] == 0 && distances[rank ^ 2] < 0);
        void *by_rank, *by_member;
        OK(ncclGetPeerDevicePointer(windows[i], 8, rank ^ 1, &by_rank));
        OK(ncclGetLsaDevicePointer(windows[i], 8, lsa.rank ^ 1, &by_member));
        CHECK(by_rank == by_member && by_rank == member_at(record.base, record.stride, lsa.rank ^ 1) + 8);
        OK(ncclGetPeerDevicePointer(windows[i], 0, rank ^ 2, &by_rank));
        OK(ncclGetLsaMultimemDevicePointer(windows[i], 0, &by_member));
        CHECK(!by_rank && !by_member);
        REFUSED(ncclGetPeerDevicePointer(windows[i], BYTES, rank ^ 1, &by_rank), "outside");
        REFUSED(ncclGetLsaDevicePointer(windows[i], 0, 2, &by_rank), "no rank 2");
    }

    /* The list in which kernels look a pointer up. */
    struct {
        struct {
            char* start;
            size_t bytes;
            ncclWindow_t window;
        } entries[32];
        char* next;
    } node = {.next = made.pointers[4]};
    int found = 0;
    OK(ncclCommWindowDeregister(comm, windows[1]));
    while (node.next) {
        copy(&node, node.next, sizeof node);
        for (int i = 0; i < 32; i++) {
            size_t index = (size_t)(node.entries[i].start - memory) / BYTES;
            found += index < WINDOWS && node.entries[i].window == windows[index] && node.entries[i].bytes == BYTES;
        }
    }
    EQUAL(found, WINDOWS - 1);
    process_barrier();
    OK(ncclCommDestroy(comm));
}

TEST_ON(GPU_ONLY, one_thread_makes_windows_and_device_communicators_in_a_group, 1) {
    ncclComm_t comms[2];
    ncclWindow_t windows[2];
    device_comm made[2];
    char* memory[] = {shareable(64), shareable(64)};
    requirements wanted = STARTING_AS(requirements, NCCL_VERSION_CODE);
    OK(ncclCommInitAll(comms, 2, (int[]){0, 0}));
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) OK(ncclDevCommCreate(comms[i], &wanted, &made[i]));
    for (int i = 0; i < 2; i++) OK(ncclCommWindowRegister(comms[i], memory[i], 64, &windows[i], 0));
    OK(ncclGroupEnd());
    window_record record = record_of(windows[0]);
    int got;
    copy(member_at(record.base, record.stride, 1), &(int){42}, sizeof got);
    copy(&got, memory[1], sizeof got);
    CHECK(got == 42 && made[1].words[2] == 1);
    for (int i = 0; i < 2; i++) OK(ncclCommAbort(comms[i]));
}

TEST(properties_and_refusals_say_what_is_missing, 2) {
    ncclComm_t comm = join(), child;
    properties known = STARTING_AS(properties, NCCL_VERSION_CODE), other = known;
    OK(ncclCommQueryProperties(comm, &known));
    CHECK(known.rank == rank && known.ranks == 2 && known.has_one_sided_calls && known.size == sizeof known);
    CHECK(known.has_device_api == on_gpu && known.lsa_teams == 2 - on_gpu);
    CHECK(!known.has_multimem && !known.gin && !known.railed_gin);
    ncclUniqueId id = {0};
    memcpy(&id, &known.hash, sizeof known.hash);
    CHECK(!memcmp(share(id, 0).internal, &known.hash, sizeof known.hash));
    OK(ncclCommSplit(comm, 0, 0, &child, NULL));
    other.version = 23300;
    OK(ncclCommQueryProperties(child, &other));
    CHECK(other.hash != known.hash && !other.has_device_api);
    FAILS(ncclCommQueryProperties(comm, &(properties){.size = sizeof known}), ncclInvalidUsage, "INITIALIZER");
    EQUAL(ncclTeamWorld(NULL).ranks, 0);

    device_comm made;
    const requirements plain = STARTING_AS(requirements, NCCL_VERSION_CODE);
    requirements wanted[] = {plain, plain, plain, plain, plain, {.barriers = 4}};
    resource endless = {.next = &endless};
    wanted[0].multimem = true, wanted[1].gin_connection = 1, wanted[2].resources = &endless;
    wanted[3].barriers = -1, wanted[4].version = 23300;
    const char* texts[] = {"no multimem", "no GIN", "does not end", "is -1", "2.33.0 is unknown", "INITIALIZER"};
    for (int i = 0; i < 6; i++) {
        FAILS(ncclDevCommCreate(comm, &wanted[i], &made), i < 4 ? ncclInvalidArgument : ncclInvalidUsage, texts[i]);
    }
    if (!on_gpu) FAILS(ncclDevCommCreate(comm, &plain, &made), ncclInvalidUsage, "host memory");
    check_works(comm, rank, ranks);
}
