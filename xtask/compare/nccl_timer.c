// Times any library that has NCCL's interface, with one process for each rank, and prints CSV.
// It needs no CUDA toolkit: cc -std=gnu11 -O2 nccl_timer.c -o nccl_timer -ldl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static const char USAGE[] =
    "usage: nccl_timer [-r RANKS] [-H HOSTS] [-b BYTES] [-e BYTES] [-f FACTOR] LIBRARY LABEL SERIES...\n"
    "A series is COLLECTIVE/TYPE/MEMORY/LAUNCH, such as all_reduce/f32/plain/eager:\n"
    "  all_reduce, all_gather, reduce_scatter, broadcast, alltoall, sendrecv\n"
    "  f32, bf16\n"
    "  plain (cudaMalloc), shareable (ncclMemAlloc), window (the same, registered)\n"
    "  eager, graph";

#define MAX_RANKS 64
#define BATCHES 5
#define BATCH_SECONDS 0.003
#define MAX_CALLS 200
// Inputs repeat after this many elements. It is prime, so misplaced data differs.
#define PERIOD 8191
#define SLOT_ALIGN 512
#define READ_BYTES (PERIOD * 512)
#define LENGTH(array) (int)(sizeof(array) / sizeof *(array))

static int me, ranks = 2, hosts = 1;
static size_t first_size = 128, last_size = 256 << 20, factor = 8;

#define FAIL(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(1))

// Both libraries take only pointers and integers, apart from the id.
typedef struct { char bytes[128]; } unique_id;
static void *driver, *library, *comm, *stream;

static void *symbol(void *from, const char *name) {
    void *found = dlsym(from, name);
    if (!found) FAIL("%s", dlerror());
    return found;
}

#define CALL(from, name, ...)                                                 \
    do {                                                                      \
        static int (*function)();                                             \
        if (!function) function = symbol(from, #name);                        \
        int status = function(__VA_ARGS__);                                   \
        if (status) FAIL("rank %d: %s gave error %d", me, #name, status);     \
    } while (0)
#define CUDA(...) CALL(driver, __VA_ARGS__)
#define NCCL(...) CALL(library, __VA_ARGS__)

static struct {
    unique_id id;
    atomic_long arpair;
    double values[MAX_RANKS];
} *shared;

static void barrier(void) {
    static long expected;
    expected += ranks;
    for (shared->arpair++; shared->arpair < expected;) sched_yield();
}

static double largest(double value) {
    shared->values[me] = value;
    barrier();
    for (int rank = 0; rank < ranks; rank++) {
        if (shared->values[rank] > value) value = shared->values[rank];
    }
    barrier();
    return value;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, ALLTOALL, SENDRECV };
static const char *COLLECTIVES[] = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "alltoall", "sendrecv"};
enum { F32, BF16 };
static const char *TYPES[] = {"f32", "bf16"};
enum { PLAIN, SHAREABLE, WINDOW };
static const char *MEMORIES[] = {"plain", "shareable", "window"};
enum { EAGER, GRAPH };
static const char *LAUNCHES[] = {"eager", "graph"};

typedef struct { int collective, type, memory, launch; } series;

static int choice(char **text, const char **names, int count) {
    const char *word = strsep(text, "/");
    for (int i = 0; word && i < count; i++) {
        if (!strcasecmp(word, names[i])) return i;
    }
    FAIL("%s", USAGE);
}

static series parse_series(const char *argument) {
    char *text = strdupa(argument);
    series parsed;
    parsed.collective = choice(&text, COLLECTIVES, LENGTH(COLLECTIVES));
    parsed.type = choice(&text, TYPES, LENGTH(TYPES));
    parsed.memory = choice(&text, MEMORIES, LENGTH(MEMORIES));
    parsed.launch = choice(&text, LAUNCHES, LENGTH(LAUNCHES));
    return parsed;
}

// The series being timed. Each call takes the next slot of its input and output pools.
static series s;
static size_t element_bytes, pool_bytes, slot_bytes, next_slot;
static char *input, *output, *read_back;
// Two periods of each rank's input, and after those, of their sum.
static char tables[MAX_RANKS + 1][2 * PERIOD * sizeof(float)];

// The values are whole and not zero, and even bf16 holds every partial sum.
static void fill_input(void) {
    for (size_t i = 0; i < 2 * PERIOD; i++) {
        float sum = 0;
        for (int rank = 0; rank <= ranks; rank++) {
            uint32_t noise = (uint32_t)(i % PERIOD * MAX_RANKS + rank) * 2654435761u;
            float value = rank < ranks ? 1 + (noise >> 16) % (256 / ranks) : sum;
            sum += value;
            memcpy(tables[rank] + i * element_bytes, (char *)&value + sizeof value - element_bytes, element_bytes);
        }
    }
    size_t done = PERIOD * element_bytes;
    CUDA(cuMemcpyAsync, input, tables[me], done, stream);
    for (; done < pool_bytes; done *= 2) {
        CUDA(cuMemcpyAsync, input + done, input, 2 * done < pool_bytes ? done : pool_bytes - done, stream);
    }
}

static void choose_pools(void) {
    static char *pools[LENGTH(MEMORIES)][2];
    char **pool = pools[s.memory];
    for (int i = 0; i < 2 && !pool[1]; i++) {
        void *window;
        if (s.memory == PLAIN) CUDA(cuMemAlloc_v2, &pool[i], pool_bytes);
        else NCCL(ncclMemAlloc, &pool[i], pool_bytes);
        if (s.memory == WINDOW) NCCL(ncclCommWindowRegister, comm, pool[i], pool_bytes, &window, 1);
    }
    input = pool[0], output = pool[1];
}

static int has_blocks(void) { return s.collective == ALL_GATHER || s.collective == REDUCE_SCATTER || s.collective == ALLTOALL; }
static size_t slot_at(size_t slot) { return slot % (pool_bytes / slot_bytes) * slot_bytes; }

// `count` is the elements in one rank's block, or in all where there are no blocks.
static void call(size_t count) {
    size_t at = slot_at(next_slot++);
    char *from = input + at, *to = output + at;
    int type = s.type == F32 ? 7 : 9, sum = 0;
    if (s.collective == ALL_REDUCE) NCCL(ncclAllReduce, from, to, count, type, sum, comm, stream);
    if (s.collective == ALL_GATHER) NCCL(ncclAllGather, from, to, count, type, comm, stream);
    if (s.collective == REDUCE_SCATTER) NCCL(ncclReduceScatter, from, to, count, type, sum, comm, stream);
    if (s.collective == BROADCAST) NCCL(ncclBroadcast, from, to, count, type, 0, comm, stream);
    if (s.collective == ALLTOALL) NCCL(ncclAlltoAll, from, to, count, type, comm, stream);
    if (s.collective == SENDRECV) {
        NCCL(ncclGroupStart);
        NCCL(ncclSend, from, count, type, (me + 1) % ranks, comm, stream);
        NCCL(ncclRecv, to, count, type, (me + ranks - 1) % ranks, comm, stream);
        NCCL(ncclGroupEnd);
    }
}

// The `bytes` at offset `at` of the output must be those at offset `from` of the input of `source`.
static void expect(size_t at, size_t bytes, int source, size_t from) {
    size_t period = PERIOD * element_bytes;
    for (size_t done = 0; done < bytes; done += period) {
        size_t left = bytes - done;
        if (done % READ_BYTES == 0) {
            CUDA(cuMemcpyAsync, read_back, output + at + done, left < READ_BYTES ? left : READ_BYTES, stream);
            CUDA(cuStreamSynchronize, stream);
        }
        if (memcmp(read_back + done % READ_BYTES, tables[source] + from % period, left < period ? left : period)) {
            FAIL("rank %d: wrong result of %s, from byte %zu of %zu", me, COLLECTIVES[s.collective], done, bytes);
        }
    }
}

static void check(size_t slot, size_t count) {
    size_t at = slot_at(slot), block = count * element_bytes;
    if (s.collective == ALL_REDUCE) expect(at, block, ranks, at);
    if (s.collective == REDUCE_SCATTER) expect(at, block, ranks, at + me * block);
    if (s.collective == BROADCAST) expect(at, block, 0, at);
    if (s.collective == SENDRECV) expect(at, block, (me + ranks - 1) % ranks, at);
    for (int rank = 0; rank < ranks; rank++) {
        if (s.collective == ALL_GATHER) expect(at + rank * block, block, rank, at);
        if (s.collective == ALLTOALL) expect(at + rank * block, block, rank, at + me * block);
    }
}

// Seconds for each call, on the slowest rank. A graph, if there is one, holds the calls.
static double batch(size_t count, int calls, void *graph) {
    CUDA(cuStreamSynchronize, stream);
    barrier();
    double start = now();
    if (graph) CUDA(cuGraphLaunch, graph, stream);
    for (int i = 0; !graph && i < calls; i++) call(count);
    CUDA(cuStreamSynchronize, stream);
    return largest(now() - start) / calls;
}

static void *capture(size_t count, int calls) {
    void *graph, *replayable;
    CUDA(cuStreamBeginCapture_v2, stream, 1);
    for (int i = 0; i < calls; i++) call(count);
    CUDA(cuStreamEndCapture, stream, &graph);
    CUDA(cuGraphInstantiateWithFlags, &replayable, graph, 0ull);
    CUDA(cuGraphDestroy, graph);
    batch(count, calls, replayable);
    return replayable;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median_seconds(size_t count) {
    batch(count, 2, NULL);
    double wanted = 4 + BATCH_SECONDS / batch(count, 4, NULL), times[BATCHES];
    int calls = wanted < MAX_CALLS ? wanted : MAX_CALLS;
    void *graph = s.launch == GRAPH ? capture(count, calls) : NULL;
    CUDA(cuMemsetD8Async, output, 0xff, pool_bytes, stream);
    for (int i = 0; i < BATCHES; i++) times[i] = batch(count, calls, graph);
    check(next_slot - 1, count);
    if (slot_at(next_slot - calls) != slot_at(next_slot - 1)) check(next_slot - calls, count);
    if (graph) CUDA(cuGraphExecDestroy, graph);
    qsort(times, BATCHES, sizeof *times, ascending);
    return times[BATCHES / 2];
}

static void time_series(const char *label) {
    element_bytes = s.type == F32 ? 4 : 2;
    choose_pools();
    fill_input();
    size_t blocks = has_blocks() ? ranks : 1;
    // A library may prepare buffers in the background when it first sees them.
    slot_bytes = pool_bytes;
    batch((last_size < 4 << 20 ? last_size : 4 << 20) / element_bytes / blocks, 2, NULL);
    usleep(30000);
    for (size_t size = first_size; size <= last_size; size *= factor) {
        size_t count = size / element_bytes / blocks, bytes = count * element_bytes * blocks;
        if (!count) continue;
        slot_bytes = (bytes + SLOT_ALIGN - 1) / SLOT_ALIGN * SLOT_ALIGN;
        double seconds = median_seconds(count);
        if (me != 0) continue;
        printf("%s,%d,%d,%s/%s/%s/%s,%zu,%.3f\n", label, ranks, hosts, COLLECTIVES[s.collective], TYPES[s.type],
               MEMORIES[s.memory], LAUNCHES[s.launch], bytes, seconds * 1e6);
        fflush(stdout);
    }
}

static void set_default(const char *name, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(name, text, 0);
}

// Ranks that share a GPU need these, and get equal shares of it whatever the library.
static void share_gpu(int device, int sharers) {
    // Over TCP, more blocks make NCCL slower, and ccl uses no more.
    int multiprocessors, blocks = hosts > 1 ? 4 : 64;
    CUDA(cuDeviceGetAttribute, &multiprocessors, 16, device);
    while (blocks > 1 && blocks * sharers > multiprocessors) blocks /= 2;
    set_default("NCCL_MULTI_RANK_GPU_ENABLE", 1);
    set_default("NCCL_NVLS_ENABLE", 0);
    set_default("NCCL_CGA_CLUSTER_SIZE", 0);
    set_default("NCCL_MIN_CTAS", hosts > 1 ? 1 : blocks);
    set_default("NCCL_MAX_CTAS", blocks);
}

static void run_rank(const char *path, const char *label, char **arguments) {
    if (!(driver = dlopen("libcuda.so.1", RTLD_NOW))) FAIL("%s", dlerror());
    int devices;
    void *context;
    CUDA(cuInit, 0);
    CUDA(cuDeviceGetCount, &devices);
    CUDA(cuDevicePrimaryCtxRetain, &context, me % devices);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuStreamCreate, &stream, 1);
    CUDA(cuMemAllocHost_v2, &read_back, (size_t)READ_BYTES);
    if (ranks > devices) share_gpu(me % devices, (ranks + devices - 1) / devices);
    if (hosts > 1) set_default("NCCL_HOSTID", me * hosts / ranks);
    set_default("NCCL_IB_DISABLE", 1);
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);

    if (!(library = dlopen(path, RTLD_NOW))) FAIL("%s", dlerror());
    if (me == 0) NCCL(ncclGetUniqueId, &shared->id);
    barrier();
    double start = now();
    NCCL(ncclCommInitRank, &comm, ranks, shared->id, me);
    double creation = largest(now() - start);
    if (me == 0) printf("%s,%d,%d,create,0,%.0f\n", label, ranks, hosts, creation * 1e6);
    for (; *arguments; arguments++) {
        s = parse_series(*arguments);
        time_series(label);
    }
    barrier();
    NCCL(ncclCommDestroy, comm);
}

static size_t number(const char *text, size_t least, size_t most) {
    char *end;
    size_t value = strtoull(text, &end, 10);
    if (*end || value < least || value > most) FAIL("\"%s\" is not a number from %zu to %zu", text, least, most);
    return value;
}

int main(int argc, char **argv) {
    for (int flag; (flag = getopt(argc, argv, "r:H:b:e:f:")) != -1;) {
        if (flag == 'r') ranks = number(optarg, 2, MAX_RANKS);
        else if (flag == 'H') hosts = number(optarg, 1, MAX_RANKS);
        else if (flag == 'b') first_size = number(optarg, 1, 1ull << 36);
        else if (flag == 'e') last_size = number(optarg, 1, 1ull << 36);
        else if (flag == 'f') factor = number(optarg, 2, 1 << 20);
        else FAIL("%s", USAGE);
    }
    if (argc - optind < 3 || strpbrk(argv[optind + 1], ",\"\n")) FAIL("%s", USAGE);
    for (int i = optind + 2; i < argc; i++) parse_series(argv[i]);
    // Large enough that the calls of one batch do not find their buffers in the cache.
    pool_bytes = last_size < 1 << 20 ? MAX_CALLS * last_size : last_size < 256 << 20 ? 256 << 20 : last_size;
    pool_bytes = ((pool_bytes >> 21) + (pool_bytes % (1 << 21) > 0)) << 21;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (me = 0; me < ranks; me++) {
        pid_t child = fork();
        if (child < 0) FAIL("cannot start rank %d", me);
        if (child) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        run_rank(argv[optind], argv[optind + 1], argv + optind + 2);
        return 0;
    }
    for (int status; wait(&status) > 0;) {
        if (status) FAIL("a rank ended with status %d", status);
    }
}
