/* Contexts, streams and graphs, used as nccl-tests and PyTorch use them. */

#include "harness.h"

enum { COUNT = 70000 };

static void* current_context(void) {
    void* context;
    OK(DRIVER(cuCtxGetCurrent, void**)(&context));
    return context;
}

TEST_ON(GPU_ONLY, a_first_group_can_be_captured_and_replayed_among_other_calls, 3) {
    ncclComm_t comm = join();
    int *data = buffer(3 * COUNT * sizeof *data), *sum = data + COUNT, *passed = sum + COUNT;
    begin_capture(stream);
    OK(ncclGroupStart());
    OK(ncclAllReduce(data, sum, COUNT, ncclInt, ncclSum, comm, stream));
    OK(ncclSend(data, COUNT, ncclInt, (rank + 1) % ranks, comm, stream));
    OK(ncclRecv(passed, COUNT, ncclInt, (rank + 2) % ranks, comm, stream));
    OK(ncclGroupEnd());
    void* graph = end_capture(stream);
    for (int turn = 0; turn < 4; turn++) {
        for (int i = 0; i < COUNT; i++) data[i] = turn * i + rank;
        OK(DRIVER(cuGraphLaunch, void*, cudaStream_t)(graph, stream));
        check_works(comm, rank, ranks);
        for (int i = 0; i < COUNT; i++) EQUAL(sum[i], 3 * turn * i + 3);
        for (int i = 0; i < COUNT; i++) EQUAL(passed[i], turn * i + (rank + 2) % ranks);
    }
    /* PyTorch may keep a graph for longer than its communicator. */
    OK(ncclCommDestroy(comm));
    OK(DRIVER(cuGraphExecDestroy, void*)(graph));
}

TEST_ON(GPU_ONLY, a_group_cannot_mix_captured_streams_with_others, 1) {
    ncclComm_t comm = join();
    cudaStream_t captured_stream = new_stream();
    begin_capture(captured_stream);
    OK(ncclGroupStart());
    OK(cclBarrier(comm, captured_stream));
    OK(cclBarrier(comm, stream));
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "captured");
    end_capture(captured_stream);
    check_works(comm, 0, 1);
}

TEST_ON(GPU_ONLY, calls_keep_their_order_across_streams_and_the_null_one, 2) {
    ncclComm_t comm = join();
    int* data = buffer(sizeof *data);
    const cudaStream_t streams[] = {new_stream(), NULL, stream};
    *data = 1;
    for (int i = 0; i < 9; i++) OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, streams[i % 3]));
    OK(finish(ncclSuccess, comm));
    EQUAL(*data, 1 << 9);
}

TEST_ON(GPU_ONLY, calls_need_no_context_and_leave_none, 2) {
    ncclComm_t comm = join(), child;
    int device;
    OK(ncclCommCuDevice(comm, &device));
    EQUAL(device, 0);
    check_works(comm, rank, ranks);
    OK(DRIVER(cuCtxSetCurrent, void*)(NULL));
    OK(ncclCommSplit(comm, 0, 0, &child, NULL));
    OK(cclBarrier(child, stream));
    OK(ncclCommDestroy(child));
    CHECK(current_context() == NULL);
}

TEST_ON(GPU_ONLY, memory_that_the_gpu_cannot_reach_is_refused, 2) {
    ncclComm_t comm = join();
    int* pageable = calloc(1, sizeof *pageable);
    EQUAL(ncclBcast(pageable, 1, ncclInt, 0, comm, stream), ncclInvalidArgument);
    check_works(comm, rank, ranks);
}
