// A stand-in libnvidia-ml.so.1, which answers as NVML does for a Hopper GPU.

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstring>

#include "../machine.h"

using namespace emulated;

#define API extern "C" int

namespace {

enum { SUCCESS, INVALID_ARGUMENT = 2, NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED = 9 };
constexpr unsigned LINKS = 18, LINK_STATE = 165;

struct Field {
  unsigned id, scope;
  int64_t times[2];
  unsigned type;
  int result;
  uint64_t value;
};

struct PciInfo {
  char short_bus_id[16];
  unsigned numbers[5];
  char bus_id[32];
};

struct FabricInfo {
  unsigned version;
  char cluster[16];
  int result;
  unsigned clique;
  unsigned char state;
  unsigned health;
};

std::atomic<unsigned> lookups;

// A handle is a GPU's number. Its links take its peers in turn. -1 if it has none.
int remote(uintptr_t handle, unsigned link) {
  int peers[MAX_DEVICES], count = 0;
  for (int other = 0; other < gpus_on_host(); other++) {
    if (has_nvlink({0, int(handle)}, {0, other})) peers[count++] = other;
  }
  return count ? peers[link % count] : -1;
}

}  // namespace

API nvmlInit_v2() { return setting("EMULATED_NVML", 1) ? SUCCESS : DRIVER_NOT_LOADED; }
API nvmlShutdown() { return SUCCESS; }
// For tests: how often the process has asked for a GPU.
API emulatedLookups() { return lookups; }

// As in a device cgroup, a GPU that CUDA does not show is forbidden.
API nvmlDeviceGetHandleByPciBusId_v2(const char* id, uintptr_t* handle) {
  unsigned bus = 0;
  sscanf(id, "%*x:%x", &bus);
  int number = bus - FIRST_BUS;
  lookups++;
  if (number < 0 || number >= gpus_on_host()) return INVALID_ARGUMENT;
  *handle = number;
  return Gpu::visible(number).number == number ? SUCCESS : NO_PERMISSION;
}

API nvmlDeviceGetNvLinkState(uintptr_t, unsigned, unsigned*) { return NOT_SUPPORTED; }

API nvmlDeviceGetFieldValues(uintptr_t handle, int count, Field* fields) {
  for (Field* field = fields; field < fields + count; field++) {
    field->result = field->id == LINK_STATE && field->scope < LINKS ? SUCCESS : NOT_SUPPORTED;
    field->value = remote(handle, field->scope) >= 0;
  }
  return SUCCESS;
}

API nvmlDeviceGetNvLinkRemoteDeviceType(uintptr_t, unsigned, unsigned* type) { return *type = has_nvswitch() ? 2 : 0, SUCCESS; }

API nvmlDeviceGetNvLinkRemotePciInfo_v2(uintptr_t handle, unsigned link, PciInfo* info) {
  if (has_nvswitch()) return NOT_SUPPORTED;
  return snprintf(info->bus_id, sizeof info->bus_id, "00000000:%02X:00.0", FIRST_BUS + remote(handle, link)), SUCCESS;
}

API nvmlDeviceGetGpuFabricInfoV(uintptr_t, FabricInfo* info) {
  if (info->version != (sizeof *info | 2 << 24)) return INVALID_ARGUMENT;
  *info = {info->version, {char(clique() != 0)}, SUCCESS, unsigned(clique()), static_cast<unsigned char>(has_nvswitch() ? 3 : 0)};
  return SUCCESS;
}

API nvmlDeviceGetIndex(uintptr_t handle, unsigned* index) { return *index = handle, SUCCESS; }
