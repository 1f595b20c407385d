// Kernels of a program's own, compiled against NVIDIA's headers of any release from 2.28 on.
// One thread drives three ranks on the first GPU.

#include <nccl.h>
#include <nccl_device.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#define OK(call) \
  if (int code = (call)) printf("line %d gave %d: %s\n", __LINE__, code, ncclGetLastError(nullptr)), exit(1)

constexpr int RANKS = 3, BLOCKS = 4, THREADS = 64, COUNT = BLOCKS * THREADS;

// A window has an input, and then an output for each way of reaching the peers.
enum Part { INPUT, BY_MEMBER, BY_RANK, BY_EXCHANGE, PARTS };

__global__ void add_up(ncclDevComm comm, ncclWindow_t window, int* memory, ncclLLA2AHandle exchange) {
  int at = blockIdx.x * THREADS + threadIdx.x, sum = 0;
  ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), blockIdx.x);
  barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
  for (int member = 0; member < ncclTeamLsa(comm).nRanks; member++) sum += static_cast<int*>(ncclGetLsaPointer(window, 0, member))[at];
  static_cast<int*>(ncclGetLocalPointer(window, 0))[BY_MEMBER * COUNT + at] = sum;

  ncclWindow_t found = ncclFindWindow(ncclCoopThread(), comm, memory + at);
  static_cast<int*>(ncclGetPeerPointer(found, 0, (comm.rank + 1) % comm.nRanks))[BY_RANK * COUNT + at] = sum;

  ncclLLA2ASession<ncclCoopCta> slots(ncclCoopCta(), comm, ncclTeamLsa(comm), exchange, blockIdx.x, RANKS * THREADS);
  slots.bcast(comm.rank * THREADS + threadIdx.x, memory[at]);
  sum = 0;
  for (int rank = 0; rank < RANKS; rank++) sum += slots.recv<int>(rank * THREADS + threadIdx.x);
  memory[BY_EXCHANGE * COUNT + at] = sum;
  slots.endEpoch(ncclCoopCta());
  barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
}

__global__ void wait_alone(ncclDevComm comm) {
  ncclLsaBarrierSession<ncclCoopCta>(ncclCoopCta(), comm, ncclTeamTagLsa(), 0).sync(ncclCoopCta(), cuda::memory_order_relaxed);
}

struct Rank {
  cudaStream_t stream;
  int* memory;
  ncclWindow_t window;
  ncclDevComm device;
  ncclLLA2AHandle exchange;
};

static void join(ncclComm_t comm, Rank& rank) {
  ncclDevResourceRequirements slots;
  OK(ncclLLA2ACreateRequirement(BLOCKS, ncclLLA2ACalcSlots(RANKS * THREADS, sizeof(int)), &rank.exchange, &slots));
#if NCCL_VERSION_CODE >= 22900
  ncclDevCommRequirements wanted = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
  ncclDevCommRequirements wanted = {};
#endif
  wanted.lsaBarrierCount = BLOCKS, wanted.resourceRequirementsList = &slots;
  OK(ncclCommWindowRegister(comm, rank.memory, PARTS * COUNT * sizeof(int), &rank.window, NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclDevCommCreate(comm, &wanted, &rank.device));
}

int main() {
  ncclComm_t comms[RANKS];
  Rank ranks[RANKS];
  int devices[RANKS] = {};
  // Loading a kernel waits for those that run.
  cudaFuncAttributes unused;
  OK(cudaFuncGetAttributes(&unused, add_up));
  OK(ncclCommInitAll(comms, RANKS, devices));
  for (Rank& rank : ranks) {
    OK(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking));
    OK(ncclMemAlloc(reinterpret_cast<void**>(&rank.memory), PARTS * COUNT * sizeof(int)));
  }
  OK(ncclGroupStart());
  for (int i = 0; i < RANKS; i++) join(comms[i], ranks[i]);
  OK(ncclGroupEnd());

  std::vector<int> values(PARTS * COUNT);
  for (int round = 1; round <= 3; round++) {
    for (int i = 0; i < RANKS; i++) {
      for (int at = 0; at < COUNT; at++) values[at] = round * at + i;
      OK(cudaMemcpy(ranks[i].memory, values.data(), COUNT * sizeof(int), cudaMemcpyDefault));
    }
    OK(cudaDeviceSynchronize());
    for (Rank& it : ranks) add_up<<<BLOCKS, THREADS, 0, it.stream>>>(it.device, it.window, it.memory, it.exchange);
    OK(cudaDeviceSynchronize());
    for (Rank& rank : ranks) {
      OK(cudaMemcpy(values.data(), rank.memory, PARTS * COUNT * sizeof(int), cudaMemcpyDefault));
      for (int at = COUNT; at < PARTS * COUNT; at++) OK(values[at] != RANKS * round * (at % COUNT) + RANKS * (RANKS - 1) / 2);
    }
  }

  // From 2.30 on, a barrier ends on an abort. The kernel must not fault as the windows go.
  if (NCCL_VERSION_CODE >= 23000) wait_alone<<<1, THREADS, 0, ranks[0].stream>>>(ranks[0].device);
  OK(ncclCommAbort(comms[0]));
  OK(cudaDeviceSynchronize());
  for (int i = 1; i < RANKS; i++) {
    OK(ncclDevCommDestroy(comms[i], &ranks[i].device));
    OK(ncclCommWindowDeregister(comms[i], ranks[i].window));
    OK(ncclCommDestroy(comms[i]));
  }
  printf("the kernels for NCCL %d work\n", NCCL_VERSION_CODE);
}
