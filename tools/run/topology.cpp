#include "run/topology.hpp"

#include <hwloc.h>

#include <memory>
#include <stdexcept>
#include <string>

#include "library.hpp"
#include "run/descriptor.hpp"
#include "run/scoped_variable.hpp"

namespace warpline::tool {
namespace {

static_assert(HWLOC_API_VERSION >> 16 == 2, "the library's file name below is that of hwloc 2");
constexpr const char* kLibraryName = "libhwloc.so.15";

/// The functions in use, typed from hwloc's own header.
struct Hwloc {
#define HWLOC_FUNCTION(name) \
  decltype(&hwloc_##name) name = WARPLINE_FUNCTION(kLibraryName, hwloc_##name)
  HWLOC_FUNCTION(topology_init);
  HWLOC_FUNCTION(topology_destroy);
  HWLOC_FUNCTION(topology_set_all_types_filter);
  HWLOC_FUNCTION(topology_set_type_filter);
  HWLOC_FUNCTION(topology_set_components);
  HWLOC_FUNCTION(topology_set_flags);
  HWLOC_FUNCTION(topology_load);
  HWLOC_FUNCTION(get_type_depth);
  HWLOC_FUNCTION(get_obj_by_depth);
#undef HWLOC_FUNCTION
};

Hwloc load_hwloc() try { return {}; } catch (const std::runtime_error& error) {
  throw std::runtime_error(std::string(error.what()) + "; install hwloc, or pass --no-bind");
}

/// Discovery is most of a launch, so it skips whatever does not decide the order of the cores.
/// A refusal by another version of hwloc only costs time, and is ignored.
void narrow_discovery(const Hwloc& hwloc, hwloc_topology_t topology) {
  hwloc.topology_set_all_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
  for (const auto type : {HWLOC_OBJ_PACKAGE, HWLOC_OBJ_GROUP, HWLOC_OBJ_L3CACHE, HWLOC_OBJ_CORE}) {
    hwloc.topology_set_type_filter(topology, type, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  }
  // This backend migrates to every processor in turn to run CPUID there.
  hwloc.topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
  // The affinity mask already leaves out what the control group forbids.
  unsigned long flags = HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED;
#if HWLOC_API_VERSION >= 0x00020800
  flags |= HWLOC_TOPOLOGY_FLAG_NO_DISTANCES | HWLOC_TOPOLOGY_FLAG_NO_MEMATTRS |
           HWLOC_TOPOLOGY_FLAG_NO_CPUKINDS;
#endif
  hwloc.topology_set_flags(topology, flags);
}

std::vector<Threads> group_by_core(hwloc_obj_t first_thread) {
  std::vector<Threads> cores;
  for (hwloc_obj_t thread = first_thread; thread != nullptr; thread = thread->next_cousin) {
    if (thread->prev_sibling == nullptr || thread->parent->type != HWLOC_OBJ_CORE) {
      cores.emplace_back();
    }
    cores.back().push_back(thread->os_index);
  }
  return cores;
}

}  // namespace

std::vector<Threads> discover_cores() {
  // The plugins find I/O devices, and load OpenCL, X11 and XML libraries to do it.
  const ScopedVariable no_plugins("HWLOC_PLUGINS_PATH", "");
  const Hwloc hwloc = load_hwloc();
  hwloc_topology_t topology = nullptr;
  checked(hwloc.topology_init(&topology), "hwloc cannot start");
  const std::unique_ptr<hwloc_topology, decltype(hwloc.topology_destroy)> owner(
      topology, hwloc.topology_destroy);
  narrow_discovery(hwloc, topology);
  checked(hwloc.topology_load(topology), "hwloc cannot read this machine's topology");
  const int depth = hwloc.get_type_depth(topology, HWLOC_OBJ_PU);
  return group_by_core(hwloc.get_obj_by_depth(topology, depth, 0));
}

}  // namespace warpline::tool
