// One rank of a job, built against an installed ccl. Run it with CCL_DEVICE=cpu under `ccl run`.

#include <ccl.h>
#include <stdio.h>

int main(void) {
  ncclComm_t comm;
  int ranks, value = 7, sum = 0;
  if (cclCommInitFromEnv(&comm, NULL) || ncclCommCount(comm, &ranks) ||
      ncclAllReduce(&value, &sum, 1, ncclInt, ncclSum, comm, NULL) || ncclCommDestroy(comm)) {
    fprintf(stderr, "%s\n", ncclGetLastError(NULL));
    return 1;
  }
  printf("the sum over %d ranks is %d\n", ranks, sum);
  return sum != 7 * ranks;
}
