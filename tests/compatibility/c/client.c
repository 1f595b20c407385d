/* One rank of a job, compiled with the released headers, so its configs have their size. */

#include <ccl.h>
#include <stdio.h>

#define CHECK(call) \
    if ((call) != ncclSuccess) return fprintf(stderr, "%s: %s\n", #call, ncclGetLastError(NULL)), 1

int main(void) {
    ncclConfig_t nccl = NCCL_CONFIG_INITIALIZER;
    cclConfig_t config = CCL_CONFIG_INITIALIZER;
    config.device = cclDeviceCpu;
    config.timeout = 120;
    config.nccl = &nccl;

    ncclComm_t comm, child;
    int ranks;
    CHECK(cclCommInitFromEnv(&comm, &config));
    CHECK(ncclCommSplit(comm, 0, 0, &child, &nccl));
    CHECK(ncclCommCount(child, &ranks));

    float value = 7, sum = 0;
    CHECK(ncclAllReduce(&value, &sum, 1, ncclFloat, ncclSum, child, NULL));
    CHECK(ncclCommDestroy(child));
    CHECK(ncclCommDestroy(comm));
    printf("the sum over %d ranks is %g\n", ranks, sum);
    return ranks < 2 || sum != value * ranks;
}
