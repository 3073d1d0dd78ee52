#include "doctor/topology.hpp"

#include <fmt/format.h>
#include <hwloc.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "doctor/text.hpp"
#include "library.hpp"
#include "run/descriptor.hpp"

namespace warpline::doctor {
namespace {

static_assert(HWLOC_API_VERSION >> 16 == 2, "the library's file name below is that of hwloc 2");
#define DOCTOR_HWLOC(name) WARPLINE_FUNCTION("libhwloc.so.15", hwloc_##name)

std::string bus_id_of(const hwloc_obj_attr_u::hwloc_pcidev_attr_s& pci) {
  return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain, pci.bus, pci.dev, pci.func);
}

/// Empty for a device that is of no interest.
std::string device_label(hwloc_obj_t object, const Devices& devices) {
  const std::string bus_id = bus_id_of(object->attr->pcidev);
  std::vector<std::string> labels;
  for (const Gpu& gpu : devices.gpus) {
    if (gpu.pci.bus_id == bus_id) {
      labels.push_back(gpu.name ? "GPU " + *gpu.name : "GPU");
    }
  }
  for (const Nic& nic : devices.nics) {
    if (nic.pci.bus_id == bus_id) {
      labels.push_back("NIC " + nic.name);
    }
  }
  const bool is_network = object->attr->pcidev.class_id >> 8 == kNetworkClass;
  return labels.empty() && is_network ? "network adapter" : tool::join(labels);
}

std::string list_of(hwloc_const_bitmap_t set) {
  std::array<char, 256> text{};
  DOCTOR_HWLOC(bitmap_list_snprintf)(text.data(), text.size(), set);
  return text.data();
}

/// Its kind is empty if the tree leaves it out.
Node describe(hwloc_obj_t object, int parent, const Devices& devices) {
  const auto place = [&](const char* kind) {
    return Node{parent, kind, "",
                fmt::format("{}: processors {}, NUMA {}", kind, list_of(object->cpuset),
                            list_of(object->nodeset))};
  };
  switch (object->type) {
    case HWLOC_OBJ_MACHINE:
      return place("machine");
    case HWLOC_OBJ_PACKAGE:
      return place("package");
    case HWLOC_OBJ_GROUP:
      return place("group");
    case HWLOC_OBJ_PCI_DEVICE:
      return {parent, "device", bus_id_of(object->attr->pcidev), device_label(object, devices)};
    case HWLOC_OBJ_BRIDGE:
      if (object->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_HOST) {
        return {parent, "host bridge", "", "host bridge"};
      }
      return {parent, "bridge", bus_id_of(object->attr->bridge.upstream.pci), "bridge"};
    default:
      return {};
  }
}

void add_nodes(Topology& topology, hwloc_obj_t object, int parent, const Devices& devices) {
  const Node node = describe(object, parent, devices);
  if (!node.label.empty()) {
    parent = static_cast<int>(topology.size());
    topology.push_back(node);
  }
  const std::size_t before_children = topology.size();
  for (hwloc_obj_t child : {object->first_child, object->io_first_child}) {
    for (; child != nullptr; child = child->next_sibling) {
      add_nodes(topology, child, parent, devices);
    }
  }
  if (object->type == HWLOC_OBJ_BRIDGE && topology.size() == before_children) {
    topology.pop_back();
  }
}

void draw_children(const Topology& topology, int parent, const std::string& indent,
                   std::string& text) {
  auto left = std::count_if(topology.begin(), topology.end(),
                            [&](const Node& node) { return node.parent == parent; });
  for (int index = 0; left != 0; ++index) {
    const Node& node = topology[static_cast<std::size_t>(index)];
    if (node.parent == parent) {
      const bool is_last = --left == 0;
      const char* const branch = parent < 0 ? "" : is_last ? "`- " : "|- ";
      const char* const trunk = parent < 0 ? "" : is_last ? "   " : "|  ";
      text += tool::printable(indent + branch + node.bus_id + (node.bus_id.empty() ? "" : " ") +
                              node.label) +
              "\n";
      draw_children(topology, index, indent + trunk, text);
    }
  }
}

/// From the device up to the machine. Empty if it is not in the tree.
std::vector<const Node*> way_up(const Topology& topology, const std::string& bus_id) {
  const auto device = std::find_if(topology.begin(), topology.end(), [&](const Node& node) {
    return node.kind == "device" && node.bus_id == bus_id;
  });
  std::vector<const Node*> way;
  for (auto at = device != topology.end() ? device - topology.begin() : -1; at >= 0;
       at = way.back()->parent) {
    way.push_back(&topology[static_cast<std::size_t>(at)]);
  }
  return way;
}

}  // namespace

Topology discover_topology(const Files& files, const Devices& devices) {
  // Only the backend that reads these files. The plugins would load GPU drivers and X11.
  setenv("HWLOC_FSROOT", files.root().c_str(), 1);
  setenv("HWLOC_COMPONENTS", "linux,stop", 1);
  setenv("HWLOC_PLUGINS_PATH", "", 1);
  setenv("HWLOC_HIDE_ERRORS", "2", 1);
  hwloc_topology_t tree = nullptr;  // It lasts as long as the process.
  tool::checked(DOCTOR_HWLOC(topology_init)(&tree), "hwloc cannot start");
  DOCTOR_HWLOC(topology_set_cache_types_filter)(tree, HWLOC_TYPE_FILTER_KEEP_NONE);
  DOCTOR_HWLOC(topology_set_type_filter)(tree, HWLOC_OBJ_BRIDGE, HWLOC_TYPE_FILTER_KEEP_ALL);
  DOCTOR_HWLOC(topology_set_type_filter)(tree, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
  DOCTOR_HWLOC(topology_set_flags)(tree, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  if (DOCTOR_HWLOC(topology_load)(tree) != 0) {
    throw std::runtime_error("hwloc cannot read the processors in /sys");
  }
  Topology topology;
  add_nodes(topology, DOCTOR_HWLOC(get_obj_by_depth)(tree, 0, 0), -1, devices);
  return topology;
}

std::string draw(const Topology& topology) {
  std::string text;
  draw_children(topology, -1, "  ", text);
  return text;
}

Way way_between(const Topology& topology, const std::string& from, const std::string& to) {
  std::array ways{way_up(topology, from), way_up(topology, to)};
  const Node* meeting = nullptr;
  for (; !ways[0].empty() && !ways[1].empty() && ways[0].back() == ways[1].back();
       ways[0].pop_back(), ways[1].pop_back()) {
    meeting = ways[0].back();
  }
  Way way;
  int packages_crossed = 0;
  for (const std::vector<const Node*>& half : ways) {
    for (const Node* node : half) {
      packages_crossed += node->kind == "package" ? 1 : 0;
      if (meeting != nullptr && node->kind == "bridge") {
        way.bridges.push_back(node->bus_id);
      }
    }
  }
  const auto packages = std::count_if(topology.begin(), topology.end(),
                                      [](const Node& node) { return node.kind == "package"; });
  if (meeting == nullptr) {
    return way;
  }
  if (meeting->kind == "bridge") {
    way.meeting = Meeting::kSwitch;
  } else if (meeting->kind == "host bridge") {
    way.meeting = Meeting::kHostBridge;
  } else if (packages_crossed == 2) {
    way.meeting = Meeting::kAcrossPackages;
  } else if (meeting->kind != "machine" || packages == 1) {
    way.meeting = Meeting::kPackage;  // Otherwise the firmware does not say where one of them is.
  }
  return way;
}

}  // namespace warpline::doctor
