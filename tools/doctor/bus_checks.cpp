#include <fmt/format.h>

#include "doctor/findings.hpp"

namespace warpline::doctor {
namespace {

// Its speed says nothing, since an idle GPU slows its link.
void check_lanes(const PciDevice& device, const std::string& subject, Findings& findings) {
  // The kernel gives 0 or all ones for a device that has no link of its own.
  constexpr std::uint64_t kMostLanes = 32;
  if (device.lanes.value_or(0) == 0 || !device.most_lanes || *device.most_lanes > kMostLanes) {
    findings.add({"pci_link", Status::kUnknown, "/sys does not give its width"}, subject);
  } else if (device.lanes < device.most_lanes) {
    findings.add({"pci_link", Status::kWarning,
                  fmt::format("it has {} of its {} lanes", *device.lanes, *device.most_lanes),
                  "Its bandwidth to the host and to other devices falls in proportion.",
                  "Move the card to a wider slot, or seat it again."},
                 subject);
  } else {
    findings.add({"pci_link", Status::kOk, "it has all its lanes"}, subject);
  }
}

Finding judge_iommu(const PciDevice& device, bool has_peers) {
  if (device.iommu == "off" || device.iommu == "identity") {
    return {"iommu", Status::kOk,
            device.iommu == "off" ? "it is off" : "it passes addresses through"};
  }
  if (!device.iommu || !device.iommu->starts_with("DMA")) {
    return {"iommu", Status::kUnknown, "/sys does not say whether it translates addresses"};
  }
  if (!has_peers) {
    return {"iommu", Status::kOk, "it translates addresses, but no GPU has a peer on the bus"};
  }
  return {"iommu", Status::kWarning, "it translates addresses",
          "Transfers between a GPU and a NIC, or two GPUs on PCI, may be slow or fail.",
          "Add iommu=pt to the kernel's command line, or iommu.passthrough=1 on Arm."};
}

void check_device(const PciDevice& device, const std::string& subject, const Devices& devices,
                  Findings& findings) {
  if (!device.bus_id.empty()) {
    const bool has_peers = !devices.gpus.empty() && devices.gpus.size() + devices.nics.size() > 1;
    check_lanes(device, subject, findings);
    findings.add(judge_iommu(device, has_peers), subject);
  }
}

Finding judge_distance(Meeting meeting, const std::string& nic) {
  constexpr const char* kFix = "Put a NIC on the GPU's PCI switch, or use the GPUs that have one.";
  constexpr const char* kThroughProcessor =
      "The processor forwards their traffic, which often limits its bandwidth.";
  const auto nearest = [&](const char* where) {
    return fmt::format("the nearest NIC, {}, is {}", nic, where);
  };
  switch (meeting) {
    case Meeting::kSwitch:
      return {"distance", Status::kOk, nearest("on its PCI switch")};
    case Meeting::kHostBridge:
      return {"distance", Status::kNote, nearest("on its host bridge"), kThroughProcessor, kFix};
    case Meeting::kPackage:
      return {"distance", Status::kNote, nearest("on another host bridge"), kThroughProcessor,
              kFix};
    case Meeting::kAcrossPackages:
      return {"distance", Status::kWarning, nearest("on another processor package"),
              "Their traffic crosses the link between packages, where it is slow or fails.", kFix};
    default:
      return {"distance", Status::kUnknown, "the topology does not say where it is"};
  }
}

Finding judge_acs(const Files& files, const std::string& bridge, Meeting meeting) {
  const std::optional<bool> redirects = read_acs_redirection(files, bridge);
  if (!redirects) {
    return {"acs", Status::kUnknown, "the bridge's extended configuration cannot be read", "",
            "Run the doctor as root."};
  }
  if (!*redirects) {
    return {"acs", Status::kOk, "the bridge lets a GPU and its NIC talk directly"};
  }
  if (meeting != Meeting::kSwitch) {
    return {"acs", Status::kOk, "it is on, for traffic that must pass the processor anyway"};
  }
  return {"acs", Status::kWarning, "the bridge redirects traffic between a GPU and its NIC",
          "It goes round by the processor, which is slow and can hang.",
          "Turn off ACS in the firmware, or until the next boot with "
          "`setpci -s BRIDGE ECAP_ACS+6.w=0`. That weakens the isolation of devices, which virtual "
          "machines need."};
}

void check_way_to_nic(const Examination& found, const Gpu& gpu, Findings& findings) {
  const Nic* nearest = nullptr;
  Way shortest;
  for (const Nic& nic : found.devices.nics) {
    if (nic.pci.bus_id.empty() ||
        std::none_of(nic.ports.begin(), nic.ports.end(), std::mem_fn(&Port::is_active))) {
      continue;
    }
    const Way way =
        way_between(found.topology.value.value_or(Topology()), gpu.pci.bus_id, nic.pci.bus_id);
    if (nearest == nullptr || std::pair(way.meeting, way.bridges.size()) <
                                  std::pair(shortest.meeting, shortest.bridges.size())) {
      nearest = &nic;
      shortest = way;
    }
  }
  if (nearest == nullptr) {
    return;
  }
  findings.add(judge_distance(shortest.meeting, nearest->name), gpu.pci.bus_id);
  if (shortest.meeting == Meeting::kUnknown && shortest.bridges.empty()) {
    findings.add({"acs", Status::kUnknown, "the bridges on the way to its NIC are not known"},
                 gpu.pci.bus_id);
  }
  for (const std::string& bridge : shortest.bridges) {
    findings.add(judge_acs(found.files, bridge, shortest.meeting), bridge);
  }
}

}  // namespace

void check_bus(const Examination& found, Findings& findings) {
  for (const Gpu& gpu : found.devices.gpus) {
    check_device(gpu.pci, gpu.pci.bus_id, found.devices, findings);
  }
  for (const Nic& nic : found.devices.nics) {
    check_device(nic.pci, nic.name, found.devices, findings);
  }
  for (const Gpu& gpu : found.devices.gpus) {
    check_way_to_nic(found, gpu, findings);
  }
  if (!found.topology.value) {
    findings.add({"topology", Status::kUnknown, found.topology.failure});
  }
}

}  // namespace warpline::doctor
