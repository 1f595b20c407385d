/* What ccl adds to the NCCL interface. It needs no CUDA headers.
 * SPDX-License-Identifier: MIT OR Apache-2.0 */

#ifndef CCL_H_
#define CCL_H_

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ccl's own version, such as "0.1.0". NVIDIA's library has no such symbol. */
const char* cclGetVersion(void);

/* ---- Making communicators ---- */

typedef enum {
    cclDeviceDefault = 0, /* as CCL_DEVICE says, which is the GPU unless it is "cpu" */
    cclDeviceCuda = 1,    /* the current GPU */
    /* The host. Pointers are host memory, streams are ignored, and a call or outermost group is
     * complete when it returns. */
    cclDeviceCpu = 2
} cclDevice_t;

/* Start from CCL_CONFIG_INITIALIZER. A field that is not zero overrides its variable. Children
 * of the communicator inherit all of them. */
typedef struct cclConfig {
    size_t size;
    cclDevice_t device;
    int reproducible;         /* CCL_REPRODUCIBLE: 1 for on, -1 for off */
    double timeout;           /* CCL_TIMEOUT: the seconds that any wait may last */
    double peerTimeout;       /* CCL_PEER_TIMEOUT: the seconds of silence that lose a peer */
    const ncclConfig_t* nccl; /* NCCL's options */
} cclConfig_t;

#define CCL_CONFIG_INITIALIZER {sizeof(cclConfig_t), cclDeviceDefault, 0, 0.0, 0.0, NULL}

/* ncclCommInitRank with ccl's options. `config` may be NULL. */
ncclResult_t cclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                             const cclConfig_t* config);
/* Joins the job that mpirun, srun, torchrun, `ccl run` or the CCL_* variables describe. */
ncclResult_t cclCommInitFromEnv(ncclComm_t* comm, const cclConfig_t* config);
/* Revokes `comm`, agrees with the other ranks that call this on who is left, and makes a
 * communicator of them, in their old order. `comm` still has to be freed. */
ncclResult_t cclCommShrinkToSurvivors(ncclComm_t comm, ncclComm_t* newcomm);

/* ---- Asking ---- */

/* The number that `rank` had in the communicator that this one was made from, or -1 if none. */
ncclResult_t cclCommParentRank(ncclComm_t comm, int rank, int* parentRank);
/* This rank's recent calls, a line each and the latest first, cut to fit `size` bytes with the
 * final zero. Any thread may call this. */
ncclResult_t cclCommGetRecentCalls(ncclComm_t comm, char* text, size_t size);

/* ---- Statistics ----
 * One rank's totals since its communicator was made, with the replays of graphs. Any thread may ask.
 * On a GPU they are copied from the device, so a launch's time is there once it has ended. */

/* `collective` is a name such as "all_reduce", "AllGather", "send" or "receive". `bytes` sums each
 * call's longer buffer, and `seconds` includes waits. Each of the three may be NULL. */
ncclResult_t cclCommGetCallTotals(ncclComm_t comm, const char* collective, unsigned long long* calls,
                                  unsigned long long* bytes, double* seconds);
/* Sets seconds[i] to how long calls have waited for rank i. `count` is the number of ranks. */
ncclResult_t cclCommGetWaitTimes(ncclComm_t comm, double* seconds, int count);

/* ---- Collectives ----
 * Each list has one count for each rank, and is copied. Parts lie back to back in rank order. */

/* Rank i contributes counts[i] elements. */
ncclResult_t cclAllGatherV(const void* sendbuff, void* recvbuff, const size_t* counts,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);
/* Rank i gets counts[i] elements. */
ncclResult_t cclReduceScatterV(const void* sendbuff, void* recvbuff, const size_t* counts,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream);
/* This rank sends sendcounts[i] elements to rank i, and gets recvcounts[i] from it. */
ncclResult_t cclAlltoAllV(const void* sendbuff, const size_t* sendcounts, void* recvbuff,
                          const size_t* recvcounts, ncclDataType_t datatype, ncclComm_t comm,
                          cudaStream_t stream);
/* Completes once every rank has reached it. */
ncclResult_t cclBarrier(ncclComm_t comm, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
