// Times any library that has NCCL's interface, with one process for each rank, and prints CSV.
// It needs no CUDA toolkit: cc -std=gnu11 -O2 *.c -o nccl_timer -ldl
#include "timer.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define MAX_BLOCKS 64
#define WORK_QUEUES 32

const char USAGE[] =
    "usage: nccl_timer [-r RANKS] [-H HOSTS] [-w PLUGIN] [-c BLOCKS] [-b BYTES] [-e BYTES] [-f FACTOR] LIBRARY LABEL SERIES...\n"
    "HOSTS is a count to split the ranks among, hosts times ranks as in 2x4, or each host's ranks as in 3,1,2.\n"
    "Hosts talk over loopback TCP, or with -w over the stand-in wire, whose PLUGIN is built from wire.cu.\n"
    "BLOCKS is a count, or `default` for the library's own. Without it, ranks on one GPU get equal shares.\n"
    "A series is COLLECTIVE/TYPE/MEMORY/LAUNCH, such as all_reduce/f32/plain/eager:\n"
    "  all_reduce, all_gather, reduce_scatter, broadcast, alltoall, sendrecv,\n"
    "    put (each rank puts to the next once it has a signal, so two ranks time a put and its answer)\n"
    "  i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, e4m3, e5m2\n"
    "  plain (cudaMalloc), shareable (ncclMemAlloc), window (the same, registered)\n"
    "  eager, graph, single (one call of the first size), delayed (the same, after 50 ms of another kernel),\n"
    "    late (matrix products, alone and beside a call of the last size that waits for its peers),\n"
    "    busy (the same, beside such calls that run all the time)\n"
    "One word from each of these lines may follow, in any order, as in all_reduce/u8/plain/graph/max/group8:\n"
    "  sum, prod, max, min, avg, premul\n"
    "  aligned, offset (both buffers start one element late), skewed (the output starts three late)\n"
    "  groupN (N alike calls in a group), mixedN (N calls of four collectives and four sizes)";

const char *label, *wire;
int me, ranks = 2, hosts = 1, host_sizes[MAX_RANKS], chosen_blocks = SHARE_OF_BLOCKS;
size_t first_size = 128, last_size = 256 << 20, factor = 8;
void *driver, *library, *comm, *stream;

void *symbol(void *from, const char *name) {
    void *found = dlsym(from, name);
    if (!found) FAIL("%s", dlerror());
    return found;
}

static int has_launch(char **arguments, int launch) {
    while (*arguments && parse_series(*arguments).launch != launch) arguments++;
    return *arguments != NULL;
}

static void run_rank(const char *path, char **arguments) {
    int has_products = has_launch(arguments, LATE) || has_launch(arguments, BUSY);
    // Under MPS streams share few work queues, so the products could queue behind the waiting call.
    if (has_products) set_default("CUDA_DEVICE_MAX_CONNECTIONS", WORK_QUEUES);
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
    set_environment(devices);
    if (has_launch(arguments, SINGLE) || has_launch(arguments, DELAYED)) prepare_delays();
    if (has_products) prepare_products();

    if (!(library = dlopen(path, RTLD_NOW))) FAIL("%s", dlerror());
    if (me == 0) NCCL(ncclGetUniqueId, &shared->id);
    barrier();
    double start = now();
    NCCL(ncclCommInitRank, &comm, ranks, shared->id, me);
    report("create", "", 0, largest(now() - start));
    for (; *arguments; arguments++) {
        s = parse_series(*arguments);
        time_series();
    }
    barrier();
    NCCL(ncclCommDestroy, comm);
}

size_t number(const char *text, size_t least, size_t most) {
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
    for (int flag; (flag = getopt(argc, argv, "r:H:w:c:b:e:f:")) != -1;) {
        if (flag == 'r') ranks = number(optarg, 2, MAX_RANKS), is_rank_count_given = 1;
        else if (flag == 'H') layout = optarg;
        else if (flag == 'w') wire = existing(optarg);
        else if (flag == 'c') chosen_blocks = strcmp(optarg, "default") ? (int)number(optarg, 1, MAX_BLOCKS) : DEFAULT_BLOCKS;
        else if (flag == 'b') first_size = number(optarg, 1, 1ull << 36);
        else if (flag == 'e') last_size = number(optarg, 1, 1ull << 36);
        else if (flag == 'f') factor = number(optarg, 2, 1 << 20);
        else FAIL("%s", USAGE);
    }
    if (argc - optind < 3) FAIL("%s", USAGE);
    label = argv[optind + 1];
    // A spreadsheet would take these first characters for a formula.
    if (strpbrk(label, ",\"\r\n") || strchr("=+-@\t", *label)) FAIL("the label must be plain text, without commas or quotes");
    parse_hosts(layout, is_rank_count_given);
    if (wire && hosts == 1) FAIL("the wire needs two hosts or more: give -H");
    if (wire && chosen_blocks == DEFAULT_BLOCKS) FAIL("the wire needs a count of blocks, to leave room for its own");
    for (int i = optind + 2; i < argc; i++) {
        series parsed = parse_series(argv[i]);
        reserve_pools(&parsed);
    }
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (me = 0; me < ranks; me++) {
        pid_t child = fork();
        if (child < 0) FAIL("cannot start rank %d", me);
        if (child) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        run_rank(argv[optind], argv + optind + 2);
        return 0;
    }
    for (int status; wait(&status) > 0;) {
        if (status) FAIL("a rank ended with status %d", status);
    }
    if (shared->wrong_results) FAIL("%s gave wrong results, whose times are left out", label);
}
