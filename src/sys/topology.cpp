#include "sys/topology.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "base/parse.hpp"

namespace wpl {
namespace {

/// Linux supports no more processors than this.
constexpr unsigned kMostProcessors = 8192;

constexpr const char* kSysfs = "/sys";
std::atomic<const char*> sysfs_root{kSysfs};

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

/// The processors that this thread may run on, by the kernel's numbers, in rising order.
std::vector<unsigned> allowed_processors() {
  std::array<cpu_set_t, kMostProcessors / CPU_SETSIZE> mask{};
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

/// The first line of a file, which is empty if the file cannot be read.
std::string read_line(const std::filesystem::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

/// The numbers in a file that holds a list such as "0-3,8". There are none in "-1".
std::vector<unsigned> read_list(const std::filesystem::path& file) {
  const std::string line = read_line(file);
  std::vector<unsigned> numbers;
  for (const std::string_view range : split(line, ",")) {
    unsigned first = UINT_MAX;
    unsigned last = 0;
    if (std::sscanf(std::string(range).c_str(), "%u-%u", &first, &last) == 1) {
      last = first;
    }
    for (unsigned each = first; each <= last && each < kMostProcessors; ++each) {
      numbers.push_back(each);
    }
  }
  return numbers;
}

/// What holds a processor or a device, from the outside in: a package, a NUMA node, and for a
/// device its host bridge and its switches. The last name is the thing's own.
using Place = std::vector<std::string>;

/// How far one climbs from `from` to reach something that also holds `to`. An unknown `to`, which
/// is empty, is farther than any other.
std::size_t steps_up_to_meet(const Place& from, const Place& to) {
  const auto parting = std::ranges::mismatch(from, to).in1;
  return static_cast<std::size_t>(from.end() - parting) + (to.empty() ? 1 : 0);
}

struct Viewpoint {
  std::vector<Place> places;
  std::size_t position = 0;  ///< It differs between neighbours, and so spreads them over ties.
};

/// The machine as sysfs shows it. hwloc is not used for this, because only the environment can keep
/// it from printing and from loading its plugins, and the environment is the application's.
class MachineTree {
 public:
  MachineTree() {
    const std::filesystem::path nodes = root_ / "devices/system/node";
    for (const unsigned node : read_list(nodes / "online")) {
      const std::vector<unsigned> processors =
          read_list(nodes / fmt::format("node{}/cpulist", node));
      for (const unsigned processor : processors) {
        node_of_[processor] = node;
      }
      node_places_[node] = {"package " + (processors.empty() ? "" : package_of(processors.front())),
                            fmt::format("node {}", node)};
    }
  }

  /// The place is empty if sysfs has no such device.
  [[nodiscard]] Place find_device(std::string_view bus_id) const {
    const std::optional<PciAddress> address = parse_pci_address(bus_id);
    if (!address) {
      return {};
    }
    std::error_code error;
    const std::filesystem::path folder = std::filesystem::canonical(folder_of(*address), error);
    if (error) {
      return {};
    }
    const std::vector<unsigned> node = read_list(folder / "numa_node");
    Place place = node.empty() ? Place{} : place_of_node(node.front());
    place.insert(place.end(), folder.begin(), folder.end());
    return place;
  }

  /// A GPU's position counts the devices of its kind that have lower addresses.
  [[nodiscard]] std::optional<Viewpoint> gpu_viewpoint(std::string_view bus_id) const {
    const Place place = find_device(bus_id);
    if (place.empty()) {
      return std::nullopt;
    }
    const std::filesystem::path gpu = devices_ / place.back();
    const std::string kind = kind_of(gpu);
    std::size_t position = 0;
    std::error_code error;
    for (std::filesystem::directory_iterator next(devices_, error), end; next != end;
         next.increment(error)) {
      position += next->path() < gpu && kind_of(next->path()) == kind ? 1 : 0;
    }
    return Viewpoint{{place}, position};
  }

  /// A thread's position counts processors in an order that, unlike the kernel's numbers, keeps
  /// together those of a core. It does not depend on a rank's control group.
  [[nodiscard]] Viewpoint thread_viewpoint() const {
    std::vector<std::tuple<Place, std::vector<unsigned>, unsigned>> processors;
    for (const unsigned processor : read_list(processors_ / "online")) {
      const auto node = node_of_.find(processor);
      processors.emplace_back(node != node_of_.end() ? place_of_node(node->second) : Place{},
                              read_list(topology_of(processor) / "thread_siblings_list"),
                              processor);
    }
    std::ranges::sort(processors);
    const std::vector<unsigned> allowed = allowed_processors();
    Viewpoint viewpoint;
    std::vector<unsigned> indices;
    for (unsigned index = 0; index < processors.size(); ++index) {
      auto& [place, core, processor] = processors[index];
      if (std::ranges::binary_search(allowed, processor)) {
        place.push_back(fmt::format("processor {}", processor));
        viewpoint.places.push_back(std::move(place));
        indices.push_back(index);
      }
    }
    viewpoint.position = block_position(processors.empty() ? allowed : indices);
    return viewpoint;
  }

 private:
  [[nodiscard]] static std::string kind_of(const std::filesystem::path& device) {
    return read_line(device / "vendor") + read_line(device / "class");
  }

  [[nodiscard]] std::filesystem::path folder_of(const PciAddress& at) const {
    return devices_ / fmt::format("{:04x}:{:02x}:{:02x}.{:x}", at[0], at[1], at[2], at[3]);
  }

  [[nodiscard]] std::filesystem::path topology_of(unsigned processor) const {
    return processors_ / fmt::format("cpu{}/topology", processor);
  }

  [[nodiscard]] std::string package_of(unsigned processor) const {
    return read_line(topology_of(processor) / "physical_package_id");
  }

  [[nodiscard]] Place place_of_node(unsigned node) const {
    const auto found = node_places_.find(node);
    return found != node_places_.end() ? found->second : Place{};
  }

  const std::filesystem::path root_ = sysfs_root.load();
  const std::filesystem::path devices_ = root_ / "bus/pci/devices";
  const std::filesystem::path processors_ = root_ / "devices/system/cpu";
  std::map<unsigned, unsigned> node_of_;  ///< The key is a processor's number.
  std::map<unsigned, Place> node_places_;
};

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

std::vector<std::size_t> choose_nearest(std::string_view gpu_bus_id,
                                        std::span<const PciDevice> devices, const Log& log) {
  if (devices.size() == 1) {
    return {0};
  }
  const MachineTree tree;
  const std::optional<Viewpoint> from_gpu = tree.gpu_viewpoint(gpu_bus_id);
  Viewpoint viewpoint = from_gpu ? *from_gpu : tree.thread_viewpoint();
  std::map<std::pair<std::size_t, int>, std::vector<std::size_t>> indices_by_cost;
  bool knows_any = false;
  for (std::size_t index = 0; index < devices.size(); ++index) {
    const Place device = tree.find_device(devices[index].bus_id);
    knows_any |= !device.empty();
    std::size_t steps = 0;
    for (const Place& from : viewpoint.places) {
      steps += steps_up_to_meet(from, device);
    }
    indices_by_cost[{steps, -devices[index].speed}].push_back(index);
  }
  if (!knows_any) {
    log.info("taking all NICs as equally near: sysfs shows none of them on a PCI bus");
    if (!from_gpu && !gpu_bus_id.empty()) {
      // Bus numbers step too evenly to serve as positions.
      viewpoint.position = std::hash<std::string_view>{}(gpu_bus_id);
    }
  }
  std::vector<std::size_t> best = std::move(indices_by_cost.begin()->second);
  std::rotate(best.begin(),
              best.begin() + static_cast<std::ptrdiff_t>(viewpoint.position % best.size()),
              best.end());
  return best;
}

void substitute_sysfs(const char* root) { sysfs_root = root != nullptr ? root : kSysfs; }

}  // namespace wpl
