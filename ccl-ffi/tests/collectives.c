/* Each call gives the right values. */

#include "harness.h"

enum { COUNT = 1001, ROOM = 8 * COUNT };

static int *in, *out;

/* Element `index` of the input of `owner`. */
static int value(int owner, int index) { return owner * 100000 + index; }

static int sum(int index) { return value(ranks * (ranks - 1) / 2, ranks * index); }

static void fill(void) {
    if (!in) in = buffer(ROOM * sizeof *in), out = buffer(ROOM * sizeof *out);
    for (int i = 0; i < ROOM; i++) in[i] = value(rank, i), out[i] = -1;
}

#define RUN(call, ...) (fill(), OK(finish(call(__VA_ARGS__, comm, stream), comm)))
#define EACH(count, got, wanted) for (int i = 0; i < (count); i++) EQUAL(got, wanted)

static void check_every_collective(void) {
    ncclComm_t comm = join();
    const int root = ranks - 1, all = ranks * COUNT, own = rank * COUNT;
    const bool is_root = rank == root;
    RUN(ncclAllReduce, in, out, COUNT, ncclInt, ncclSum);
    EACH(COUNT + 1, out[i], i < COUNT ? sum(i) : -1);
    RUN(ncclReduce, in, is_root ? out : NULL, COUNT, ncclInt, ncclSum, root);
    EACH(COUNT, out[i], is_root ? sum(i) : -1);
    RUN(ncclBroadcast, is_root ? in : NULL, out, COUNT, ncclInt, root);
    EACH(COUNT, out[i], value(root, i));
    RUN(ncclAllGather, in, out, COUNT, ncclInt);
    EACH(all, out[i], value(i / COUNT, i % COUNT));
    RUN(ncclReduceScatter, in, out, COUNT, ncclInt, ncclSum);
    EACH(COUNT, out[i], sum(own + i));
    RUN(ncclAlltoAll, in, out, COUNT, ncclInt);
    EACH(all, out[i], value(i / COUNT, own + i % COUNT));
    RUN(ncclGather, in, is_root ? out : NULL, COUNT, ncclInt, root);
    EACH(all, out[i], is_root ? value(i / COUNT, i % COUNT) : -1);
    RUN(ncclScatter, is_root ? in : NULL, out, COUNT, ncclInt, root);
    EACH(COUNT, out[i], value(root, own + i));

    RUN(ncclAllReduce, in, in, COUNT, ncclInt, ncclSum);
    EACH(COUNT, in[i], sum(i));
    RUN(ncclBcast, in, COUNT, ncclInt, root);
    EACH(COUNT, in[i], value(root, i));
    RUN(ncclAllGather, in + own, in, COUNT, ncclInt);
    EACH(all, in[i], value(i / COUNT, i));
    RUN(ncclReduceScatter, in, in + own, COUNT, ncclInt, ncclSum);
    EACH(COUNT, in[own + i], sum(own + i));
    RUN(ncclAlltoAll, in, in, COUNT, ncclInt);
    EACH(all, in[i], value(i / COUNT, own + i % COUNT));
    OK(ncclCommDestroy(comm));
}

TEST(every_collective_on_one_rank, 1) { check_every_collective(); }

TEST(every_collective_on_three_ranks, 3) { check_every_collective(); }

TEST(uneven_collectives_and_barrier, 3) {
    ncclComm_t comm = join();
    const size_t counts[] = {2, 0, 3};
    const int starts[] = {0, 2, 2};
    RUN(cclAllGatherV, in, out, counts, ncclInt);
    EACH(6, out[i], i < 2 ? value(0, i) : i < 5 ? value(2, i - 2) : -1);
    RUN(cclReduceScatterV, in, out, counts, ncclInt, ncclSum);
    EACH(4, out[i], i < (int)counts[rank] ? sum(starts[rank] + i) : -1);
    const int each = counts[rank];
    const size_t received[] = {each, each, each};
    RUN(cclAlltoAllV, in, counts, out, received, ncclInt);
    EACH(3 * each, out[i], value(i / each, starts[rank] + i % each));

    if (rank == 2) {
        usleep(50000);
        fclose(fopen(temporary("arrived"), "w"));
    }
    OK(finish(cclBarrier(comm, stream), comm));
    EQUAL(access(temporary("arrived"), F_OK), 0);
}

TEST(types_and_operators_have_their_numbers, 2) {
    /* The bits of 2 and of 4 (-4 for integers), then of their sum, product, maximum, minimum and
     * average. */
    static const struct {
        ncclDataType_t type;
        size_t size;
        uint64_t bits[7];
    } cases[] = {
        {ncclInt8, 1, {2, 0xfc, 0xfe, 0xf8, 2, 0xfc, 0xff}},
        {ncclUint8, 1, {2, 0xfc, 0xfe, 0xf8, 0xfc, 2, 0x7f}},
        {ncclInt32, 4, {2, -4u, -2u, -8u, 2, -4u, -1u}},
        {ncclUint32, 4, {2, -4u, -2u, -8u, -4u, 2, INT32_MAX}},
        {ncclInt64, 8, {2, -4ull, -2ull, -8ull, 2, -4ull, -1ull}},
        {ncclUint64, 8, {2, -4ull, -2ull, -8ull, -4ull, 2, INT64_MAX}},
        {ncclHalf, 2, {0x4000, 0x4400, 0x4600, 0x4800, 0x4400, 0x4000, 0x4200}},
        {ncclBfloat16, 2, {0x4000, 0x4080, 0x40c0, 0x4100, 0x4080, 0x4000, 0x4040}},
        {ncclFloat, 4, {0x40000000, 0x40800000, 0x40c00000, 0x41000000, 0x40800000, 0x40000000,
                        0x40400000}},
        {ncclDouble, 8, {0x400ull << 52, 0x401ull << 52, 0x4018ull << 48, 0x402ull << 52,
                         0x401ull << 52, 0x400ull << 52, 0x4008ull << 48}},
        {ncclFloat8e4m3, 1, {0x40, 0x48, 0x4c, 0x50, 0x48, 0x40, 0x44}},
        {ncclFloat8e5m2, 1, {0x40, 0x44, 0x46, 0x48, 0x44, 0x40, 0x42}},
    };
    ncclComm_t comm = join();
    uint64_t* data = buffer(sizeof *data);
    for (int type = 0; type < ncclNumTypes; type++) {
        for (ncclRedOp_t op = ncclSum; op < ncclNumOps; op++) {
            *data = cases[type].bits[rank];
            OK(finish(ncclAllReduce(data, data, 1, cases[type].type, op, comm, stream), comm));
            if (*data != cases[type].bits[2 + op]) {
                fail(__FILE__, __LINE__, "case %d, operator %d gives %#lx", type, op, *data);
            }
        }
    }
}

static void check_premultiplied_sums(void) {
    ncclComm_t comm = join();
    float *data = buffer(3 * sizeof *data), *on_device = data + 2, on_host = rank + 2;
    ncclRedOp_t copied, late;
    OK(ncclRedOpCreatePreMulSum(&copied, &on_host, ncclFloat, ncclScalarHostImmediate, comm));
    OK(ncclRedOpCreatePreMulSum(&late, on_device, ncclFloat, ncclScalarDevice, comm));
    on_host = 0, *on_device = 10, data[0] = data[1] = 1;
    OK(ncclGroupStart());
    OK(ncclAllReduce(data, data, 1, ncclFloat, copied, comm, stream));
    OK(ncclAllReduce(data + 1, data + 1, 1, ncclFloat, late, comm, stream));
    OK(ncclRedOpDestroy(copied, comm));
    OK(ncclRedOpDestroy(late, comm));
    OK(finish(ncclGroupEnd(), comm));
    EQUAL(data[0], ranks * (ranks + 3) / 2);
    EQUAL(data[1], 10 * ranks);
}

TEST(premultiplied_sums_on_one_rank, 1) { check_premultiplied_sums(); }

TEST(premultiplied_sums_on_three_ranks, 3) { check_premultiplied_sums(); }

TEST(a_group_sends_to_all_and_to_itself, 3) {
    ncclComm_t comm = join();
    fill();
    OK(ncclGroupStart());
    for (int peer = 0; peer < ranks; peer++) {
        OK(ncclGroupStart());
        OK(ncclSend(NULL, 0, ncclInt, peer, comm, stream));
        OK(ncclSend(in + peer * COUNT, COUNT, ncclInt, peer, comm, stream));
        OK(ncclRecv(NULL, 0, ncclInt, peer, comm, stream));
        OK(ncclRecv(out + peer * COUNT, COUNT, ncclInt, peer, comm, stream));
        OK(ncclGroupEnd());
    }
    EACH(ranks * COUNT, out[i], -1);
    OK(finish(ncclGroupEnd(), comm));
    EACH(ranks * COUNT, out[i], value(i / COUNT, rank * COUNT + i % COUNT));
}

TEST(a_group_spans_communicators_and_streams, 2) {
    ncclComm_t first = join(), second = join();
    cudaStream_t other = new_stream();
    fill();
    OK(ncclGroupStart());
    OK(ncclAllReduce(in, out, COUNT, ncclInt, ncclSum, first, stream));
    OK(ncclAllReduce(in, out + COUNT, COUNT, ncclInt, ncclMax, second, stream));
    OK(ncclAllReduce(in, out + 2 * COUNT, COUNT, ncclInt, ncclMin, first, other));
    /* Each of the group's streams waits for all of it. */
    OK(finish(ncclGroupEnd(), first));
    EACH(COUNT, out[i], sum(i));
    EACH(COUNT, out[COUNT + i], value(1, i));
    EACH(COUNT, out[2 * COUNT + i], value(0, i));
}

TEST(an_empty_collective_involves_no_other_rank, 2) {
    ncclComm_t comm = join();
    if (rank == 0) {
        OK(finish(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, stream), comm));
        OK(finish(ncclBroadcast(NULL, NULL, 0, ncclInt8, 1, comm, stream), comm));
        OK(finish(ncclAlltoAll(NULL, NULL, 0, ncclInt8, comm, stream), comm));
        EQUAL(ncclBroadcast(NULL, NULL, 0, ncclInt8, 2, comm, stream), ncclInvalidArgument);
    }
    process_barrier();
    check_works(comm, rank, ranks);
}

TEST(a_simulated_group_gives_a_time_and_runs_nothing, 2) {
    ncclComm_t comm = join();
    fill();
    ncclSimInfo_t infos[] = {NCCL_SIM_INFO_INITIALIZER, NCCL_SIM_INFO_INITIALIZER};
    for (int large = 0; large < 2; large++) {
        OK(ncclGroupStart());
        OK(ncclAllReduce(in, out, large ? ROOM : 1, ncclInt, ncclSum, comm, stream));
        OK(ncclGroupSimulateEnd(&infos[large]));
    }
    CHECK(0 < infos[0].estimatedTime && infos[0].estimatedTime < infos[1].estimatedTime);
    check_works(comm, rank, ranks);
    EQUAL(out[0], -1);
}

TEST(reproducible_mode_rounds_once_at_any_size, 8) {
    enum { ONE = 0x3f80, LARGE = 0x4380, TOTAL = 0x4384 }; /* 1, 256 and 264 in bf16 */
    cclConfig_t config = CCL_CONFIG_INITIALIZER;
    config.reproducible = 1;
    /* A ring would round at each step, so this shows that the mode is on. */
    setenv("NCCL_ALGO", "Ring", true);
    ncclComm_t comm;
    OK(cclCommInitRank(&comm, ranks, new_id(), rank, &config));
    uint16_t* data = buffer(100000 * sizeof *data);
    for (int count = 10; count <= 100000; count *= 100) {
        for (int i = 0; i < count; i++) data[i] = i % ranks == rank ? LARGE : ONE;
        OK(finish(ncclAllReduce(data, data, count, ncclBfloat16, ncclSum, comm, stream), comm));
        EACH(count, data[i], TOTAL);
    }
}

TEST(the_tree_on_one_channel_gives_a_row_one_sum_in_any_batch, 4) {
    enum { ROW = 67, MOST_ROWS = 729 };
    setenv("NCCL_ALGO", "ring,tree;allreduce:tree", true);
    setenv("NCCL_PROTO", "Simple", true);
    setenv("NCCL_MIN_NCHANNELS", "1", true);
    setenv("NCCL_MAX_NCHANNELS", "1", true);
    ncclComm_t comms[2];
    OK(ncclCommInitRank(&comms[0], ranks, new_id(), rank));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.maxCTAs = 1;
    OK(ncclCommSplit(comms[0], 0, rank, &comms[1], &config));
    float *data = buffer(ROW * MOST_ROWS * sizeof *data), alone[ROW];
    for (int child = 0; child < 2; child++) {
        ncclComm_t comm = comms[child];
        for (int rows = 1; rows <= MOST_ROWS; rows *= 9) {
            int count = rows * ROW;
            for (int i = 0; i < count; i++) data[i] = 1.0f / (float)(3 + i % ROW + 7 * rank);
            OK(finish(ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, stream), comm));
            for (int i = 0; rows == 1 && i < ROW; i++) alone[i] = data[i];
            for (int i = 0; i < count; i++) CHECK(data[i] == alone[i % ROW]);
        }
    }
}
