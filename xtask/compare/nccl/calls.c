// Makes a series' calls and checks their results. Each call, or each group, takes the next slot of
// the input and output pools. The members of a group lie one after another in its slot.
#include "timer.h"

#define SLOT_ALIGN 512
#define POOL_ALIGN (2 << 20)
// The pools hold this many slots of a small size.
#define SMALL_SLOTS 200
#define READ_BYTES ((size_t)PERIOD * 512)
// How many members are checked at each end of a group.
#define CHECKED_MEMBERS MIXED_COLLECTIVES
#define SCALAR_ON_HOST 1

size_t next_slot;
static size_t pool_bytes, element_bytes, nominal_bytes, member_bytes, slot_bytes;
// How far the buffers start after an aligned address.
static size_t input_shift, output_shift;
static char *input, *output, *read_back;
static void *output_window;
static int op;

// Large enough that the calls of one batch do not find their buffers in the cache.
void reserve_pools(const series *of) {
    size_t cold = last_size < 1 << 20 ? SMALL_SLOTS * last_size : 256 << 20;
    size_t slot = of->members * (last_size_of(of) + 2 * SLOT_ALIGN);
    pool_bytes = MAX(pool_bytes, ROUND_UP(MAX(cold, slot), POOL_ALIGN));
}

// Repeats a pattern from the host over a buffer on the device.
void fill(char *buffer, size_t bytes, const void *pattern, size_t pattern_bytes) {
    CUDA(cuMemcpyAsync, buffer, pattern, pattern_bytes, stream);
    for (size_t done = pattern_bytes; done < bytes; done *= 2) {
        CUDA(cuMemcpyAsync, buffer + done, buffer, MIN(done, bytes - done), stream);
    }
    CUDA(cuStreamSynchronize, stream);
}

static void choose_pools(void) {
    static char *pools[MEMORY_COUNT][2];
    char **pool = pools[s.memory];
    for (int i = 0; i < 2 && !pool[1]; i++) {
        if (s.memory == PLAIN) CUDA(cuMemAlloc_v2, &pool[i], pool_bytes);
        else NCCL(ncclMemAlloc, &pool[i], pool_bytes);
        if (s.memory == WINDOW) NCCL(ncclCommWindowRegister, comm, pool[i], pool_bytes, &output_window, 1);
    }
    input = pool[0], output = pool[1];
}

void begin_series(void) {
    element_bytes = TYPES[s.type].bytes;
    input_shift = s.alignment == ALIGNED ? 0 : element_bytes;
    output_shift = s.alignment == SKEWED ? 3 * element_bytes : input_shift;
    if (!read_back) CUDA(cuMemAllocHost_v2, &read_back, READ_BYTES);
    choose_pools();
    fill_tables();
    fill(input, pool_bytes, tables[me], PERIOD * element_bytes);
    uint64_t scalar = encode(PREMUL_SCALAR);
    op = s.op;
    if (s.op == OP_PREMUL) NCCL(ncclRedOpCreatePreMulSum, &op, &scalar, s.type, SCALAR_ON_HOST, comm);
}

void end_series(void) {
    if (s.op == OP_PREMUL) NCCL(ncclRedOpDestroy, op, comm);
}

static size_t blocks_of(int collective) {
    return collective == ALL_GATHER || collective == REDUCE_SCATTER || collective == ALLTOALL ? ranks : 1;
}

static int collective_of(int member) { return s.is_mixed ? (s.collective + member) % MIXED_COLLECTIVES : s.collective; }

// The elements in one rank's block, or in all where there are no blocks.
static size_t count_of(int member) {
    static const size_t DIVISORS[] = {1, 2, 8, 64};
    size_t elements = nominal_bytes / element_bytes, blocks = blocks_of(collective_of(member));
    if (s.is_mixed) {
        // The sizes move on by one in each cycle, so that every collective meets every size.
        elements /= DIVISORS[(member + member / MIXED_COLLECTIVES) % LENGTH(DIVISORS)];
        elements = MAX(elements, (size_t)ranks);
    }
    // As in nccl-tests, blocks are whole multiples of 16 bytes.
    size_t count = elements / blocks, unit = 16 / element_bytes;
    return blocks > 1 && s.alignment == ALIGNED && count >= unit ? count / unit * unit : count;
}

// Gives the size of the calls that follow after rounding, which is zero if they would be empty.
size_t choose_size(size_t size) {
    nominal_bytes = size;
    size_t bytes = s.is_mixed ? MAX(size, ranks * element_bytes) : count_of(0) * element_bytes * blocks_of(s.collective);
    member_bytes = ROUND_UP(bytes + output_shift, SLOT_ALIGN);
    slot_bytes = s.members * member_bytes;
    return s.is_mixed ? size : bytes;
}

size_t slot_at(size_t slot) { return slot % (pool_bytes / slot_bytes) * slot_bytes; }

static void pass_on(char *from, size_t offset, size_t count) {
    struct { int count, peer, signal, context; } awaited = {1, (me + ranks - 1) % ranks, 0, 0};
    if (me != 0) NCCL(ncclWaitSignal, 1, &awaited, comm, stream);
    NCCL(ncclPutSignal, from, count, s.type, (me + 1) % ranks, output_window, offset, 0, 0, 0, comm, stream);
    if (me == 0) NCCL(ncclWaitSignal, 1, &awaited, comm, stream);
}

static void call_member(size_t at, int collective, size_t count) {
    char *from = input + at + input_shift, *to = output + at + output_shift;
    if (collective == ALL_REDUCE) NCCL(ncclAllReduce, from, to, count, s.type, op, comm, stream);
    if (collective == ALL_GATHER) NCCL(ncclAllGather, from, to, count, s.type, comm, stream);
    if (collective == REDUCE_SCATTER) NCCL(ncclReduceScatter, from, to, count, s.type, op, comm, stream);
    if (collective == BROADCAST) NCCL(ncclBroadcast, from, to, count, s.type, 0, comm, stream);
    if (collective == ALLTOALL) NCCL(ncclAlltoAll, from, to, count, s.type, comm, stream);
    if (collective == PUT) pass_on(from, to - output, count);
    if (collective == SENDRECV) {
        NCCL(ncclGroupStart);
        NCCL(ncclSend, from, count, s.type, (me + 1) % ranks, comm, stream);
        NCCL(ncclRecv, to, count, s.type, (me + ranks - 1) % ranks, comm, stream);
        NCCL(ncclGroupEnd);
    }
}

// One call, or one group.
void call(void) {
    size_t at = slot_at(next_slot++);
    if (s.members > 1) NCCL(ncclGroupStart);
    for (int member = 0; member < s.members; member++) {
        call_member(at + member * member_bytes, collective_of(member), count_of(member));
    }
    if (s.members > 1) NCCL(ncclGroupEnd);
}

// Comes before the call whose result is checked, so that an earlier result cannot pass for it.
void clear(size_t slot) { CUDA(cuMemsetD8Async, output + slot_at(slot), 0xff, slot_bytes, stream); }

// Whether the `bytes` at offset `at` of the output are those at offset `from` of the input of `source`.
static int holds(size_t at, size_t bytes, int source, size_t from) {
    size_t period = PERIOD * element_bytes;
    const char *wanted = tables[source] + (from + input_shift) % period;
    for (size_t done = 0; done < bytes; done += period) {
        if (done % READ_BYTES == 0) {
            CUDA(cuMemcpyAsync, read_back, output + output_shift + at + done, MIN(bytes - done, READ_BYTES), stream);
            CUDA(cuStreamSynchronize, stream);
        }
        if (!matches(read_back + done % READ_BYTES, wanted, MIN(bytes - done, period))) return 0;
    }
    return 1;
}

static int is_right(size_t at, int collective, size_t block) {
    if (collective == ALL_REDUCE) return holds(at, block, ranks, at);
    if (collective == REDUCE_SCATTER) return holds(at, block, ranks, at + me * block);
    if (collective == BROADCAST) return holds(at, block, 0, at);
    if (collective == SENDRECV || collective == PUT) return holds(at, block, (me + ranks - 1) % ranks, at);
    for (int rank = 0; rank < ranks; rank++) {
        if (!holds(at + rank * block, block, rank, collective == ALLTOALL ? at + me * block : at)) return 0;
    }
    return 1;
}

void check(size_t slot) {
    for (int member = 0; member < s.members; member++) {
        if (member >= CHECKED_MEMBERS && member < s.members - CHECKED_MEMBERS) continue;
        if (is_right(slot_at(slot) + member * member_bytes, collective_of(member), count_of(member) * element_bytes)) continue;
        fprintf(stderr, "rank %d: %s has a wrong result in call %d of %s at %zu bytes\n", me, label, member, s.name, nominal_bytes);
        shared->wrong_results++;
        return;
    }
}
