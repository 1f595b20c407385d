// Devices, contexts, modules and launches.

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <string>

#include "driver.h"
#include "grid.h"
#include "residency.h"

using namespace emulated;

namespace {

constexpr int VERSION = 12020;

bool exists(CUdevice device) { return device >= 0 && device < visible_gpus(); }

thread_local std::vector<CUcontext> contexts;

// The thread's latest launches, each with its blocks.
constexpr size_t KEPT_LAUNCHES = 64;
thread_local std::deque<std::pair<const Kernel*, unsigned>> launches;
thread_local int sync_domain;

}  // namespace

CUcontext emulated::context() { return contexts.empty() ? nullptr : contexts.back(); }

CUcontext emulated::primary_context(int device) {
  static CUctx_st all[MAX_DEVICES];
  all[device].device = device;
  return &all[device];
}

API cuInit(unsigned) { return visible_gpus() > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
API cuDriverGetVersion(int* version) { return give(version, VERSION); }
API cuGetErrorName(CUresult, const char** name) { return give(name, "CUDA_ERROR"); }
API cuGetErrorString(CUresult error, const char** text) {
  return give(text, (new std::string("error " + std::to_string(error) + " of the emulated GPU"))->c_str());
}

#undef cuGetProcAddress
API cuGetProcAddress(const char* name, void** function, int, cuuint64_t) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

API cuDeviceGetCount(int* count) { return give(count, visible_gpus()); }
API cuDeviceGet(CUdevice* device, int ordinal) { return exists(ordinal) ? give(device, ordinal) : CUDA_ERROR_INVALID_DEVICE; }
API cuDeviceGetName(char* name, int room, CUdevice) { return snprintf(name, room, "emulated GPU"), CUDA_SUCCESS; }
API cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, 16ull << 30); }

API cuDeviceGetPCIBusId(char* id, int room, CUdevice device) {
  return snprintf(id, room, "0000:%02X:00.0", FIRST_BUS + Gpu::visible(device).number), CUDA_SUCCESS;
}

#undef cuDeviceGetUuid
API cuDeviceGetUuid(CUuuid* id, CUdevice device) {
  Gpu gpu = Gpu::visible(device);
  return give(id, CUuuid{{'e', 'm', 'u', char(gpu.number), char(gpu.host)}});
}

API cuDeviceGetUuid_v2(CUuuid* id, CUdevice device) { return cuDeviceGetUuid(id, device); }

API cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  REQUIRE(exists(device), INVALID_DEVICE);
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, multiprocessors());
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED: return give(value, setting("EMULATED_MPS", 0));
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, 9);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return give(value, 4 << 20);
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return give(value, 1024);
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return give(value, 2048);
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return give(value, FIRST_BUS + Gpu::visible(device).number);
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return give(value, 1);
    default: return give(value, 0);
  }
}

API cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  REQUIRE(exists(device) && exists(peer), INVALID_DEVICE);
  return give(can, device != peer && has_access(Gpu::visible(device), Gpu::visible(peer)));
}

API cuDeviceGetP2PAttribute(int* value, CUdevice_P2PAttribute which, CUdevice device, CUdevice peer) {
  REQUIRE(exists(device) && exists(peer) && device != peer, INVALID_DEVICE);
  REQUIRE(which == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, NOT_SUPPORTED);
  return give(value, has_nvlink(Gpu::visible(device), Gpu::visible(peer)));
}

API cuDevicePrimaryCtxRetain(CUcontext* retained, CUdevice device) {
  REQUIRE(exists(device), INVALID_DEVICE);
  LOCK;
  primary_context(device)->references++;
  return give(retained, primary_context(device));
}

API cuDevicePrimaryCtxRelease(CUdevice device) {
  LOCK;
  REQUIRE(exists(device) && primary_context(device)->references, INVALID_CONTEXT);
  primary_context(device)->references--;
  return CUDA_SUCCESS;
}

API cuCtxGetCurrent(CUcontext* current) { return give(current, context()); }
API cuCtxPushCurrent(CUcontext pushed) { return contexts.push_back(pushed), CUDA_SUCCESS; }
API cuCtxGetDevice(CUdevice* device) { return context() ? give(device, context()->device) : CUDA_ERROR_INVALID_CONTEXT; }

API cuCtxPopCurrent(CUcontext* popped) {
  NEEDS_CONTEXT;
  give(popped, context());
  contexts.pop_back();
  return CUDA_SUCCESS;
}

API cuCtxSetCurrent(CUcontext current) {
  cuCtxPopCurrent(nullptr);
  return current ? cuCtxPushCurrent(current) : CUDA_SUCCESS;
}

API cuCtxSynchronize() {
  NEEDS_CONTEXT;
  TRY(check_not_capturing());
  wait_for_context();
  return CUDA_SUCCESS;
}

// The image is ignored: its kernels are linked into this library. Loading may wait for the device.
API cuModuleLoadData(CUmodule* module, const void* image) {
  NEEDS_CONTEXT;
  wait_for_context();
  return give(module, image);
}

API cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) { return cuModuleLoadData(module, image); }
API cuModuleUnload(CUmodule) { return cuCtxSynchronize(); }

API cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  const Kernel* kernel = Kernel::find(name);
  return kernel ? give(function, kernel) : CUDA_ERROR_NOT_FOUND;
}

API cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters, void**) {
  auto kernel = reinterpret_cast<const Kernel*>(function);
  REQUIRE(grid_y * grid_z * block_y * block_z == 1 && parameters, NOT_SUPPORTED);
  REQUIRE(blocks && threads && threads <= kernel->max_threads && shared_bytes <= SHARED_BYTES, INVALID_VALUE);
  auto first = static_cast<const char*>(parameters[0]);
  std::vector<char> copy(first, first + kernel->parameter_bytes);
  if (launches.size() == KEPT_LAUNCHES) launches.pop_front();
  launches.emplace_back(kernel, blocks);
  Gpu gpu = Gpu::visible(context() ? context()->device : 0);
  return enqueue(stream, [=] {
    Resident resident(gpu, blocks);
    kernel->run(blocks, threads, copy.data());
  });
}

// For tests: the oldest of the thread's latest launches, which is then forgotten.
API emulatedTakeLaunch(const char** name, unsigned* blocks) {
  REQUIRE(!launches.empty(), NOT_FOUND);
  give(name, launches.front().first->name), give(blocks, launches.front().second);
  return launches.pop_front(), CUDA_SUCCESS;
}

// For tests: the blocks of this process that are running.
API emulatedResidentBlocks(unsigned* blocks) { return give(blocks, Resident::blocks_of_process.load()); }

// For tests: that of the thread's last launch, or -1 if it named none.
API emulatedSyncDomain(int* domain) { return give(domain, sync_domain); }

// Attributes only change how fast launches run.
API cuLaunchKernelEx(const CUlaunchConfig* shape, CUfunction function, void** parameters, void** extra) {
  sync_domain = -1;
  for (auto it = shape->attrs; it < shape->attrs + shape->numAttrs; it++) {
    if (it->id == CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN) sync_domain = it->value.memSyncDomain;
  }
  return cuLaunchKernel(function, shape->gridDimX, shape->gridDimY, shape->gridDimZ, shape->blockDimX, shape->blockDimY,
                        shape->blockDimZ, shape->sharedMemBytes, shape->hStream, parameters, extra);
}
