// Preloaded, this shows the folder that EMULATED_PCI_DEVICES names in place of /sys/bus/pci/devices.

#include <dlfcn.h>

#include <cstring>

#include "../machine.h"

namespace {

template <class Result, class... Rest>
Result forward(const char* name, const char* path, Rest... rest) {
  auto real = reinterpret_cast<Result (*)(const char*, Rest...)>(dlsym(RTLD_NEXT, name));
  constexpr std::string_view DEVICES = "/sys/bus/pci/devices";
  if (strncmp(path, DEVICES.data(), DEVICES.size())) return real(path, rest...);
  return real((emulated::text_of("EMULATED_PCI_DEVICES") + (path + DEVICES.size())).c_str(), rest...);
}

}  // namespace

extern "C" char* realpath(const char* path, char* resolved) noexcept { return forward<char*>("realpath", path, resolved); }
extern "C" void* opendir(const char* path) { return forward<void*>("opendir", path); }
extern "C" int open64(const char* path, int flags, unsigned mode) { return forward<int>("open64", path, flags, mode); }
