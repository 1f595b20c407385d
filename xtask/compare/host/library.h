// What the timer needs from a library. Calls work on floats, in blocks of n, and end the job if
// they fail. Reductions are sums.
#include <stddef.h>

void library_start(int *rank, int *ranks);
void library_finish(void);
// The library's own kind of memory, which is never freed.
float *library_allocate(size_t floats);
void library_barrier(void);

typedef void library_call(float *input, float *output, size_t n);
library_call library_all_reduce, library_all_gather, library_reduce_scatter, library_alltoall;
// From rank 0's input to the others' outputs.
library_call library_broadcast;
// To the next rank, and from the one before.
library_call library_sendrecv;
