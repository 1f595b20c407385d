/* TensorFlow loads the library once it runs, looks up each call, and drives all its GPUs from one
 * process, with a thread for each. */

#include "harness.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/sendfile.h>

enum { GPUS = 3, COUNT = 20000, ROOT = 1 };

static void* library;
#define CALL(name) ((__typeof__(name)*)look_up(#name))

static void* look_up(const char* name) {
    void* function = dlsym(library, name);
    CHECK(function);
    return function;
}

/* This program is linked with the library, so only a copy of it can be loaded late. */
static void load_library(void) {
    Dl_info linked;
    library = dlopen("libnccl.so.2", RTLD_LAZY);
    CHECK(library && dladdr(look_up("ncclGetVersion"), &linked));
    const char* path = temporary("libnccl.so.2");
    int from = open(linked.dli_fname, O_RDONLY), to = creat(path, 0700);
    while (sendfile(to, from, NULL, 1 << 30) > 0) {}
    close(from), close(to);
    library = dlopen(path, RTLD_LAZY);
    CHECK(library && CALL(ncclGetVersion) != ncclGetVersion);
}

typedef struct {
    int rank, *input, *output;
    ncclComm_t comm;
    cudaStream_t stream;
} Member;

static void make_communicator(Member members[GPUS]) {
    ncclUniqueId id;
    OK(CALL(ncclGetUniqueId)(&id));
    OK(CALL(ncclGroupStart)());
    for (int i = 0; i < GPUS; i++) OK(CALL(ncclCommInitRank)(&members[i].comm, GPUS, id, i));
    OK(CALL(ncclGroupEnd)());
}

static void await(cudaStream_t which) {
    while (!is_done(which)) usleep(100);
}

static void* run_collectives(void* argument) {
    Member own = *(Member*)argument;
    int *in = own.input, *out = own.output, last = COUNT - 1;
    bool is_root = own.rank == ROOT;
    for (int i = 0; i < COUNT; i++) in[i] = i + own.rank;
    OK(CALL(ncclAllReduce)(in, out, COUNT, ncclInt, ncclSum, own.comm, own.stream));
    await(own.stream);
    EQUAL(out[last], GPUS * last + 3);
    OK(CALL(ncclAllGather)(in, out, COUNT, ncclInt, own.comm, own.stream));
    await(own.stream);
    for (int peer = 0; peer < GPUS; peer++) EQUAL(out[peer * COUNT + last], last + peer);
    /* A buffer that a rank does not need is NULL. */
    OK(CALL(ncclBroadcast)(is_root ? in : NULL, is_root ? in : out, COUNT, ncclInt, ROOT, own.comm,
                           own.stream));
    OK(CALL(ncclReduce)(in, is_root ? out : NULL, COUNT, ncclInt, ncclMax, ROOT, own.comm, own.stream));
    await(own.stream);
    EQUAL(out[last], last + (is_root ? GPUS - 1 : ROOT));
    return NULL;
}

static void* abort_member(void* argument) {
    Member* member = argument;
    OK(CALL(ncclCommAbort)(member->comm));
    await(member->stream);
    return NULL;
}

static void on_a_thread_each(void* (*work)(void*), Member members[GPUS]) {
    pthread_t threads[GPUS];
    for (int i = 0; i < GPUS; i++) EQUAL(pthread_create(threads + i, NULL, work, members + i), 0);
    for (int i = 0; i < GPUS; i++) EQUAL(pthread_join(threads[i], NULL), 0);
}

TEST(tensorflow, 1) {
    Member members[GPUS];
    for (int i = 0; i < GPUS; i++) {
        int* numbers = buffer((1 + GPUS) * COUNT * sizeof *numbers);
        members[i] = (Member){i, numbers, numbers + COUNT, NULL, new_stream()};
    }
    load_library();
    make_communicator(members);
    on_a_thread_each(run_collectives, members);

    /* When a step fails, it aborts every member at once, perhaps in a call, and starts anew. */
    int* data = members[0].input;
    if (on_gpu) OK(CALL(ncclAllReduce)(data, data, 1, ncclInt, ncclSum, members[0].comm, members[0].stream));
    on_a_thread_each(abort_member, members);
    make_communicator(members);
    on_a_thread_each(run_collectives, members);
    for (int i = 0; i < GPUS; i++) OK(CALL(ncclCommDestroy)(members[i].comm));
    EQUAL(dlclose(library), 0);
}
