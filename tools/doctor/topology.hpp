// The tree of packages, PCI bridges, GPUs and network adapters, as hwloc finds it.
#pragma once

#include <string>
#include <vector>

#include "doctor/devices.hpp"

namespace warpline::doctor {

struct Node {
  int parent = -1;   ///< Its position in the list, which is before this one's.
  std::string kind;  ///< "machine", "package", "group", "host bridge", "bridge" or "device".
  std::string bus_id;
  std::string label;
};

using Topology = std::vector<Node>;

/// Changes the environment, and may crash on files that make no sense, so it is run apart. Throws
/// std::runtime_error.
Topology discover_topology(const Files& files, const Devices& devices);

std::string draw(const Topology& topology);

/// Where the ways up from two devices meet, nearest first.
enum class Meeting { kSwitch, kHostBridge, kPackage, kAcrossPackages, kUnknown };

struct Way {
  Meeting meeting = Meeting::kUnknown;
  std::vector<std::string> bridges;  ///< That it crosses below there.
};

Way way_between(const Topology& topology, const std::string& from, const std::string& to);

}  // namespace warpline::doctor
