/* A network plugin for NCCL over Unix sockets, for the version from 8 to 12 that VERSION says. It
 * is as awkward as the interface allows, and aborts when its caller breaks a rule. Data moves only
 * in `test`, and a long message is accepted only once its receive is posted.
 *
 * FAULT names a function that fails. With STRICT_CLOSE, a close in mid-request aborts too. With
 * NAMED_SOCKETS, its sockets are files in TMPDIR, and so join network namespaces.
 *
 * The variable MOCK_NET holds any of these words:
 *   cuda          Takes GPU memory. `listen` needs a context, allocates, and waits for a stream.
 *   fake-gpu      Takes GPU memory, which must really be host memory.
 *   dma-buf       Has regMrDmaBuf.
 *   eager         Accepts a message of any length before its receive is posted.
 *   slow-sends    A send takes a tenth of a second, unless another is posted behind it.
 *   force-flush   Sets forceFlush. In host memory, a message is wrong until it has been flushed.
 *   sets-proto    `init` sets NCCL_PROTO.
 *   no-gpu-mr     regMr refuses GPU memory.
 *   no-dma-buf-mr regMrDmaBuf refuses everything.
 *
 * Tests read its counters with mock_net_count, and hold up `listen` with mock_net_block_listen.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/times.h>
#include <sys/un.h>
#include <unistd.h>

#ifndef VERSION
#define VERSION 11
#endif
#ifndef FAULT
#define FAULT ""
#endif
#ifndef STRICT_CLOSE
#define STRICT_CLOSE 0
#endif

#define JOIN(a, b) a##b
#define TABLE_OF(version) JOIN(ncclNetPlugin_v, version)
#define table TABLE_OF(VERSION)
#if VERSION >= 11
#define CONTEXT void *context,
#define CHECK_CONTEXT assert(context == &table)
#else
#define CONTEXT
#define CHECK_CONTEXT
#endif
#if VERSION == 10
#define CONFIG int *traffic_class,
#else
#define CONFIG
#endif
#if VERSION >= 10
#define PROFILE void *profile,
#else
#define PROFILE
#endif
#if VERSION >= 9
typedef size_t length;
#else
typedef int length;
#endif
#define FAIL(status, ...) return warn(2, 0, __FILE__, __LINE__, __VA_ARGS__), status
#define FAIL_IF_ASKED(name) \
    if (!strcmp(FAULT, name)) FAIL(SYSTEM_ERROR, "cable %d is %s", 7, "cut")

enum { DEPTH = 8, EAGER_BYTES = 8 << 10, PACKET_BYTES = 32 << 10 };
enum { HOST = 1, GPU = 2, DMA_BUF = 4 };
enum { CUDA_ERROR = 1, SYSTEM_ERROR = 2, USAGE_ERROR = 5, REMOTE_ERROR = 6 };

typedef void logger(int, unsigned long, const char *, int, const char *, ...);
static logger *warn;
extern struct table { const char *name; void *functions[21]; } table;

static int uses_cuda, memory_kinds = HOST, forces_flush, is_always_eager, has_slow_sends;
static size_t max_bytes = 100000;

static int has_option(const char *word) {
    const char *words = getenv("MOCK_NET"), *at = words;
    for (; at && (at = strstr(at, word)); at++)
        if ((at == words || strchr(" ,", at[-1])) && strchr(" ,", at[strlen(word)])) return 1;
    return 0;
}

/* Counters, for the whole process. */

#define COUNTERS(X) \
    X(gpu_bytes_sent) X(host_bytes_sent) X(gpu_bytes_received) X(host_bytes_received) X(flushes) \
    X(most_sends_in_flight) X(listens) X(listens_on_device_1) X(connections) X(memory_handles) \
    X(dma_buf_registrations) X(abandoned_requests) X(version) X(traffic_class)
#define ADD(counter, amount) (void)((counter) += (amount))
#define FIELD(name) _Atomic uint64_t name;
static struct { COUNTERS(FIELD) } counts;
static _Atomic int blocks_listen;

uint64_t mock_net_count(const char *wanted) {
#define FIND(name) if (!strcmp(wanted, #name)) return counts.name;
    COUNTERS(FIND)
    abort();
}

void mock_net_block_listen(int blocks) { blocks_listen = blocks; }

/* The CUDA driver. Each context gets a stream and a pinned buffer, which are never freed. */

static struct {
    int (*current_context)(void **), (*allocate)(uint64_t *, size_t);
    int (*allocate_pinned)(char **, size_t, unsigned), (*create_stream)(void **, unsigned, int);
    int (*copy)(void *, const void *, size_t, void *), (*synchronise)(void *);
} cuda;
static struct copier { void *context, *stream; char *pinned; pthread_mutex_t lock; } copiers[64];
static pthread_mutex_t copiers_lock = PTHREAD_MUTEX_INITIALIZER;

static int load_cuda(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    return driver && (cuda.current_context = dlsym(driver, "cuCtxGetCurrent")) &&
           (cuda.allocate = dlsym(driver, "cuMemAlloc_v2")) &&
           (cuda.allocate_pinned = dlsym(driver, "cuMemHostAlloc")) &&
           (cuda.create_stream = dlsym(driver, "cuStreamCreateWithPriority")) &&
           (cuda.copy = dlsym(driver, "cuMemcpyAsync")) &&
           (cuda.synchronise = dlsym(driver, "cuStreamSynchronize"));
}

/* NULL if no context is current. */
static struct copier *current_copier(void) {
    enum { NON_BLOCKING = 1, HIGHEST_PRIORITY = -100 };
    struct copier *copier = copiers;
    void *context = NULL;
    if (cuda.current_context(&context) || !context) return NULL;
    pthread_mutex_lock(&copiers_lock);
    while (copier->context && copier->context != context) copier++, assert(copier < copiers + 64);
    if (!copier->context && !cuda.create_stream(&copier->stream, NON_BLOCKING, HIGHEST_PRIORITY) &&
        !cuda.allocate_pinned(&copier->pinned, PACKET_BYTES, 0))
        copier->context = context;
    pthread_mutex_unlock(&copiers_lock);
    return copier->context ? copier : NULL;
}

/* As in AWS's plugin, a thread's first listener allocates GPU memory. */
static int make_endpoint(void) {
    static __thread uint64_t memory;
    struct copier *copier = current_copier();
    if (!copier) FAIL(CUDA_ERROR, "no CUDA context is current");
    if ((!memory && cuda.allocate(&memory, 4096)) || cuda.synchronise(copier->stream))
        FAIL(CUDA_ERROR, "cannot allocate an endpoint");
    return 0;
}

static int copy_with_cuda(struct copier *copier, char *gpu, char *host, size_t len, int to_gpu) {
    char *to = to_gpu ? gpu : copier->pinned, *from = to_gpu ? copier->pinned : gpu;
    pthread_mutex_lock(&copier->lock);
    if (to_gpu) memcpy(from, host, len);
    int status = cuda.copy(to, from, len, copier->stream) || cuda.synchronise(copier->stream);
    if (!to_gpu) memcpy(host, to, len);
    pthread_mutex_unlock(&copier->lock);
    if (status) FAIL(CUDA_ERROR, "cannot copy %zu bytes of GPU memory", len);
    return 0;
}

/* Devices and connections. */

struct properties {
    char *name, *pci_path;
    uint64_t guid;
    int memory_kinds, global_registration;
#if VERSION >= 9
    int force_flush;
#endif
    int megabits, port;
    float latency;
    int max_connections, max_receives, device_type, device_version;
#if VERSION >= 9
    int fused[VERSION >= 12 ? 9 : 5];
    size_t max_message, max_collective;
#endif
#if VERSION >= 11
    int max_multi_request;
#endif
#if VERSION >= 12
    int16_t rail, plane;
#endif
};

struct handle { int attempts; socklen_t len; struct sockaddr_un name; };
struct memory { struct connection *connection; char *data; size_t len; int kind; struct copier *copier; };
struct request { struct connection *connection; struct memory *memory; char *data; size_t len, moved; int is_flush; clock_t posted_at; };
struct connection {
    int socket, sends, calls;
    _Atomic int memories;
    /* A sender counts the receives that its peer has posted. */
    size_t posted, finished, credits, flushing;
    struct request requests[DEPTH];
};
struct packet { uint64_t message_len, words[PACKET_BYTES / 8]; };

static struct connection *wrap(int socket, int sends) {
    struct connection *made = calloc(1, sizeof *made);
    made->socket = socket, made->sends = sends;
    return ADD(counts.connections, 1), made;
}

static int new_socket(void) {
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static int count_devices(int *count) { return *count = 2, 0; }

static int describe(int device, struct properties *out) {
    *out = (struct properties){.name = device ? "mock1" : "mock0", .memory_kinds = memory_kinds,
                               .megabits = 10000, .max_receives = 1};
#if VERSION >= 9
    out->force_flush = forces_flush, out->max_message = max_bytes;
#endif
    return 0;
}

static int start_listening(CONTEXT int device, struct handle *handle, void **listener) {
    static_assert(sizeof *handle <= 128, "a handle has 128 bytes");
    CHECK_CONTEXT;
    ADD(counts.listens, 1), ADD(counts.listens_on_device_1, device == 1);
    FAIL_IF_ASKED("listen");
    while (blocks_listen) usleep(1000);
    if (uses_cuda && make_endpoint()) return CUDA_ERROR;
    int socket = new_socket();
    *handle = (struct handle){0, sizeof handle->name, {AF_UNIX}};
    *listener = wrap(socket, 0);
    socklen_t len = sizeof(sa_family_t);
#ifdef NAMED_SOCKETS
    static _Atomic int made;
    len += snprintf(handle->name.sun_path, 80, "%s/%d.%d", getenv("TMPDIR"), getpid(), made++);
#endif
    return bind(socket, &handle->name, len) || listen(socket, 1) ||
           getsockname(socket, &handle->name, &handle->len) ? SYSTEM_ERROR : 0;
}

static int dial(CONTEXT int device, CONFIG struct handle *handle, void **made, void **offload) {
    CHECK_CONTEXT;
    assert((device == 0 || device == 1) && !*offload);
    FAIL_IF_ASKED("connect");
#if VERSION == 10
    if (*traffic_class != -1) counts.traffic_class = *traffic_class;
#endif
    if (++handle->attempts < 3) return 0;
    int socket = new_socket();
    if (connect(socket, &handle->name, handle->len)) return close(socket), REMOTE_ERROR;
    return *made = wrap(socket, 1), 0;
}

static int answer(struct connection *listener, void **made, void **offload) {
    int socket = accept4(listener->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (socket < 0) return errno == EAGAIN ? 0 : SYSTEM_ERROR;
    return *made = wrap(socket, 0), 0;
}

static int hang_up(struct connection *connection) {
    size_t in_flight = connection->posted - connection->finished + connection->flushing;
    assert(!connection->memories && (!STRICT_CLOSE || !in_flight));
    ADD(counts.abandoned_requests, in_flight), ADD(counts.connections, -1);
    close(connection->socket);
    return free(connection), 0;
}

/* Memory. */

static int add_memory(struct connection *connection, char *data, size_t len, int kind, struct memory **made) {
    struct copier *copier = NULL;
    assert(kind == HOST || (kind == GPU && memory_kinds & GPU));
    if (kind == GPU && uses_cuda && !(copier = current_copier()))
        FAIL(CUDA_ERROR, "no CUDA context is current");
    *made = malloc(sizeof **made);
    **made = (struct memory){connection, data, len, kind, copier};
    return ADD(connection->memories, 1), ADD(counts.memory_handles, 1), 0;
}

static int pin(struct connection *connection, char *data, size_t len, int kind, struct memory **made) {
    if (kind == GPU && has_option("no-gpu-mr")) FAIL(SYSTEM_ERROR, "no peer-memory module");
    return add_memory(connection, data, len, kind, made);
}

static int pin_dma_buf(struct connection *connection, char *data, size_t len, int kind,
                       uint64_t offset, int file, struct memory **made) {
    assert(memory_kinds & DMA_BUF && fcntl(file, F_GETFD) >= 0);
    if (has_option("no-dma-buf-mr")) FAIL(SYSTEM_ERROR, "no dma-buf support");
    return ADD(counts.dma_buf_registrations, 1), add_memory(connection, data, len, kind, made);
}

static int unpin(struct connection *connection, struct memory *memory) {
    assert(memory->connection == connection);
    for (int index = 0; STRICT_CLOSE && index < DEPTH; index++)
        assert(!connection->requests[index].connection || connection->requests[index].memory != memory);
    return ADD(connection->memories, -1), ADD(counts.memory_handles, -1), free(memory), 0;
}

static void check_range(struct connection *connection, struct memory *memory, char *data, size_t len) {
    assert(memory->connection == connection && len <= max_bytes);
    assert(data >= memory->data && data + len <= memory->data + memory->len);
}

/* Requests. */

static clock_t ticks(void) { return times(&(struct tms){0}); }

static int post(struct connection *connection, char *data, size_t len, struct memory *memory,
                struct request **request) {
    check_range(connection, memory, data, len);
    assert(!*request);
    if (++connection->calls % 5 == 0 || connection->posted == connection->finished + DEPTH)
        return 0;
    *request = &connection->requests[connection->posted++ % DEPTH];
    **request = (struct request){connection, memory, data, len, .posted_at = ticks()};
    return 1;
}

static int post_send(struct connection *connection, char *data, length len, int tag,
                     struct memory *memory, PROFILE struct request **request) {
    char credit;
    ssize_t got;
    while ((got = recv(connection->socket, &credit, 1, 0)) > 0) connection->credits++;
    if (got == 0) return REMOTE_ERROR;
    int is_eager = (len <= EAGER_BYTES || is_always_eager) && connection->posted < connection->credits + DEPTH;
    if (is_eager || connection->posted < connection->credits)
        post(connection, data, len, memory, request);
    uint64_t in_flight = connection->posted - connection->finished, most = counts.most_sends_in_flight;
    while (most < in_flight && !atomic_compare_exchange_weak(&counts.most_sends_in_flight, &most, in_flight)) {}
    return 0;
}

static int post_receive(struct connection *connection, int count, char **data, length *len,
                        int *tags, struct memory **memory, PROFILE struct request **request) {
    assert(count == 1);
    if (post(connection, *data, *len, *memory, request)) send(connection->socket, "", 1, MSG_NOSIGNAL);
    return 0;
}

static int post_flush(struct connection *connection, int count, char **data, int *len,
                      struct memory **memory, struct request **request) {
    assert(count == 1 && *len > 0 && !connection->sends);
    check_range(connection, *memory, *data, *len);
    *request = malloc(sizeof **request);
    **request = (struct request){connection, *memory, *data, *len, .is_flush = 1};
    return connection->flushing++, ADD(counts.flushes, 1), 0;
}

/* Spoils a message's first byte, or restores it. */
static void toggle_visibility(struct request *request) {
    if (forces_flush && !request->memory->copier && request->len) *request->data ^= 0xff;
}

/* These two move packets until the message is complete or the socket would block. */

static int send_packets(struct request *request, int *done) {
    struct memory *memory = request->memory;
    struct packet packet;
    while (!*done) {
        size_t left = request->len - request->moved, len = left < PACKET_BYTES ? left : PACKET_BYTES;
        char *from = request->data + request->moved;
        packet.message_len = request->len;
        if (!memory->copier || !len) memcpy(packet.words, from, len);
        else if (copy_with_cuda(memory->copier, from, (char *)packet.words, len, 0)) return CUDA_ERROR;
        if (send(request->connection->socket, &packet, 8 + len, MSG_NOSIGNAL) < 0)
            return errno == EAGAIN ? 0 : REMOTE_ERROR;
        *(memory->kind == GPU ? &counts.gpu_bytes_sent : &counts.host_bytes_sent) += len;
        *done = (request->moved += len) == request->len;
    }
    return 0;
}

static int receive_packets(struct request *request, int *done) {
    struct memory *memory = request->memory;
    struct packet packet;
    while (!*done) {
        ssize_t got = recv(request->connection->socket, &packet, sizeof packet, 0);
        /* A sender that left credits unread causes one reset, ahead of its last packets. */
        if (got < 0 && errno == ECONNRESET) continue;
        if (got <= 0) return got < 0 && errno == EAGAIN ? 0 : REMOTE_ERROR;
        if (packet.message_len > request->len) FAIL(USAGE_ERROR, "message truncated");
        size_t len = got - 8, at = 0;
        char *to = request->data + request->moved;
        if (memory->copier) {
            if (len && copy_with_cuda(memory->copier, to, (char *)packet.words, len, 1)) return CUDA_ERROR;
        } else {
            /* A reader may poll for whole words, which memcpy could split or write twice. */
            for (; (uintptr_t)to % 8 == 0 && at + 8 <= len; at += 8)
                *(volatile uint64_t *)(to + at) = packet.words[at / 8];
            memcpy(to + at, (char *)packet.words + at, len - at);
        }
        *(memory->kind == GPU ? &counts.gpu_bytes_received : &counts.host_bytes_received) += len;
        *done = (request->moved += len) == (request->len = packet.message_len);
    }
    return toggle_visibility(request), 0;
}

static int test(struct request *request, int *done, int *len) {
    struct connection *connection = request->connection;
    assert(connection);
    FAIL_IF_ASKED("test");
    *done = 0;
    if (request->is_flush) {
        if ((*done = ++request->moved == 3))
            toggle_visibility(request), connection->flushing--, free(request);
        return 0;
    }
    if (request != &connection->requests[connection->finished % DEPTH]) return 0;
    int is_lone_send = connection->sends && connection->posted == connection->finished + 1;
    if (has_slow_sends && is_lone_send && ticks() - request->posted_at < sysconf(_SC_CLK_TCK) / 10) return 0;
    int status = (connection->sends ? send_packets : receive_packets)(request, done);
    if (*done) *len = request->len, request->connection = NULL, connection->finished++;
    return status;
}

#if VERSION >= 11
static int init(void **context, uint64_t id, int *traffic_class, logger *log, void *profiler) {
    assert(profiler);
    *context = &table;
    if (*traffic_class != -1) {
        counts.traffic_class = *traffic_class;
        return 0;
    }
#elif VERSION == 10
static int init(logger *log, void *profiler) {
    assert(profiler);
#else
static int init(logger *log) {
#endif
    assert(!warn);
    warn = log;
    counts.version = VERSION;
    FAIL_IF_ASKED("init");
    uses_cuda = has_option("cuda"), forces_flush = VERSION >= 9 && has_option("force-flush");
    if (uses_cuda && !load_cuda()) FAIL(CUDA_ERROR, "cannot load libcuda.so.1");
    if (uses_cuda || has_option("fake-gpu")) memory_kinds |= GPU;
    if (has_option("sets-proto")) setenv("NCCL_PROTO", "simple", 0);
    is_always_eager = has_option("eager"), has_slow_sends = has_option("slow-sends");
    if (has_option("dma-buf")) memory_kinds |= DMA_BUF;
    if (uses_cuda || VERSION == 8) max_bytes = 1 << 30;
    table = (struct table){"Mock", {init, count_devices, describe, start_listening, dial, answer,
                                    pin, pin_dma_buf, unpin, post_send, post_receive, post_flush,
                                    test, hang_up, hang_up, hang_up}};
    return 0;
}

struct table table = {"Mock", {init}};
