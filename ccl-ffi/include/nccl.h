/* ccl's declarations of the NCCL interface, as of NCCL 2.32.3.
 * ccl.h adds what NCCL lacks. SPDX-License-Identifier: MIT OR Apache-2.0 */

#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* NCCL's clients expect this header to bring in CUDA's. Host-only programs need none of them. */
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#if CUDART_VERSION >= 11000
#include <cuda_bf16.h>
#endif
#if defined(__cplusplus) && CUDART_VERSION >= 11080
#include <cuda_fp8.h>
#endif
#else
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
#endif

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 3
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23203
#define NCCL_VERSION(X, Y, Z) ((X) * ((X) <= 2 && (Y) <= 8 ? 1000 : 10000) + (Y) * 100 + (Z))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Values ---- */

typedef struct ncclComm* ncclComm_t;
typedef struct ncclWindow_vidmem* ncclWindow_t;
#define NCCL_COMM_NULL NULL

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
    char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1, /* there is no GPU, or its driver failed */
    ncclSystemError = 2,        /* the operating system refused something */
    ncclInternalError = 3,      /* a bug in ccl */
    ncclInvalidArgument = 4,    /* the call was refused, and the communicator is still usable */
    ncclInvalidUsage = 5,       /* a bad setting or order of calls, or ranks that disagree */
    ncclRemoteError = 6,        /* another rank died, left, aborted or came too late */
    ncclInProgress = 7,         /* poll ncclCommGetAsyncError until this changes */
    ncclTimeout = 8,            /* not used by ccl, where a late rank gives ncclRemoteError */
    ncclNumResults = 9
} ncclResult_t;

typedef enum {
    ncclInt8 = 0,
    ncclChar = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclInt = 2,
    ncclUint32 = 3,
    ncclInt64 = 4,
    ncclUint64 = 5,
    ncclFloat16 = 6,
    ncclHalf = 6,
    ncclFloat32 = 7,
    ncclFloat = 7,
    ncclFloat64 = 8,
    ncclDouble = 8,
    ncclBfloat16 = 9,
    ncclFloat8e4m3 = 10,
    ncclFloat8e5m2 = 11,
    ncclNumTypes = 12
} ncclDataType_t;

typedef enum { ncclNumOps_dummy = 5 } ncclRedOp_dummy_t;

/* Created operators have numbers from ncclNumOps to ncclMaxRedOp. */
typedef enum {
    ncclSum = 0,
    ncclProd = 1,
    ncclMax = 2,
    ncclMin = 3,
    ncclAvg = 4,
    ncclNumOps = 5,
    ncclMaxRedOp = 0x7fffffff
} ncclRedOp_t;

typedef enum {
    ncclScalarDevice = 0,       /* read each time that a reduction runs */
    ncclScalarHostImmediate = 1 /* copied when the operator is made */
} ncclScalarResidence_t;

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT (-1.0f)
#define NCCL_SPLIT_NOCOLOR (-1)
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_SUSPEND_MEM 1
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_GIN_ONLY 4
#define NCCL_WIN_CFT_COUNTED 8
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

typedef enum {
    ncclHostCftDefault = NCCL_CONFIG_UNDEF_INT,
    ncclHostCftEnable = 1,
    ncclHostCftDisable = 2,
    ncclHostCftFallback = 3
} ncclHostCftMode_t;

typedef enum {
    ncclNvlsHostModeDefault = NCCL_CONFIG_UNDEF_INT,
    ncclNvlsHostModeEnable = 0,
    ncclNvlsHostModeDisableTransport = 1,
    ncclNvlsHostModeDisableSymmetricMultimem = 2,
    ncclNvlsHostModeDisable = INT_MAX
} ncclNvlsHostMode_t;

typedef enum {
    ncclStatGpuMemSuspend = 0,   /* the bytes that ncclCommSuspend gives back */
    ncclStatGpuMemSuspended = 1, /* 1 while the communicator is suspended, and otherwise 0 */
    ncclStatGpuMemPersist = 2,   /* the bytes that it keeps */
    ncclStatGpuMemTotal = 3      /* the sum of both kinds */
} ncclCommMemStat_t;

/* Start from NCCL_CONFIG_INITIALIZER. Variables override these fields, and those without a
 * comment have no effect in ccl. */
typedef struct ncclConfig_v23100 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int blocking; /* 0 lets calls return ncclInProgress instead of waiting for other ranks */
    int cgaClusterSize;
    int minCTAs;         /* the fewest thread blocks in a launch */
    int maxCTAs;         /* the most */
    const char* netName; /* as NCCL_NET */
    int splitShare;
    int trafficClass;     /* as NCCL_IB_TC */
    const char* commName; /* shown in the log, by ccl status and in traces */
    int collnetEnable;
    int CTAPolicy; /* as NCCL_CTA_POLICY */
    int shrinkShare;
    int nvlsCTAs;
    int nChannelsPerNetPeer;
    int nvlinkCentricSched;
    int graphUsageMode;
    int numRmaCtx; /* the contexts of one-sided calls */
    int maxP2pPeers;
    int graphStreamOrdering;
    int launchOrderImplicit; /* as NCCL_LAUNCH_ORDER_IMPLICIT */
    int numRmaSig;           /* the signals of each context */
    int rmaEagerInit;
    int hostCftMode;
    int nvlsHostMode;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                  \
    {sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_CONFIG_UNDEF_INT,             \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_PTR, \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_PTR, NCCL_CONFIG_UNDEF_INT, \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT}

/* One of a list of options for other makers' libraries. ccl reads none. */
typedef struct ncclConfigExt {
    struct ncclConfigExt* next;
    struct {
        int vendorId;
        int optionId;
    } key;
    union {
        int i;
        const char* s;
        void* raw;
    } val;
} ncclConfigExt_t;

/* The options of one collective, which must be the same on all ranks. Start from
 * NCCL_COLLCONFIG_INITIALIZER. Fields without a comment have no effect in ccl. */
typedef struct ncclCollConfig_v23200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    ncclConfigExt_t* ext;
    int minCTAs;
    int maxCTAs;
    int nvlsCTAs;
    int cgaClusterSize;
    const char* algSelection; /* NCCL's kernels by name. Only trees: insist on one order of sums */
    int forceAlgSelection;    /* 1 refuses a selection that cannot be met, and 0 ignores it */
    int CTAPolicy;            /* in place of the communicator's */
    uint64_t userProfilerTag;
    /* Recorded just before the launch. A group has at most one for each communicator. */
    cudaEvent_t launchCompletionEvent;
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                                                              \
    {sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_CONFIG_UNDEF_PTR,         \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, \
     NCCL_CONFIG_UNDEF_PTR, 1, NCCL_CONFIG_UNDEF_INT, 0, NCCL_CONFIG_UNDEF_PTR}

typedef enum { NCCL_ENCRYPTION_MODE_NONE = 0, NCCL_ENCRYPTION_MODE_PSK = 1 } ncclEncryptionMode_t;

typedef struct ncclEncryptionConfig_v23200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int mode;
    const char* psk;
} ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER                              \
    {sizeof(ncclEncryptionConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, \
     NCCL_ENCRYPTION_MODE_NONE, NCCL_CONFIG_UNDEF_PTR}

typedef struct ncclSimInfo_v22200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    float estimatedTime; /* microseconds */
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER \
    {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}

/* ---- The library ---- */

ncclResult_t ncclGetVersion(int* version);
const char* ncclGetErrorString(ncclResult_t result);
/* Explains this process's latest error. `comm` is ignored. The text lasts until this thread's
 * next call of this function. */
const char* ncclGetLastError(ncclComm_t comm);
/* Reads NCCL_DEBUG and NCCL_DEBUG_FILE again. */
void ncclResetDebugInit(void);
/* ccl encrypts nothing, so it refuses every mode but NCCL_ENCRYPTION_MODE_NONE. */
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config);

/* ---- Settings ----
 * A key is the name of a variable that ccl follows. Its value is the one that a new communicator
 * would get, from the environment, a file or the default. Text lasts until this thread's next call
 * of the same function. */

typedef struct ncclParamHandle* ncclParamHandle_t;

/* The handle lasts as long as the process. */
ncclResult_t ncclParamBind(ncclParamHandle_t* out, const char* key);
/* These refuse a value that is no whole number, or does not fit. */
ncclResult_t ncclParamGetI8(ncclParamHandle_t h, int8_t* out);
ncclResult_t ncclParamGetI16(ncclParamHandle_t h, int16_t* out);
ncclResult_t ncclParamGetI32(ncclParamHandle_t h, int32_t* out);
ncclResult_t ncclParamGetI64(ncclParamHandle_t h, int64_t* out);
ncclResult_t ncclParamGetU8(ncclParamHandle_t h, uint8_t* out);
ncclResult_t ncclParamGetU16(ncclParamHandle_t h, uint16_t* out);
ncclResult_t ncclParamGetU32(ncclParamHandle_t h, uint32_t* out);
ncclResult_t ncclParamGetU64(ncclParamHandle_t h, uint64_t* out);
ncclResult_t ncclParamGetStr(ncclParamHandle_t h, const char** out);
/* Copies a count or a switch as an int64_t, and any other value as text with its final zero. */
ncclResult_t ncclParamGet(ncclParamHandle_t h, void* out, int maxLen, int* len);
ncclResult_t ncclParamGetParameter(const char* key, const char** value, int* valueLen);
ncclResult_t ncclParamGetAllParameterKeys(const char*** table, int* tableLen);
/* Writes a line for each to standard output. */
void ncclParamDumpAll(void);

/* ---- Making communicators ----
 * Each is bound to the device that is current at the call. A thread that makes several ranks of
 * one communicator puts those calls in a group. A NULL config stands for the defaults, or for the
 * parent's config where there is a parent. */

/* Starts to listen in this process. Hand the id to every rank. */
ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId);
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config);
/* Spreads set-up over several ids' makers. Every rank passes the same ids in the same order. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t* newcomm, int nranks, int myrank, int nId,
                                      ncclUniqueId* commIds, ncclConfig_t* config);
/* All ranks in this process. A NULL `devlist` stands for devices 0 to ndev - 1. */
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ndev, const int* devlist);
/* All ranks call this. Those of one color share a child, ordered by key and then by rank;
 * NCCL_SPLIT_NOCOLOR gets NULL. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config);
/* Only the ranks that stay call this. NCCL_SHRINK_ABORT first revokes `comm`. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int* excludeRanksList, int excludeRanksCount,
                            ncclComm_t* newcomm, ncclConfig_t* config, int shrinkFlags);
/* One member makes the id for one ncclCommGrow. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* uniqueId);
/* Members pass `comm` and rank -1, and the id's maker passes the id too. Newcomers pass NULL, the
 * id and their rank. */
ncclResult_t ncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId* uniqueId, int rank,
                          ncclComm_t* newcomm, ncclConfig_t* config);

/* ---- Asking and ending ---- */

ncclResult_t ncclCommCount(const ncclComm_t comm, int* count);
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank);
/* Gives -1 for a host communicator. */
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device);
/* Any thread may call this at any time. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError);
/* Waits for the work that has been issued, and takes no more. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);
/* Finalizes and frees. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);
/* Stops all work and frees. Any thread may call this at any time. */
ncclResult_t ncclCommAbort(ncclComm_t comm);
/* Stops all work, and leaves the communicator to be shrunk, split or destroyed. */
ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags);
/* All ranks call these, with no work in flight. NCCL_SUSPEND_MEM gives back device memory, and the
 * communicator takes no calls until it is resumed. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value);

/* ---- Communication ----
 * Counts are in elements, and N is the number of ranks. A call returns once it is on the stream.
 * It is in place if the shorter buffer is this rank's part of the longer one. */

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream);
ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream);
/* `recvbuff` holds N * sendcount elements. */
ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);
/* `sendbuff` holds N * recvcount elements. */
ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream);
/* Both buffers hold N * count elements. */
ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);
/* The root's `recvbuff` holds N * count elements. */
ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream);
/* The root's `sendbuff` holds N * count elements. */
ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream);

/* The same collectives with options. A NULL config stands for none. */
ncclResult_t ncclAllReduceConfig(const void* sendbuff, void* recvbuff, size_t count,
                                 ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclReduceConfig(const void* sendbuff, void* recvbuff, size_t count,
                              ncclDataType_t datatype, ncclRedOp_t op, int root, ncclComm_t comm,
                              cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclBroadcastConfig(const void* sendbuff, void* recvbuff, size_t count,
                                 ncclDataType_t datatype, int root, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclAllGatherConfig(const void* sendbuff, void* recvbuff, size_t sendcount,
                                 ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config);
ncclResult_t ncclReduceScatterConfig(const void* sendbuff, void* recvbuff, size_t recvcount,
                                     ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclAlltoAllConfig(const void* sendbuff, void* recvbuff, size_t count,
                                ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t* config);
ncclResult_t ncclGatherConfig(const void* sendbuff, void* recvbuff, size_t count,
                              ncclDataType_t datatype, int root, ncclComm_t comm,
                              cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclScatterConfig(const void* sendbuff, void* recvbuff, size_t count,
                               ncclDataType_t datatype, int root, ncclComm_t comm,
                               cudaStream_t stream, const ncclCollConfig_t* config);

/* Sends and receives between two ranks match in order, and must agree on count and type. */
ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream);

/* A thread's calls between these start together, at the outermost end. If one is refused, none
 * starts. */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);
/* Ends a group with an estimate of its time, and starts none of its calls. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* simInfo);

/* A sum of each rank's values times that rank's scalar, for one communicator and type. It may be
 * destroyed as soon as the calls that use it have been made. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* ---- Memory ---- */

/* Memory on the current device that peers read directly, with no registration. */
ncclResult_t ncclMemAlloc(void** ptr, size_t size);
ncclResult_t ncclMemFree(void* ptr);
/* A promise to keep a buffer until it is deregistered, so that peers may read it directly. */
ncclResult_t ncclCommRegister(const ncclComm_t comm, void* buff, size_t size, void** handle);
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void* handle);
/* The same promise, for memory that peers may also put into. The nth window that each rank registers
 * on a communicator is the same window. Its length may differ between ranks. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win,
                                    int winFlags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win);
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void** outUserPtr);

/* ---- One-sided calls. In a group, puts and signals start first, and waits last ---- */

/* Writes into a peer's part of a window, at an offset in bytes, and then signals. `flags` is 0. */
ncclResult_t ncclPutSignal(const void* localbuff, size_t count, ncclDataType_t datatype, int peer,
                           ncclWindow_t peerWin, size_t peerWinOffset, int sigIdx, int ctx,
                           unsigned int flags, ncclComm_t comm, cudaStream_t stream);
/* A signal arrives after all earlier puts to that peer. */
ncclResult_t ncclSignal(int peer, int sigIdx, int ctx, unsigned int flags, ncclComm_t comm,
                        cudaStream_t stream);
typedef struct {
    int opCnt; /* How many signals to consume. */
    int peer;
    int sigIdx;
    int ctx;
} ncclWaitSignalDesc_t;
ncclResult_t ncclWaitSignal(int nDesc, ncclWaitSignalDesc_t* signalDescs, ncclComm_t comm,
                            cudaStream_t stream);

/* ---- Second names, through which a profiler that replaces ncclX reaches the original ---- */

#define NCCL_ALIAS_(name) __typeof__(name) p##name
NCCL_ALIAS_(ncclGetVersion);
NCCL_ALIAS_(ncclGetErrorString);
NCCL_ALIAS_(ncclGetLastError);
NCCL_ALIAS_(ncclResetDebugInit);
NCCL_ALIAS_(ncclSetEncryption);
NCCL_ALIAS_(ncclParamBind);
NCCL_ALIAS_(ncclParamGetI8);
NCCL_ALIAS_(ncclParamGetI16);
NCCL_ALIAS_(ncclParamGetI32);
NCCL_ALIAS_(ncclParamGetI64);
NCCL_ALIAS_(ncclParamGetU8);
NCCL_ALIAS_(ncclParamGetU16);
NCCL_ALIAS_(ncclParamGetU32);
NCCL_ALIAS_(ncclParamGetU64);
NCCL_ALIAS_(ncclParamGetStr);
NCCL_ALIAS_(ncclParamGet);
NCCL_ALIAS_(ncclParamGetParameter);
NCCL_ALIAS_(ncclParamGetAllParameterKeys);
NCCL_ALIAS_(ncclParamDumpAll);
NCCL_ALIAS_(ncclGetUniqueId);
NCCL_ALIAS_(ncclCommInitRank);
NCCL_ALIAS_(ncclCommInitRankConfig);
NCCL_ALIAS_(ncclCommInitRankScalable);
NCCL_ALIAS_(ncclCommInitAll);
NCCL_ALIAS_(ncclCommSplit);
NCCL_ALIAS_(ncclCommShrink);
NCCL_ALIAS_(ncclCommGetUniqueId);
NCCL_ALIAS_(ncclCommGrow);
NCCL_ALIAS_(ncclCommCount);
NCCL_ALIAS_(ncclCommUserRank);
NCCL_ALIAS_(ncclCommCuDevice);
NCCL_ALIAS_(ncclCommGetAsyncError);
NCCL_ALIAS_(ncclCommFinalize);
NCCL_ALIAS_(ncclCommDestroy);
NCCL_ALIAS_(ncclCommAbort);
NCCL_ALIAS_(ncclCommRevoke);
NCCL_ALIAS_(ncclCommSuspend);
NCCL_ALIAS_(ncclCommResume);
NCCL_ALIAS_(ncclCommMemStats);
NCCL_ALIAS_(ncclAllReduce);
NCCL_ALIAS_(ncclReduce);
NCCL_ALIAS_(ncclBroadcast);
NCCL_ALIAS_(ncclBcast);
NCCL_ALIAS_(ncclAllGather);
NCCL_ALIAS_(ncclReduceScatter);
NCCL_ALIAS_(ncclAlltoAll);
NCCL_ALIAS_(ncclGather);
NCCL_ALIAS_(ncclScatter);
NCCL_ALIAS_(ncclAllReduceConfig);
NCCL_ALIAS_(ncclReduceConfig);
NCCL_ALIAS_(ncclBroadcastConfig);
NCCL_ALIAS_(ncclAllGatherConfig);
NCCL_ALIAS_(ncclReduceScatterConfig);
NCCL_ALIAS_(ncclAlltoAllConfig);
NCCL_ALIAS_(ncclGatherConfig);
NCCL_ALIAS_(ncclScatterConfig);
NCCL_ALIAS_(ncclSend);
NCCL_ALIAS_(ncclRecv);
NCCL_ALIAS_(ncclGroupStart);
NCCL_ALIAS_(ncclGroupEnd);
NCCL_ALIAS_(ncclGroupSimulateEnd);
NCCL_ALIAS_(ncclRedOpCreatePreMulSum);
NCCL_ALIAS_(ncclRedOpDestroy);
NCCL_ALIAS_(ncclMemAlloc);
NCCL_ALIAS_(ncclMemFree);
NCCL_ALIAS_(ncclCommRegister);
NCCL_ALIAS_(ncclCommDeregister);
NCCL_ALIAS_(ncclCommWindowRegister);
NCCL_ALIAS_(ncclCommWindowDeregister);
NCCL_ALIAS_(ncclWinGetUserPtr);
NCCL_ALIAS_(ncclPutSignal);
NCCL_ALIAS_(ncclSignal);
NCCL_ALIAS_(ncclWaitSignal);
#undef NCCL_ALIAS_

#ifdef __cplusplus
}
#endif

#endif
