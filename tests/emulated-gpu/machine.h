// The machine that variables describe. The driver and NVML share it. See docs/development.md.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <string>

namespace emulated {

constexpr int MAX_DEVICES = 16;
// GPU n is on this PCI bus plus n.
constexpr int FIRST_BUS = 0xe0;

inline int setting(const char* name, int usual) {
  const char* text = getenv(name);
  return text ? atoi(text) : usual;
}

inline std::string text_of(const char* name) { return getenv(name) ? getenv(name) : ""; }

inline int gpus_on_host() { return std::min(setting("EMULATED_GPUS", 1), MAX_DEVICES); }
inline int multiprocessors() { return setting("EMULATED_MULTIPROCESSORS", 8); }
// 0 without a fabric between hosts.
inline int clique() { return setting("EMULATED_CLIQUE", 0); }

struct Gpu {
  int host, number;

  // The GPU that this process knows as `ordinal`.
  static Gpu visible(int ordinal) { return {setting("EMULATED_HOST", 0), setting("EMULATED_VISIBLE_GPU", ordinal)}; }
  bool operator==(Gpu other) const { return host == other.host && number == other.number; }
};

inline int visible_gpus() { return getenv("EMULATED_VISIBLE_GPU") ? 1 : gpus_on_host(); }

// The variable is `all`, or has pairs such as `0-3,1-2`.
inline bool lists(const char* name, Gpu a, Gpu b) {
  auto [low, high] = std::minmax(a.number, b.number);
  std::string list = text_of(name), pair = "," + std::to_string(low) + "-" + std::to_string(high) + ",";
  return !(a == b) && (list == "all" || (a.host == b.host && ("," + list + ",").find(pair) != list.npos));
}

inline bool has_access(Gpu a, Gpu b) { return !lists("EMULATED_NO_ACCESS", a, b); }
inline bool loses_writes(Gpu a, Gpu b) { return lists("EMULATED_LOST_WRITES", a, b); }

inline bool has_nvswitch() { return text_of("EMULATED_NVLINK") == "switch"; }
inline bool has_nvlink(Gpu a, Gpu b) { return has_nvswitch() || lists("EMULATED_NVLINK", a, b); }

}  // namespace emulated
