#include "sys/topology.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#ifdef WARPLINE_HAS_HWLOC
#include <hwloc.h>
#endif

#include "base/error.hpp"
#include "base/parse.hpp"
#include "sys/library.hpp"

namespace wpl {
namespace {

/// Domain, bus, device and function. Drivers differ in the case and the width of the digits.
using PciAddress = std::array<unsigned, 4>;

std::optional<PciAddress> parse_pci_address(std::string_view bus_id) {
  const std::string text(bus_id);
  PciAddress at{};
  char rest = 0;
  const int found =
      std::sscanf(text.c_str(), "%x:%x:%x.%x%c", &at[0], &at[1], &at[2], &at[3], &rest);
  return found == 4 ? std::optional(at) : std::nullopt;
}

/// By the kernel's numbers, in rising order.
std::vector<unsigned> allowed_processors() {
  std::array<cpu_set_t, 8> mask{};  // Linux supports 8192 processors, and one set holds 1024.
  std::vector<unsigned> processors;
  if (::sched_getaffinity(0, sizeof mask, mask.data()) == 0) {
    for (unsigned processor = 0; processor < sizeof mask * CHAR_BIT; ++processor) {
      if (CPU_ISSET_S(processor, sizeof mask, mask.data())) {
        processors.push_back(processor);
      }
    }
  }
  return processors;
}

/// Ranks that hold eight processors each start at 0, 8 and 16, which would all pick the same one of
/// two devices. So the position counts blocks like the first.
std::size_t block_position(const std::vector<unsigned>& rising) {
  std::size_t length = 1;
  while (length < rising.size() && rising[length] == rising[0] + length) {
    ++length;
  }
  return rising.empty() ? 0 : rising[0] / length;
}

#ifdef WARPLINE_HAS_HWLOC

struct Hwloc {
  Library library{"libhwloc.so.15"};  // Every hwloc 2.
#define WPL_HWLOC_FUNCTION(name) \
  decltype(hwloc_##name)* name = library.find<decltype(hwloc_##name)>("hwloc_" #name)
  WPL_HWLOC_FUNCTION(topology_init);
  WPL_HWLOC_FUNCTION(topology_destroy);
  WPL_HWLOC_FUNCTION(topology_set_cache_types_filter);
  WPL_HWLOC_FUNCTION(topology_set_type_filter);
  WPL_HWLOC_FUNCTION(topology_set_components);
  WPL_HWLOC_FUNCTION(topology_set_flags);
  WPL_HWLOC_FUNCTION(topology_load);
  WPL_HWLOC_FUNCTION(get_type_depth);
  WPL_HWLOC_FUNCTION(get_obj_by_depth);
#undef WPL_HWLOC_FUNCTION
  int (*hide_errors)() = library.find<int()>("hwloc_hide_errors");
};

/// Only the environment can stop hwloc from printing and from loading its plugins, which bring in
/// CUDA, OpenCL and X11. setenv could free the array under another thread's getenv, so this shows a
/// longer copy for a moment, and never frees it.
class QuietHwlocEnvironment {
 public:
  QuietHwlocEnvironment() {
    static auto& copies = *new std::list<std::vector<const char*>>;
    std::vector<const char*> copy{"HWLOC_PLUGINS_PATH="};
    for (char** each = original_; each != nullptr && *each != nullptr; ++each) {
      copy.push_back(*each);
    }
    copy.insert(copy.end(), {"HWLOC_HIDE_ERRORS=2", nullptr});  // Last, so that the user's wins.
    if (copies.empty() || copies.back() != copy) {
      copies.push_back(std::move(copy));
    }
    shown_ = const_cast<char**>(copies.back().data());
    __atomic_store_n(&environ, shown_, __ATOMIC_RELEASE);  // Orders the copy before any getenv.
  }
  QuietHwlocEnvironment(const QuietHwlocEnvironment&) = delete;
  QuietHwlocEnvironment& operator=(const QuietHwlocEnvironment&) = delete;
  /// A setenv in the meantime may have freed the original.
  ~QuietHwlocEnvironment() {
    __atomic_compare_exchange_n(&environ, &shown_, original_, false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
  }

 private:
  char** original_ = environ;
  char** shown_;
};

/// The tree of packages, NUMA groups, processors, PCI bridges and PCI devices.
class MachineTree {
 public:
  MachineTree() {
    // hwloc reads its variables here and in its load, and ranks may be threads.
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    start();
    narrow_discovery();
    if (hwloc_.topology_load(tree_.get()) != 0) {
      throw_errno("read the machine's topology with hwloc");
    }
  }

  [[nodiscard]] std::vector<hwloc_obj_t> all(hwloc_obj_type_t type) const {
    std::vector<hwloc_obj_t> objects;
    hwloc_obj_t each =
        hwloc_.get_obj_by_depth(tree_.get(), hwloc_.get_type_depth(tree_.get(), type), 0);
    for (; each != nullptr; each = each->next_cousin) {
      objects.push_back(each);
    }
    return objects;
  }

  /// Null if there is none.
  [[nodiscard]] hwloc_obj_t find_device(std::string_view bus_id) const {
    const std::optional<PciAddress> wanted = parse_pci_address(bus_id);
    for (hwloc_obj_t device : all(HWLOC_OBJ_PCI_DEVICE)) {
      const auto& pci = device->attr->pcidev;
      if (wanted == PciAddress{pci.domain, pci.bus, pci.dev, pci.func}) {
        return device;
      }
    }
    return nullptr;
  }

 private:
  void start() {
    const QuietHwlocEnvironment quiet;
    hwloc_.hide_errors();  // It keeps the first answer.
    hwloc_topology_t tree = nullptr;
    if (hwloc_.topology_init(&tree) != 0) {
      throw_errno("start hwloc");
    }
    tree_.reset(tree);
  }

  /// A refusal means that this hwloc has no such component, and is ignored.
  void narrow_discovery() {
    hwloc_topology_t tree = tree_.get();
    // These may be built in, or loaded already by the application. Most start a GPU's driver; x86
    // moves the thread to every processor in turn, and pci repeats what the linux component finds.
    for (const char* name : {"cuda", "nvml", "rsmi", "levelzero", "opencl", "gl", "x86", "pci"}) {
      hwloc_.topology_set_components(tree, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, name);
    }
    hwloc_.topology_set_cache_types_filter(tree, HWLOC_TYPE_FILTER_KEEP_NONE);
    hwloc_.topology_set_type_filter(tree, HWLOC_OBJ_BRIDGE, HWLOC_TYPE_FILTER_KEEP_ALL);
    hwloc_.topology_set_type_filter(tree, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
    // Positions must not depend on a rank's control group.
    hwloc_.topology_set_flags(tree, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  }

  Hwloc hwloc_;
  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> tree_{nullptr,
                                                                    hwloc_.topology_destroy};
};

/// Climbing from a GPU meets its switches, its host bridge, its NUMA node, its package and the
/// machine, in that order.
std::size_t steps_up_to_meet(hwloc_obj_t from, hwloc_obj_t device) {
  std::size_t steps = 0;
  for (; from != nullptr; from = from->parent, ++steps) {
    for (hwloc_obj_t above = device; above != nullptr; above = above->parent) {
      if (above == from) {
        return steps;
      }
    }
  }
  return steps;
}

/// Where distances are measured from.
struct Viewpoint {
  std::vector<hwloc_obj_t> objects;
  std::size_t position = 0;
};

Viewpoint gpu_viewpoint(const MachineTree& tree, hwloc_obj_t gpu) {
  const std::vector<hwloc_obj_t> devices = tree.all(HWLOC_OBJ_PCI_DEVICE);
  const auto is_alike = [&](hwloc_obj_t device) {
    return device->attr->pcidev.vendor_id == gpu->attr->pcidev.vendor_id &&
           device->attr->pcidev.class_id == gpu->attr->pcidev.class_id;
  };
  const auto before =
      std::count_if(devices.begin(), devices.begin() + gpu->logical_index, is_alike);
  return {{gpu}, static_cast<std::size_t>(before)};
}

Viewpoint thread_viewpoint(const MachineTree& tree) {
  const std::vector<unsigned> allowed = allowed_processors();
  std::vector<hwloc_obj_t> processors;
  std::vector<unsigned>
      places;  // Unlike the kernel's numbers, they keep a core's threads together.
  for (hwloc_obj_t processor : tree.all(HWLOC_OBJ_PU)) {
    if (std::binary_search(allowed.begin(), allowed.end(), processor->os_index)) {
      processors.push_back(processor);
      places.push_back(processor->logical_index);
    }
  }
  return {processors, block_position(places)};
}

Nearness ask_hwloc(std::string_view gpu_bus_id, std::span<const std::string> bus_ids) {
  const MachineTree tree;
  hwloc_obj_t gpu = tree.find_device(gpu_bus_id);
  const Viewpoint viewpoint = gpu != nullptr ? gpu_viewpoint(tree, gpu) : thread_viewpoint(tree);
  Nearness nearness{{}, viewpoint.position};
  for (const std::string& bus_id : bus_ids) {
    hwloc_obj_t device = tree.find_device(bus_id);
    std::size_t steps = 0;
    for (hwloc_obj_t from : viewpoint.objects) {
      steps += steps_up_to_meet(from, device);
    }
    nearness.distances.push_back(steps);
  }
  return nearness;
}

#else

Nearness ask_hwloc(std::string_view, std::span<const std::string>) {
  throw Error(WPL_ERR_UNSUPPORTED, "this build of Warpline has no hwloc");
}

#endif

}  // namespace

std::string pci_bus_id_at(const std::string& sysfs_path) {
  std::array<char, PATH_MAX> resolved{};
  std::string bus_id;
  if (::realpath(sysfs_path.c_str(), resolved.data()) != nullptr) {
    for (const std::string_view part : split(resolved.data(), "/")) {
      if (parse_pci_address(part)) {
        bus_id = part;  // The earlier ones are bridges.
      }
    }
  }
  return bus_id;
}

Nearness measure_nearness(std::string_view gpu_bus_id, std::span<const std::string> bus_ids,
                          const Log& log) {
  try {
    return ask_hwloc(gpu_bus_id, bus_ids);
  } catch (const Error& error) {
    log.info("taking all NICs as equally near: {}", error.what());
  }
  // Bus numbers step too evenly to serve as positions.
  return {std::vector<std::size_t>(bus_ids.size()),
          gpu_bus_id.empty() ? block_position(allowed_processors())
                             : std::hash<std::string_view>{}(gpu_bus_id)};
}

}  // namespace wpl
