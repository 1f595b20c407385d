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
    "usage: nccl_timer [-r RANKS] [-H HOSTS] [-w PLUGIN] [-b BYTES] [-e BYTES] [-f FACTOR] LIBRARY LABEL SERIES...\n"
    "HOSTS is a count to split the ranks among, hosts times ranks as in 2x4, or each host's ranks as in 3,1,2.\n"
    "Hosts talk over loopback TCP, or with -w over the stand-in wire, whose PLUGIN is built from wire.cu.\n"
    "A series is COLLECTIVE/TYPE/MEMORY/LAUNCH[/OP], such as all_reduce/f32/plain/eager:\n"
    "  all_reduce, all_gather, reduce_scatter, broadcast, alltoall, sendrecv\n"
    "  f32, bf16\n"
    "  plain (cudaMalloc), shareable (ncclMemAlloc), window (the same, registered)\n"
    "  eager, graph, single (one call of the first size), delayed (the same, after 50 ms of another kernel)\n"
    "  sum, avg";

#define MAX_RANKS 64
#define MAX_WIRE_PORTS 16
#define BATCHES 5
#define BATCH_SECONDS 0.003
#define MAX_CALLS 200
// Up to this size, a batch has at least this many calls.
#define SMALL_BYTES (64 << 10)
#define SMALL_CALLS 100
// A call that takes longer than a batch should is timed alone, this many times.
#define SLOW_BATCHES 3
#define DELAY_NS 50000000
// Long enough to enqueue a few calls.
#define ENQUEUE_NS 1000000
// Inputs repeat after this many elements. It is prime, so misplaced data differs.
#define PERIOD 8191
#define SLOT_ALIGN 512
#define READ_BYTES (PERIOD * 512)
#define LENGTH(array) (int)(sizeof(array) / sizeof *(array))

static int me, ranks = 2, hosts = 1, host_sizes[MAX_RANKS];
// The path of the wire's plugin, if the ranks are on it.
static const char *wire;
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
    atomic_long arrived;
    double values[MAX_RANKS];
    // How many delay kernels of each rank have waited their time out.
    _Alignas(128) uint32_t delays[MAX_RANKS];
} *shared;

static void barrier(void) {
    static long expected;
    expected += ranks;
    for (shared->arrived++; shared->arrived < expected;) sched_yield();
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
enum { EAGER, GRAPH, SINGLE, DELAYED };
static const char *LAUNCHES[] = {"eager", "graph", "single", "delayed"};
enum { SUM, AVG };
static const char *OPS[] = {"sum", "avg"};

typedef struct { int collective, type, memory, launch, op; } series;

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
    parsed.op = text ? choice(&text, OPS, LENGTH(OPS)) : SUM;
    if (text) FAIL("%s", USAGE);
    if (parsed.op == AVG && parsed.collective != ALL_REDUCE && parsed.collective != REDUCE_SCATTER) {
        FAIL("%s has no average", COLLECTIVES[parsed.collective]);
    }
    return parsed;
}

// The series being timed. Each call takes the next slot of its input and output pools.
static series s;
static size_t element_bytes, pool_bytes, slot_bytes, next_slot;
static char *input, *output, *read_back;
// Two periods of each rank's input, and after those, of their reduction.
static char tables[MAX_RANKS + 1][2 * PERIOD * sizeof(float)];

// A library may multiply by the rounded reciprocal of the rank count.
static int is_rounded(void) { return s.op == AVG && ranks & (ranks - 1); }

// The values are whole and not zero, and even bf16 holds every partial sum. Where an average is
// rounded they are multiples of the rank count, so that it matters little when a library divides.
static void fill_input(void) {
    uint32_t step = is_rounded() ? ranks : 1, choices = 256 / ranks / step;
    if (choices < 2) choices = 2;
    for (size_t i = 0; i < 2 * PERIOD; i++) {
        float sum = 0;
        for (int rank = 0; rank <= ranks; rank++) {
            uint32_t noise = (uint32_t)(i % PERIOD * MAX_RANKS + rank) * 2654435761u;
            float value = rank < ranks ? step * (1 + (noise >> 16) % choices) : s.op == AVG ? sum / ranks : sum;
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
    int type = s.type == F32 ? 7 : 9, op = s.op == AVG ? 4 : 0;
    if (s.collective == ALL_REDUCE) NCCL(ncclAllReduce, from, to, count, type, op, comm, stream);
    if (s.collective == ALL_GATHER) NCCL(ncclAllGather, from, to, count, type, comm, stream);
    if (s.collective == REDUCE_SCATTER) NCCL(ncclReduceScatter, from, to, count, type, op, comm, stream);
    if (s.collective == BROADCAST) NCCL(ncclBroadcast, from, to, count, type, 0, comm, stream);
    if (s.collective == ALLTOALL) NCCL(ncclAlltoAll, from, to, count, type, comm, stream);
    if (s.collective == SENDRECV) {
        NCCL(ncclGroupStart);
        NCCL(ncclSend, from, count, type, (me + 1) % ranks, comm, stream);
        NCCL(ncclRecv, to, count, type, (me + ranks - 1) % ranks, comm, stream);
        NCCL(ncclGroupEnd);
    }
}

// A rounded average may be off by one in the last place for every eight ranks. All else is exact.
static int matches(const char *found, const char *wanted, size_t bytes) {
    if (!memcmp(found, wanted, bytes)) return 1;
    if (!is_rounded()) return 0;
    for (size_t at = 0; at < bytes; at += element_bytes) {
        int64_t a = 0, b = 0;
        memcpy(&a, found + at, element_bytes);
        memcpy(&b, wanted + at, element_bytes);
        if (llabs(a - b) > (ranks + 7) / 8) return 0;
    }
    return 1;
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
        if (!matches(read_back + done % READ_BYTES, tables[source] + from % period, left < period ? left : period)) {
            FAIL("rank %d: wrong result of %s, from byte %zu of %zu", me, COLLECTIVES[s.collective], done, bytes);
        }
    }
}

// Comes before the call whose result is checked, so that an earlier result cannot pass for it.
static void clear(size_t slot) { CUDA(cuMemsetD8Async, output + slot_at(slot), 0xff, slot_bytes, stream); }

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

static double median(double *times, int count) {
    qsort(times, count, sizeof *times, ascending);
    return times[count / 2];
}

static double batched_seconds(size_t count) {
    // The first call may open links, so only the second tells how long one takes.
    batch(count, 1, NULL);
    int is_small = slot_bytes <= SMALL_BYTES, calls = 1, batches = SLOW_BATCHES;
    if (batch(count, 1, NULL) < BATCH_SECONDS || is_small) {
        double wanted = 4 + BATCH_SECONDS / batch(count, 4, NULL);
        calls = wanted < MAX_CALLS ? wanted : MAX_CALLS, batches = BATCHES;
        if (is_small && calls < SMALL_CALLS) calls = SMALL_CALLS;
    }
    void *graph = s.launch == GRAPH ? capture(count, calls) : NULL;
    size_t last = next_slot - 1 + (graph ? 0 : batches * calls), first = last + 1 - calls;
    int is_one_slot = slot_at(first) == slot_at(last);
    double times[BATCHES];
    for (int i = 0; i < batches; i++) {
        if (i == batches - 1) clear(last);
        if (i == batches - 1 && !is_one_slot) clear(first);
        times[i] = batch(count, calls, graph);
    }
    check(last, count);
    if (!is_one_slot) check(first, count);
    if (graph) CUDA(cuGraphExecDestroy, graph);
    return median(times, batches);
}

// Spins for some nanoseconds, writes `number` to `delays[me]`, and waits until every rank has done
// so. Thread i watches rank i. So the kernels of all ranks end within a read of host memory.
static const char DELAY_PTX[] =
    ".version 6.0\n.target sm_70\n.address_size 64\n"
    ".visible .entry delay(.param .u64 nanoseconds, .param .u64 delays, .param .u32 me, .param .u32 number) {\n"
    "  .reg .u64 %end, %time, %at;\n"
    "  .reg .u32 %me, %number, %rank, %seen;\n"
    "  .reg .pred %p;\n"
    "  ld.param.u64 %end, [nanoseconds];\n"
    "  ld.param.u64 %at, [delays];\n"
    "  ld.param.u32 %me, [me];\n"
    "  ld.param.u32 %number, [number];\n"
    "  mov.u32 %rank, %tid.x;\n"
    "  mad.wide.u32 %at, %rank, 4, %at;\n"
    "  mov.u64 %time, %globaltimer;\n"
    "  add.u64 %end, %end, %time;\n"
    "SPIN:\n"
    "  mov.u64 %time, %globaltimer;\n"
    "  setp.lt.u64 %p, %time, %end;\n"
    "  @%p bra SPIN;\n"
    "  setp.eq.u32 %p, %rank, %me;\n"
    "  @%p st.volatile.global.u32 [%at], %number;\n"
    "  bar.sync 0;\n"
    "WATCH:\n"
    "  ld.volatile.global.u32 %seen, [%at];\n"
    "  setp.lt.u32 %p, %seen, %number;\n"
    "  @%p bra WATCH;\n"
    "  ret;\n"
    "}\n";
static void *delay_kernel, *delays_on_device, *started, *ended;

// Loading waits for running kernels, so this comes before the communicator is made.
static void prepare_delays(void) {
    void *module;
    CUDA(cuModuleLoadData, &module, DELAY_PTX);
    CUDA(cuModuleGetFunction, &delay_kernel, module, "delay");
    CUDA(cuMemHostRegister_v2, shared, (sizeof *shared + getpagesize() - 1) / getpagesize() * getpagesize(), 3);
    CUDA(cuMemHostGetDevicePointer_v2, &delays_on_device, shared->delays, 0);
    CUDA(cuEventCreate, &started, 0);
    CUDA(cuEventCreate, &ended, 0);
}

static void delay(uint64_t nanoseconds) {
    static uint32_t number;
    number++;
    void *parameters[] = {&nanoseconds, &delays_on_device, &me, &number};
    CUDA(cuLaunchKernel, delay_kernel, 1, 1, 1, ranks, 1, 1, 0, stream, parameters, NULL);
}

// The GPU's time for one call, on the slowest rank. All is enqueued before the GPU comes to it:
// two calls that leave the library warm, the delay, and the call that counts.
static double single_seconds(size_t count) {
    double times[BATCHES];
    batch(count, 2, NULL);
    for (int i = 0; i < BATCHES; i++) {
        float milliseconds;
        clear(next_slot + 2);
        barrier();
        delay(ENQUEUE_NS);
        call(count);
        call(count);
        delay(s.launch == DELAYED ? DELAY_NS : 0);
        CUDA(cuEventRecord, started, stream);
        call(count);
        CUDA(cuEventRecord, ended, stream);
        CUDA(cuStreamSynchronize, stream);
        CUDA(cuEventElapsedTime, &milliseconds, started, ended);
        times[i] = largest(milliseconds * 1e-3);
    }
    check(next_slot - 1, count);
    return median(times, BATCHES);
}

// The hosts are a count where they are equal, and otherwise their sizes, as in 3+1+2.
static void report(const char *label, const char *name, size_t bytes, double seconds) {
    if (me != 0) return;
    int are_equal = 1;
    for (int host = 0; host < hosts; host++) are_equal &= host_sizes[host] == host_sizes[0];
    printf("%s,%d,%d", label, ranks, are_equal ? hosts : host_sizes[0]);
    for (int host = 1; !are_equal && host < hosts; host++) printf("+%d", host_sizes[host]);
    printf(",%s,%zu,%.3f%s\n", name, bytes, seconds * 1e6, wire ? ",wire" : "");
    fflush(stdout);
}

static void time_series(const char *label) {
    static char is_warm[LENGTH(COLLECTIVES)][LENGTH(MEMORIES)];
    char name[64];
    snprintf(name, sizeof name, "%s/%s/%s/%s%s", COLLECTIVES[s.collective], TYPES[s.type], MEMORIES[s.memory],
             LAUNCHES[s.launch], s.op == AVG ? "/avg" : "");
    element_bytes = s.type == F32 ? 4 : 2;
    choose_pools();
    fill_input();
    size_t blocks = has_blocks() ? ranks : 1;
    // A library may prepare buffers in the background when it first sees them.
    if (!is_warm[s.collective][s.memory]) {
        is_warm[s.collective][s.memory] = 1;
        slot_bytes = pool_bytes;
        batch((last_size < 4 << 20 ? last_size : 4 << 20) / element_bytes / blocks, 2, NULL);
        usleep(30000);
    }
    for (size_t size = first_size; size <= last_size; size *= factor) {
        size_t count = size / element_bytes / blocks, bytes = count * element_bytes * blocks;
        if (!count) continue;
        slot_bytes = (bytes + SLOT_ALIGN - 1) / SLOT_ALIGN * SLOT_ALIGN;
        report(label, name, bytes, s.launch >= SINGLE ? single_seconds(count) : batched_seconds(count));
        if (s.launch >= SINGLE) break;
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
    int multiprocessors, blocks = wire ? (ranks <= 4 ? 16 : 8) : hosts > 1 ? 4 : 64;
    int wire_blocks = !wire ? 0 : hosts == ranks ? 4 : 8;
    CUDA(cuDeviceGetAttribute, &multiprocessors, 16, device);
    while (blocks > 1 && (blocks + wire_blocks) * sharers > multiprocessors) {
        if (wire_blocks >= blocks) wire_blocks /= 2;
        else blocks /= 2;
    }
    set_default("NCCL_MULTI_RANK_GPU_ENABLE", 1);
    set_default("NCCL_NVLS_ENABLE", 0);
    set_default("NCCL_CGA_CLUSTER_SIZE", 0);
    set_default("NCCL_MIN_CTAS", hosts > 1 && !wire ? 1 : blocks);
    set_default("NCCL_MAX_CTAS", blocks);
    if (!wire) return;
    set_default("WIRE_BLOCKS", wire_blocks);
    int total = (atoi(getenv("NCCL_MAX_CTAS")) + atoi(getenv("WIRE_BLOCKS"))) * sharers;
    if (me == 0 && total > multiprocessors) {
        fprintf(stderr, "%d blocks on %d multiprocessors may hang: lower NCCL_MAX_CTAS or WIRE_BLOCKS\n", total, multiprocessors);
    }
}

static void join_host(void) {
    int host = 0;
    for (int before = host_sizes[0]; before <= me; before += host_sizes[host]) host++;
    char text[16];
    snprintf(text, sizeof text, "host%d", host);
    if (hosts > 1) setenv("NCCL_HOSTID", text, 1);
    if (!wire) return;
    if (host_sizes[host] > MAX_WIRE_PORTS) FAIL("a host on the wire has at most %d ranks", MAX_WIRE_PORTS);
    snprintf(text, sizeof text, "%d", host_sizes[host]);
    setenv("WIRE_NICS", text, 1);
    setenv("NCCL_NET_PLUGIN", wire, 1);
    setenv("NCCL_NET", "wire", 1);
    setenv("NCCL_NET_GDR_LEVEL", "SYS", 1);
    setenv("NCCL_NET_GDR_READ", "1", 1);
}

static void run_rank(const char *path, const char *label, char **arguments) {
    if (!(driver = dlopen("libcuda.so.1", RTLD_NOW))) FAIL("%s", dlerror());
    int devices;
    void *context;
    CUDA(cuInit, 0);
    CUDA(cuDeviceGetCount, &devices);
    // The wire works only on the first GPU.
    if (wire) devices = 1;
    CUDA(cuDevicePrimaryCtxRetain, &context, me % devices);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuStreamCreate, &stream, 1);
    CUDA(cuMemAllocHost_v2, &read_back, (size_t)READ_BYTES);
    if (ranks > devices) share_gpu(me % devices, (ranks + devices - 1) / devices);
    for (char **argument = arguments; *argument && !delay_kernel; argument++) {
        if (parse_series(*argument).launch >= SINGLE) prepare_delays();
    }
    join_host();
    set_default("NCCL_IB_DISABLE", 1);
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);

    if (!(library = dlopen(path, RTLD_NOW))) FAIL("%s", dlerror());
    if (me == 0) NCCL(ncclGetUniqueId, &shared->id);
    barrier();
    double start = now();
    NCCL(ncclCommInitRank, &comm, ranks, shared->id, me);
    report(label, "create", 0, largest(now() - start));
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

// A shape or a list also says how many ranks there are.
static void parse_hosts(char *text, int is_rank_count_given) {
    int total = 0;
    if (strchr(text, 'x')) {
        hosts = number(strsep(&text, "x"), 1, MAX_RANKS);
        for (int host = 0; host < hosts; host++) total += host_sizes[host] = number(text, 1, MAX_RANKS);
    } else if (strpbrk(text, ",+")) {
        for (hosts = 0; text && hosts < MAX_RANKS; hosts++) total += host_sizes[hosts] = number(strsep(&text, ",+"), 1, MAX_RANKS);
        if (text) FAIL("-H gives more than %d hosts", MAX_RANKS);
    } else {
        hosts = number(text, 1, ranks);
        for (; total < ranks; total++) host_sizes[total * hosts / ranks]++;
    }
    if (total < 2 || total > MAX_RANKS) FAIL("-H gives %d ranks, which is not from 2 to %d", total, MAX_RANKS);
    if (is_rank_count_given && total != ranks) FAIL("-H gives %d ranks, but -r gives %d", total, ranks);
    ranks = total;
}

static const char *existing(const char *path) {
    const char *absolute = realpath(path, NULL);
    if (!absolute) FAIL("cannot find %s", path);
    return absolute;
}

int main(int argc, char **argv) {
    char *layout = (char[]){"1"};
    int is_rank_count_given = 0;
    for (int flag; (flag = getopt(argc, argv, "r:H:w:b:e:f:")) != -1;) {
        if (flag == 'r') ranks = number(optarg, 2, MAX_RANKS), is_rank_count_given = 1;
        else if (flag == 'H') layout = optarg;
        else if (flag == 'w') wire = existing(optarg);
        else if (flag == 'b') first_size = number(optarg, 1, 1ull << 36);
        else if (flag == 'e') last_size = number(optarg, 1, 1ull << 36);
        else if (flag == 'f') factor = number(optarg, 2, 1 << 20);
        else FAIL("%s", USAGE);
    }
    if (argc - optind < 3 || strpbrk(argv[optind + 1], ",\"\n")) FAIL("%s", USAGE);
    parse_hosts(layout, is_rank_count_given);
    if (wire && hosts == 1) FAIL("the wire needs two hosts or more: give -H");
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
