/* The host's side of NCCL's device API, as far as the tests use it. */

#ifndef DEVICE_API_H_
#define DEVICE_API_H_

#include "harness.h"

typedef struct {
    int ranks, rank, stride;
} team;

typedef struct {
    uint32_t buffer;
    int count;
} resource_handle;

typedef struct resource {
    struct resource* next;
    size_t bytes, alignment;
    uint32_t* handle;
    int gin_signals, gin_counters;
    uint32_t* gin_starts[2];
} resource;

/* 2.28 has this from `resources` on. */
typedef struct {
    size_t size;
    unsigned magic, version;
    resource* resources;
    void* teams;
    bool multimem;
    int hybrid_barriers, barriers, rail_barriers, unused[2];
    bool forces_gin;
    int gin_contexts, gin_signals, gin_counters, gin_connection;
} requirements;

typedef struct {
    size_t size;
    unsigned magic, version;
    int rank, ranks, device, nvml_device;
    bool has_device_api, has_multimem;
    int gin, lsa_teams;
    bool has_one_sided_calls;
    int railed_gin;
    uint64_t hash;
} properties;

/* Longer than that of any release. */
typedef union {
    uint32_t words[80];
    char* pointers[40];
} device_comm;

#define STARTING_AS(type, release) {.size = sizeof(type), .magic = NCCL_API_MAGIC, .version = release}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, properties* out);
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void* requirements, device_comm* out);
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const device_comm* made);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void** out);
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int member, void** out);
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void** out);
ncclResult_t ncclLsaBarrierCreateRequirement(team of, int count, resource_handle* handle, resource* out);
ncclResult_t ncclLLA2ACreateRequirement(int blocks, int slots, resource_handle* handle, resource* out);
int ncclLLA2ACalcSlots(int elements, int element_bytes);
team ncclTeamWorld(ncclComm_t comm);
team ncclTeamLsa(ncclComm_t comm);
team ncclTeamRail(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, team of, int member);

#endif
