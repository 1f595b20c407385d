/* A network plugin for NCCL over Unix sockets, for version 10 or 11 as VERSION says. It is as
 * awkward as the interface allows, and aborts when its caller breaks a rule.
 *
 * FAULT names a function that fails. With STRICT_CLOSE, a close in mid-request aborts too.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#ifndef FAULT
#define FAULT ""
#endif
#ifndef STRICT_CLOSE
#define STRICT_CLOSE 0
#endif
#if VERSION == 11
#define CONTEXT void *context,
#define CONFIG
#define CHECK_CONTEXT assert(context == &table)
#define table ncclNetPlugin_v11
#else
#define CONTEXT
#define CONFIG int *traffic_class,
#define CHECK_CONTEXT
#define table ncclNetPlugin_v10
#endif
#define FAIL_IF_ASKED(name) \
    if (!strcmp(FAULT, name)) return warn(2, 0, __FILE__, __LINE__, "cable %d is %s", 7, "cut"), 2

enum { DEPTH = 3, MAX_BYTES = 100000, SYSTEM_ERROR = 2, REMOTE_ERROR = 6 };

typedef void logger(int, unsigned long, const char *, int, const char *, ...);
static logger *warn;
extern struct table { const char *name; void *functions[21]; } table;

struct properties {
    char *name, *pci_path;
    uint64_t guid;
    int memory_kinds, global_registration, force_flush, megabits, port;
    float latency;
    int max_connections, max_receives, device_type, device_version, fused[5];
    size_t max_message, max_collective;
};

struct handle { int attempts, device; socklen_t len; struct sockaddr_un name; };
struct request { struct connection *connection; char *data; size_t len; };
struct connection {
    int socket, sends, calls;
    char *memory;
    size_t memory_len, posted, finished;
    struct request requests[DEPTH];
};

static struct connection *wrap(int socket, int sends) {
    struct connection *made = calloc(1, sizeof *made);
    made->socket = socket, made->sends = sends;
    return made;
}

static int new_socket(void) {
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static int count_devices(int *count) { return *count = 2, 0; }

static int describe(int device, struct properties *out) {
    *out = (struct properties){.name = device ? "mock1" : "mock0", .memory_kinds = 1,
                               .megabits = 10000, .max_receives = 1, .max_message = MAX_BYTES};
    return 0;
}

static int start_listening(CONTEXT int device, struct handle *handle, void **listener) {
    static_assert(sizeof *handle <= 128, "a handle has 128 bytes");
    CHECK_CONTEXT;
    int socket = new_socket();
    *handle = (struct handle){0, device, sizeof handle->name, {AF_UNIX}};
    *listener = wrap(socket, 0);
    return bind(socket, &handle->name, sizeof(sa_family_t)) || listen(socket, 1) ||
           getsockname(socket, &handle->name, &handle->len) ? SYSTEM_ERROR : 0;
}

static int dial(CONTEXT int device, CONFIG struct handle *handle, void **made, void **offload) {
    CHECK_CONTEXT;
    assert(device == handle->device && !*offload);
    FAIL_IF_ASKED("connect");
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

static int pin(struct connection *connection, char *data, size_t len, int kind, void **pinned) {
    assert(kind == 1 && !connection->memory);
    connection->memory = *pinned = data, connection->memory_len = len;
    return 0;
}

static int unpin(struct connection *connection, char *pinned) {
    assert(pinned == connection->memory);
    return connection->memory = NULL, 0;
}

static int post(struct connection *connection, char *data, size_t len, int tag, char *pinned,
                void *profile, struct request **request) {
    assert(pinned == connection->memory && !*request && len <= MAX_BYTES);
    assert(data >= pinned && data + len <= pinned + connection->memory_len);
    if (++connection->calls % 5 == 0 || connection->posted == connection->finished + DEPTH)
        return 0;
    *request = &connection->requests[connection->posted++ % DEPTH];
    **request = (struct request){connection, data, len};
    return 0;
}

static int post_receive(struct connection *connection, int count, char **data, size_t *len,
                        int *tags, char **pinned, void **profiles, struct request **request) {
    assert(count == 1);
    return post(connection, *data, *len, *tags, *pinned, *profiles, request);
}

static int test(struct request *request, int *done, int *len) {
    struct connection *connection = request->connection;
    assert(connection);
    FAIL_IF_ASKED("test");
    *done = 0;
    if (request != &connection->requests[connection->finished % DEPTH]) return 0;
    ssize_t moved = connection->sends
        ? send(connection->socket, request->data, request->len, MSG_NOSIGNAL)
        : recv(connection->socket, request->data, request->len, 0);
    if (moved <= 0) return moved < 0 && errno == EAGAIN ? 0 : REMOTE_ERROR;
    *done = 1, *len = moved, request->connection = NULL, connection->finished++;
    return 0;
}

static int hang_up(struct connection *connection) {
    assert(!connection->memory && (!STRICT_CLOSE || connection->posted == connection->finished));
    close(connection->socket);
    return free(connection), 0;
}

#if VERSION == 11
static int init(void **context, uint64_t id, int *traffic_class, logger *log, void *profiler) {
    assert(*traffic_class == -1);
    *context = &table;
#else
static int init(logger *log, void *profiler) {
#endif
    assert(!warn && profiler);
    warn = log;
    FAIL_IF_ASKED("init");
    table = (struct table){"Mock", {init, count_devices, describe, start_listening, dial, answer,
                                    pin, NULL, unpin, post, post_receive, NULL, test, hang_up,
                                    hang_up, hang_up}};
    return 0;
}

struct table table = {"Mock", {init}};
