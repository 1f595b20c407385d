// Memory. What stands for the device's is in memfds, so that other processes can map it.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <string>

#include "driver.h"

using namespace emulated;

namespace {

constexpr size_t PAGE = 4096;
constexpr size_t GRANULE = 2 << 20;
constexpr size_t CAPACITY = 16ull << 30;

enum Kind { PLAIN, OPENED, MAPPED, MANAGED, PINNED, REGISTERED };

// A piece of device memory. A handle of the virtual-memory calls is one's address.
struct Backing {
  int file;
  CUmemAllocationProp properties;
  Gpu owner;
  unsigned references = 1;
};

struct Mapping {
  Kind kind;
  size_t bytes;
  int device;
  Backing* backing;
  uint64_t id;
  // For a mapping of the virtual-memory calls, a bit for each device that may use it.
  unsigned grants = 0;
};

// Within a CUipcMemHandle or a CUmemFabricHandle.
struct IpcHandle {
  pid_t process;
  int file;
  ino_t inode;
  int device, clique;
};

// The name of a memfd says whose memory it is.
constexpr char FILE_NAME[] = "emulated-gpu-%d-%d";

auto& mappings = immortal<std::map<CUdeviceptr, Mapping>>();
auto& reservations = immortal<std::map<CUdeviceptr, size_t>>();
// What this process has allocated and still holds.
auto& owned = immortal<std::map<Backing*, size_t>>();

void* host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }
size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

struct stat status_of(int file) {
  struct stat status {};
  fstat(file, &status);
  return status;
}

std::pair<const CUdeviceptr, Mapping>* find(CUdeviceptr address, size_t bytes = 1) {
  auto after = mappings.upper_bound(address);
  if (after == mappings.begin()) return nullptr;
  auto& found = *std::prev(after);
  return address + bytes <= found.first + found.second.bytes ? &found : nullptr;
}

// Mappings of the virtual-memory calls count as part of their reservation.
std::pair<CUdeviceptr, size_t> range_of(CUdeviceptr address) {
  auto& [start, mapping] = *find(address);
  if (mapping.kind == MAPPED) return *std::prev(reservations.upper_bound(address));
  return {start, mapping.bytes};
}

// Each process counts only what it has allocated itself.
size_t free_bytes() {
  size_t left = CAPACITY;
  for (auto [backing, bytes] : owned) left -= bytes;
  return left;
}

Backing* create(size_t bytes, int device, CUmemAllocationProp properties) {
  Gpu owner = Gpu::visible(device);
  char name[64];
  snprintf(name, sizeof name, FILE_NAME, owner.host, owner.number);
  int file = bytes <= free_bytes() ? memfd_create(name, MFD_CLOEXEC) : -1;
  if (file < 0 || ftruncate(file, bytes)) return nullptr;
  // Fresh device memory holds anything but zeros. Filling it all would be slow.
  std::string junk(std::min<size_t>(bytes, 256 << 10), '\xa5');
  if (write(file, junk.data(), junk.size()) < 0) return nullptr;
  auto backing = new Backing{file, properties, owner};
  owned[backing] = bytes;
  return backing;
}

void drop(Backing* backing) {
  if (!backing || --backing->references) return;
  close(backing->file);
  owned.erase(backing);
  delete backing;
}

// Takes over the descriptor of memory that some process has created.
Backing* adopt(int file) {
  char link[128] = {};
  auto backing = new Backing{file};
  if (readlink(("/proc/self/fd/" + std::to_string(file)).c_str(), link, sizeof link - 1) > 0) {
    sscanf(link + strlen("/memfd:"), FILE_NAME, &backing->owner.host, &backing->owner.number);
  }
  return backing;
}

IpcHandle handle_of(const Backing* backing, int device) { return {getpid(), backing->file, status_of(backing->file).st_ino, device, clique()}; }

// Null once the exporter has released the memory.
Backing* open_handle(const IpcHandle& handle) {
  std::string path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
  Backing* backing = adopt(open(path.c_str(), O_RDWR | O_CLOEXEC));
  return status_of(backing->file).st_ino == handle.inode ? backing : (drop(backing), nullptr);
}

// As on most hosts, there is no IMEX channel unless there is a fabric.
bool has_imex_channel() { return setting("EMULATED_IMEX", clique()); }

char* reserve(size_t bytes, void* at = nullptr) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  return static_cast<char*>(mmap(at, bytes, PROT_NONE, flags, -1, 0));
}

void enter(CUdeviceptr address, Kind kind, size_t bytes, int device, Backing* backing) {
  static uint64_t ids;
  mappings[address] = {kind, bytes, device, backing, ++ids};
}

// A page that faults follows each allocation.
CUresult place(CUdeviceptr* address, Kind kind, size_t bytes, int device, Backing* backing) {
  char* start = reserve(bytes + PAGE);
  REQUIRE(start != MAP_FAILED, OUT_OF_MEMORY);
  int flags = MAP_FIXED | (backing ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS);
  mmap(start, bytes, PROT_READ | PROT_WRITE, flags, backing ? backing->file : -1, 0);
  enter(*address = CUdeviceptr(start), kind, bytes, device, backing);
  return CUDA_SUCCESS;
}

CUresult allocate(CUdeviceptr* address, Kind kind, size_t bytes) {
  NEEDS_CONTEXT;
  REQUIRE(bytes, INVALID_VALUE);
  TRY(check_not_capturing());
  LOCK;
  Backing* backing = kind == PLAIN ? create(bytes, context()->device, {}) : nullptr;
  REQUIRE(backing || kind != PLAIN, OUT_OF_MEMORY);
  return place(address, kind, bytes, context()->device, backing);
}

// Like a real driver, this waits for the device, which is how a careless free deadlocks.
CUresult free_memory(CUdeviceptr address, std::initializer_list<Kind> kinds) {
  TRY(cuCtxSynchronize());
  LOCK;
  auto found = mappings.find(address);
  for (Kind kind : kinds) {
    if (found == mappings.end() || found->second.kind != kind) continue;
    if (kind != REGISTERED) munmap(host(address), found->second.bytes + PAGE);
    drop(found->second.backing);
    mappings.erase(found);
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_INVALID_VALUE;
}

// Whether the range is within memory that the driver knows.
bool is_known(CUdeviceptr address, size_t bytes) {
  LOCK;
  if (!bytes) return true;
  if (!find(address) || !find(address + bytes - 1)) return false;
  auto [start, length] = range_of(address);
  return address + bytes <= start + length;
}

CUresult and_wait(CUresult enqueued) { return enqueued ? enqueued : cuStreamSynchronize(nullptr); }

}  // namespace

API cuMemAlloc(CUdeviceptr* address, size_t bytes) { return allocate(address, PLAIN, bytes); }
API cuMemAllocManaged(CUdeviceptr* address, size_t bytes, unsigned) { return allocate(address, MANAGED, bytes); }
API cuMemAllocHost(void** data, size_t bytes) { return allocate(reinterpret_cast<CUdeviceptr*>(data), PINNED, bytes); }
API cuMemHostAlloc(void** data, size_t bytes, unsigned) { return cuMemAllocHost(data, bytes); }
API cuMemFree(CUdeviceptr address) { return free_memory(address, {PLAIN, MANAGED}); }
API cuMemFreeHost(void* data) { return free_memory(CUdeviceptr(data), {PINNED}); }
API cuMemHostUnregister(void* data) { return free_memory(CUdeviceptr(data), {REGISTERED}); }

API cuMemHostRegister(void* data, size_t bytes, unsigned) {
  NEEDS_CONTEXT;
  TRY(check_not_capturing());
  LOCK;
  REQUIRE(!find(CUdeviceptr(data)), HOST_MEMORY_ALREADY_REGISTERED);
  return enter(CUdeviceptr(data), REGISTERED, bytes, context()->device, nullptr), CUDA_SUCCESS;
}

API cuMemHostGetDevicePointer(CUdeviceptr* address, void* data, unsigned) {
  return is_known(CUdeviceptr(data), 1) ? give(address, data) : CUDA_ERROR_INVALID_VALUE;
}

API cuMemGetInfo(size_t* available, size_t* total) {
  LOCK;
  *available = free_bytes(), *total = CAPACITY;
  return CUDA_SUCCESS;
}

API cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  NEEDS_CONTEXT;
  LOCK;
  auto found = find(address);
  REQUIRE(found, NOT_FOUND);
  return give(start, found->first), give(bytes, found->second.bytes), CUDA_SUCCESS;
}

API cuMemGetHandleForAddressRange(void*, CUdeviceptr, size_t, CUmemRangeHandleType, unsigned long long) { return CUDA_ERROR_NOT_SUPPORTED; }

API cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  LOCK;
  REQUIRE(find(address), INVALID_VALUE);
  const Mapping& mapping = find(address)->second;
  auto word = static_cast<uint32_t*>(value);
  auto wide = static_cast<uint64_t*>(value);
  switch (which) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return give(wide, mapping.kind == MAPPED ? nullptr : primary_context(mapping.device));
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return give(word, mapping.kind >= PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      REQUIRE(mapping.kind != MAPPED || !context() || mapping.grants >> context()->device & 1, INVALID_VALUE);
      return give(wide, address);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
      return give(word, mapping.kind == PLAIN || (mapping.backing && mapping.backing->properties.allocFlags.gpuDirectRDMACapable));
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return give(wide, mapping.id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return give(word, mapping.kind == MANAGED);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return give(word, mapping.device);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: return give(word, mapping.kind == PLAIN);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return give(wide, range_of(address).first);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return give(wide, range_of(address).second);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: return give(wide, mapping.backing ? mapping.backing->properties.requestedHandleTypes : 0);
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
}

// For unknown memory this succeeds, and callers have zeroed the values that it leaves alone.
API cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** values, CUdeviceptr address) {
  for (unsigned i = 0; i < count; i++) {
    REQUIRE(cuPointerGetAttribute(values[i], which[i], address) != CUDA_ERROR_NOT_SUPPORTED, NOT_SUPPORTED);
  }
  return CUDA_SUCCESS;
}

API cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  LOCK;
  auto found = find(address);
  REQUIRE(found && found->second.kind == PLAIN, INVALID_VALUE);
  *handle = {};
  new (handle) IpcHandle(handle_of(found->second.backing, found->second.device));
  return CUDA_SUCCESS;
}

API cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle opaque, unsigned) {
  IpcHandle handle;
  memcpy(&handle, &opaque, sizeof handle);
  REQUIRE(context() && handle.process != getpid(), INVALID_CONTEXT);
  TRY(check_not_capturing());
  LOCK;
  Backing* backing = open_handle(handle);
  REQUIRE(backing, INVALID_HANDLE);
  if (!has_access(Gpu::visible(context()->device), backing->owner)) return drop(backing), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  return place(address, OPENED, status_of(backing->file).st_size, handle.device, backing);
}

API cuIpcCloseMemHandle(CUdeviceptr address) { return free_memory(address, {OPENED}); }

API cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) { return give(bytes, GRANULE); }

API cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  REQUIRE(bytes && bytes % GRANULE == 0, INVALID_VALUE);
  LOCK;
  char* start = reserve(bytes + GRANULE);
  REQUIRE(start != MAP_FAILED, OUT_OF_MEMORY);
  *address = round_up(CUdeviceptr(start), GRANULE);
  size_t before = *address - CUdeviceptr(start);
  munmap(start, before);
  munmap(host(*address + bytes), GRANULE - before);
  reservations[*address] = bytes;
  return CUDA_SUCCESS;
}

API cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  LOCK;
  REQUIRE(!find(address) && reservations.erase(address), INVALID_VALUE);
  return munmap(host(address), bytes), CUDA_SUCCESS;
}

API cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* properties, unsigned long long) {
  REQUIRE(bytes && bytes % GRANULE == 0, INVALID_VALUE);
  REQUIRE(!(properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) || has_imex_channel(), NOT_PERMITTED);
  LOCK;
  Backing* backing = create(bytes, properties->location.id, *properties);
  return backing ? give(handle, backing) : CUDA_ERROR_OUT_OF_MEMORY;
}

API cuMemRelease(CUmemGenericAllocationHandle handle) {
  LOCK;
  return drop(reinterpret_cast<Backing*>(handle)), CUDA_SUCCESS;
}

API cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long) {
  LOCK;
  auto backing = reinterpret_cast<Backing*>(handle);
  REQUIRE(address % GRANULE == 0 && !find(address), INVALID_VALUE);
  REQUIRE(offset == 0 && bytes == size_t(status_of(backing->file).st_size), NOT_SUPPORTED);
  bool is_lossy = context() && loses_writes(Gpu::visible(context()->device), backing->owner);
  mmap(host(address), bytes, PROT_NONE, MAP_FIXED | (is_lossy ? MAP_PRIVATE : MAP_SHARED), backing->file, 0);
  backing->references++;
  return enter(address, MAPPED, bytes, backing->properties.location.id, backing), CUDA_SUCCESS;
}

// Devices share the process's addresses, so only memory that none was granted faults.
API cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* grants, size_t count) {
  REQUIRE(is_known(address, bytes), INVALID_VALUE);
  LOCK;
  for (auto at = mappings.find(address); at != mappings.end() && at->first < address + bytes; at++) {
    for (auto grant = grants; grant < grants + count; grant++) {
      int device = grant->location.id;
      REQUIRE(device < visible_gpus() && has_access(Gpu::visible(device), at->second.backing->owner), INVALID_DEVICE);
      at->second.grants |= 1 << device;
    }
  }
  return mprotect(host(address), bytes, PROT_READ | PROT_WRITE), CUDA_SUCCESS;
}

API cuMemGetAccess(unsigned long long* flags, const CUmemLocation* location, CUdeviceptr address) {
  LOCK;
  REQUIRE(find(address), INVALID_VALUE);
  return give(flags, find(address)->second.grants >> location->id & 1 ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : 0);
}

API cuMemUnmap(CUdeviceptr address, size_t bytes) {
  LOCK;
  REQUIRE(mappings.count(address) && mappings[address].kind == MAPPED, INVALID_VALUE);
  for (auto at = mappings.find(address); at != mappings.end() && at->first < address + bytes; at = mappings.erase(at)) {
    drop(at->second.backing);
  }
  return reserve(bytes, host(address)), CUDA_SUCCESS;
}

API cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* data) {
  LOCK;
  auto found = find(CUdeviceptr(data));
  REQUIRE(found && found->second.kind == MAPPED, INVALID_VALUE);
  found->second.backing->references++;
  return give(handle, found->second.backing);
}

API cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties, CUmemGenericAllocationHandle handle) {
  return give(properties, reinterpret_cast<Backing*>(handle)->properties);
}

API cuMemExportToShareableHandle(void* shared, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long) {
  auto backing = reinterpret_cast<Backing*>(handle);
  REQUIRE(backing->properties.requestedHandleTypes & type, INVALID_VALUE);
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
    IpcHandle fabric = handle_of(backing, 0);
    return memcpy(shared, &fabric, sizeof fabric), CUDA_SUCCESS;
  }
  return give(static_cast<int*>(shared), fcntl(backing->file, F_DUPFD_CLOEXEC, 0));
}

API cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared, CUmemAllocationHandleType type) {
  LOCK;
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
    IpcHandle fabric;
    memcpy(&fabric, shared, sizeof fabric);
    REQUIRE(has_imex_channel() && fabric.clique == clique(), NOT_PERMITTED);
    Backing* backing = open_handle(fabric);
    return backing ? give(handle, backing) : CUDA_ERROR_INVALID_HANDLE;
  }
  int file = fcntl(int(intptr_t(shared)), F_DUPFD_CLOEXEC, 0);
  return file < 0 ? CUDA_ERROR_INVALID_VALUE : give(handle, adopt(file));
}

// Copies from or to pageable memory are complete on return, as callers may assume.
API cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  if (is_known(from, bytes)) {
    TRY(enqueue(stream, [=] { memmove(host(to), host(from), bytes); }));
    return is_known(to, bytes) ? CUDA_SUCCESS : cuStreamSynchronize(stream);
  }
  REQUIRE(is_known(to, bytes), INVALID_VALUE);
  std::string staged(static_cast<char*>(host(from)), bytes);
  return enqueue(stream, [to, staged = std::move(staged)] { memcpy(host(to), staged.data(), staged.size()); });
}

API cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  REQUIRE(is_known(to, bytes), INVALID_VALUE);
  return enqueue(stream, [=] { memset(host(to), value, bytes); });
}

API cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) { return cuMemcpyAsync(to, CUdeviceptr(from), bytes, stream); }
API cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) { return cuMemcpyAsync(CUdeviceptr(to), from, bytes, stream); }
API cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) { return cuMemcpyAsync(to, from, bytes, stream); }
API cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) { return and_wait(cuMemcpyAsync(to, from, bytes, nullptr)); }
API cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) { return cuMemcpy(to, CUdeviceptr(from), bytes); }
API cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) { return cuMemcpy(CUdeviceptr(to), from, bytes); }
API cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) { return cuMemcpyAsync(to, from, bytes, nullptr); }
API cuMemsetD8(CUdeviceptr to, unsigned char value, size_t bytes) { return cuMemsetD8Async(to, value, bytes, nullptr); }
