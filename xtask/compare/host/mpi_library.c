// The timer's library calls, for MPI.
#include "library.h"

#include <mpi.h>

#define WORLD MPI_COMM_WORLD

static int me, size;

void library_start(int *rank, int *ranks) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &me);
    MPI_Comm_size(WORLD, &size);
    *rank = me;
    *ranks = size;
}

void library_finish(void) { MPI_Finalize(); }

float *library_allocate(size_t floats) {
    float *memory;
    MPI_Alloc_mem(floats * sizeof(float), MPI_INFO_NULL, &memory);
    return memory;
}

void library_barrier(void) { MPI_Barrier(WORLD); }

void library_all_reduce(float *input, float *output, size_t n) {
    MPI_Allreduce(input, output, n, MPI_FLOAT, MPI_SUM, WORLD);
}

void library_all_gather(float *input, float *output, size_t n) {
    MPI_Allgather(input, n, MPI_FLOAT, output, n, MPI_FLOAT, WORLD);
}

void library_reduce_scatter(float *input, float *output, size_t n) {
    MPI_Reduce_scatter_block(input, output, n, MPI_FLOAT, MPI_SUM, WORLD);
}

void library_alltoall(float *input, float *output, size_t n) {
    MPI_Alltoall(input, n, MPI_FLOAT, output, n, MPI_FLOAT, WORLD);
}

void library_broadcast(float *input, float *output, size_t n) {
    MPI_Bcast(me == 0 ? input : output, n, MPI_FLOAT, 0, WORLD);
}

void library_sendrecv(float *input, float *output, size_t n) {
    int next = me + 1 == size ? 0 : me + 1, before = (me == 0 ? size : me) - 1;
    MPI_Sendrecv(input, n, MPI_FLOAT, next, 0, output, n, MPI_FLOAT, before, 0, WORLD,
                 MPI_STATUS_IGNORE);
}
