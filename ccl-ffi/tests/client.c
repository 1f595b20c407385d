/* What every client of the library does: allocate, join and wait. The driver is loaded at run
 * time, so that the tests build without CUDA. */

#include "harness.h"

#include <dlfcn.h>

enum { CUDA_NOT_READY = 600, STREAM_NON_BLOCKING = 1, PINNED_FOR_ALL_DEVICES = 3, CAPTURE_GLOBAL = 0 };

cudaStream_t stream;

void* driver_function(const char* name) {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    CHECK(driver);
    void* function = dlsym(driver, name);
    CHECK(function);
    return function;
}

static void open_device(void) {
    if (!on_gpu || stream) return;
    void* context;
    OK(DRIVER(cuInit, unsigned)(0));
    OK(DRIVER(cuDevicePrimaryCtxRetain, void**, int)(&context, 0));
    OK(DRIVER(cuCtxSetCurrent, void*)(context));
    stream = new_stream();
}

cudaStream_t new_stream(void) {
    cudaStream_t made = NULL;
    if (on_gpu) OK(DRIVER(cuStreamCreate, cudaStream_t*, unsigned)(&made, STREAM_NON_BLOCKING));
    return made;
}

bool is_done(cudaStream_t which) {
    int state = on_gpu ? DRIVER(cuStreamQuery, cudaStream_t)(which) : 0;
    CHECK(state == 0 || state == CUDA_NOT_READY);
    return state == 0;
}

void begin_capture(cudaStream_t which) {
    OK(DRIVER(cuStreamBeginCapture_v2, cudaStream_t, int)(which, CAPTURE_GLOBAL));
}

void* end_capture(cudaStream_t which) {
    void *graph, *executable;
    OK(DRIVER(cuStreamEndCapture, cudaStream_t, void**)(which, &graph));
    OK(DRIVER(cuGraphInstantiateWithFlags, void**, void*, uint64_t)(&executable, graph, 0));
    OK(DRIVER(cuGraphDestroy, void*)(graph));
    return executable;
}

void* buffer(size_t bytes) {
    open_device();
    if (!on_gpu) return calloc(bytes, 1);
    void* start;
    OK(DRIVER(cuMemHostAlloc, void**, size_t, unsigned)(&start, bytes, PINNED_FOR_ALL_DEVICES));
    return memset(start, 0, bytes);
}

void* shareable(size_t bytes) {
    open_device();
    void* start;
    OK(ncclMemAlloc(&start, bytes));
    return start;
}

void copy(void* target, const void* source, size_t bytes) {
    static cudaStream_t own;
    if (!on_gpu) return (void)memcpy(target, source, bytes);
    if (!own) own = new_stream();
    OK(DRIVER(cuMemcpyAsync, void*, const void*, size_t, cudaStream_t)(target, source, bytes, own));
    OK(DRIVER(cuStreamSynchronize, cudaStream_t)(own));
}

ncclUniqueId new_id(void) {
    open_device();
    ncclUniqueId id = {0};
    if (rank == 0) OK(ncclGetUniqueId(&id));
    return share(id, 0);
}

ncclComm_t join(void) {
    ncclComm_t comm;
    OK(ncclCommInitRank(&comm, ranks, new_id(), rank));
    return comm;
}

ncclResult_t settle(ncclComm_t comm) {
    for (ncclResult_t state;; usleep(100)) {
        OK(ncclCommGetAsyncError(comm, &state));
        if (state != ncclInProgress) return state;
    }
}

ncclResult_t await_error(ncclComm_t comm) {
    while (settle(comm) == ncclSuccess) usleep(100);
    return settle(comm);
}

ncclResult_t finish(ncclResult_t started, ncclComm_t comm) {
    ncclResult_t state = started == ncclInProgress ? settle(comm) : started;
    for (; state == ncclSuccess && !is_done(stream); usleep(50)) state = settle(comm);
    return state;
}

void check_works(ncclComm_t comm, int own, int size) {
    static int* sum;
    if (!sum) sum = buffer(sizeof *sum);
    int answer;
    OK(ncclCommUserRank(comm, &answer));
    EQUAL(answer, own);
    OK(ncclCommCount(comm, &answer));
    EQUAL(answer, size);
    *sum = 1 << own;
    OK(finish(ncclAllReduce(sum, sum, 1, ncclInt, ncclSum, comm, stream), comm));
    EQUAL(*sum, (1 << size) - 1);
}
