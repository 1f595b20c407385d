// The driver's functions that programs reach through cust. The linker names any that is missing.

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>

enum { NO_DEVICE = 100, UNKNOWN = 999 };

// All these functions take integers and pointers only, so one signature passes on any of them.
typedef uintptr_t Word;
#define PARAMETERS Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k
typedef int Function(PARAMETERS);

static void *find(_Atomic(void *) *cache, const char *name) {
  void *found = *cache;
  if (found) return found;
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  return *cache = driver ? dlsym(driver, name) : 0;
}

// cust's results are a Rust enum from CUDA 11.4, in which any newer code is undefined behaviour.
static int known_to_cust(int code) {
  static const short RANGES[][2] = {{0, 8},     {34, 34},   {100, 102}, {200, 202}, {205, 224}, {300, 304}, {400, 401},
                                    {500, 500}, {600, 600}, {700, 705}, {708, 720}, {800, 809}, {900, 911}};
  for (unsigned range = 0; range < sizeof RANGES / sizeof *RANGES; range++) {
    if (code >= RANGES[range][0] && code <= RANGES[range][1]) return code;
  }
  return UNKNOWN;
}

// cust panics if this fails.
int cuGetErrorString(int code, const char **text) {
  static _Atomic(void *) cache;
  int (*describe)(int, const char **) = find(&cache, "cuGetErrorString");
  if (!describe || describe(code, text)) *text = describe ? "unknown error" : "there is no CUDA driver";
  return 0;
}

#define FORWARD(name)                                                 \
  int name(PARAMETERS) {                                              \
    static _Atomic(void *) cache;                                     \
    Function *function = find(&cache, #name);                         \
    return function ? known_to_cust(function(ARGUMENTS)) : NO_DEVICE; \
  }

FORWARD(cuCtxGetCurrent)
FORWARD(cuCtxGetDevice)
FORWARD(cuCtxPopCurrent_v2)
FORWARD(cuCtxPushCurrent_v2)
FORWARD(cuCtxSetCurrent)
FORWARD(cuCtxSynchronize)
FORWARD(cuDeviceGet)
FORWARD(cuDeviceGetAttribute)
FORWARD(cuDeviceGetCount)
FORWARD(cuDeviceGetName)
FORWARD(cuDevicePrimaryCtxRelease_v2)
FORWARD(cuDevicePrimaryCtxRetain)
FORWARD(cuDeviceTotalMem_v2)
FORWARD(cuDriverGetVersion)
FORWARD(cuEventCreate)
FORWARD(cuEventDestroy_v2)
FORWARD(cuEventElapsedTime)
FORWARD(cuEventQuery)
FORWARD(cuEventRecord)
FORWARD(cuEventSynchronize)
FORWARD(cuGetProcAddress)
FORWARD(cuGraphDestroy)
FORWARD(cuGraphExecDestroy)
FORWARD(cuGraphInstantiateWithFlags)
FORWARD(cuGraphLaunch)
FORWARD(cuInit)
FORWARD(cuLaunchHostFunc)
FORWARD(cuLaunchKernel)
FORWARD(cuMemAllocHost_v2)
FORWARD(cuMemAllocManaged)
FORWARD(cuMemAlloc_v2)
FORWARD(cuMemFreeHost)
FORWARD(cuMemFree_v2)
FORWARD(cuMemGetInfo_v2)
FORWARD(cuMemcpy)
FORWARD(cuMemcpyAsync)
FORWARD(cuMemcpyDtoDAsync_v2)
FORWARD(cuMemcpyDtoD_v2)
FORWARD(cuMemcpyDtoHAsync_v2)
FORWARD(cuMemcpyDtoH_v2)
FORWARD(cuMemcpyHtoDAsync_v2)
FORWARD(cuMemcpyHtoD_v2)
FORWARD(cuMemsetD8Async)
FORWARD(cuMemsetD8_v2)
FORWARD(cuModuleGetFunction)
FORWARD(cuModuleLoadDataEx)
FORWARD(cuModuleUnload)
FORWARD(cuStreamBeginCapture_v2)
FORWARD(cuStreamCreate)
FORWARD(cuStreamCreateWithPriority)
FORWARD(cuStreamDestroy_v2)
FORWARD(cuStreamEndCapture)
FORWARD(cuStreamQuery)
FORWARD(cuStreamSynchronize)
FORWARD(cuStreamWaitEvent)
