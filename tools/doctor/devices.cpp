#include "doctor/devices.hpp"

#include <arpa/inet.h>
#include <linux/pci_regs.h>

#include <algorithm>
#include <array>

#include "doctor/text.hpp"

namespace warpline::doctor {
namespace {

constexpr const char* kPciFolder = "sys/bus/pci/devices/";
constexpr const char* kRdmaFolder = "sys/class/infiniband/";

constexpr std::uint64_t kNvidia = 0x10de;
constexpr std::uint64_t kMellanox = 0x15b3;

PciDevice read_pci_device(const Files& files, const std::string& bus_id) {
  const std::string folder = kPciFolder + bus_id;
  PciDevice device;
  device.bus_id = bus_id;
  if (bus_id.empty() || !files.exists(folder)) {
    return device;
  }
  device.driver = files.link_name(folder + "/driver").value_or("");
  device.lanes = to_number(files.line(folder + "/current_link_width"));
  device.most_lanes = to_number(files.line(folder + "/max_link_width"));
  if (files.link_name(folder + "/iommu_group")) {
    device.iommu = files.line(folder + "/iommu_group/type");
  } else if (files.exists("sys/kernel/iommu_groups")) {
    device.iommu = "off";
  }
  return device;
}

/// Each line of `resource` has the first address of one BAR, its last, and flags.
Number read_bar1_bytes(const Files& files, const std::string& bus_id) {
  const std::vector<std::string> words =
      tool::split(files.bytes(kPciFolder + bus_id + "/resource").value_or(""), " \n");
  const Number first = words.size() > 4 ? to_number(words[3], 16) : std::nullopt;
  const Number last = first ? to_number(words[4], 16) : std::nullopt;
  return last > first ? Number(*last - *first + 1) : std::nullopt;
}

void read_nvidia_module(const Files& files, Devices& devices) {
  const std::string line = files.line("proc/driver/nvidia/version", "NVRM version:").value_or("");
  devices.is_nvidia_open = line.find("Open Kernel Module") != std::string::npos;
  for (const std::string& word : tool::split(line, " ")) {
    if (!devices.nvidia_version && to_number(word) && word.find('.') != std::string::npos) {
      devices.nvidia_version = word;
    }
  }
}

/// "ACTIVE" for "4: ACTIVE".
Text without_code(const Text& text) {
  const std::size_t colon = text ? text->find(": ") : std::string::npos;
  return colon != std::string::npos ? Text(text->substr(colon + 2)) : text;
}

/// In the short form. Empty for an unused entry, which is all zeros or a bare link-local prefix.
std::string gid_address(const Text& text) {
  std::array<unsigned char, 16> bytes{};
  std::array<char, INET6_ADDRSTRLEN> shown{};
  if (!text || ::inet_pton(AF_INET6, text->c_str(), bytes.data()) != 1) {
    return "";
  }
  const std::string address = ::inet_ntop(AF_INET6, bytes.data(), shown.data(), shown.size());
  return address == "::" || address == "fe80::" ? "" : address;
}

Port read_port(const Files& files, const std::string& device, const std::string& number) {
  const std::string folder = kRdmaFolder + device + "/ports/" + number;
  Port port{device + ":" + number,
            without_code(files.line(folder + "/state")),
            without_code(files.line(folder + "/phys_state")),
            files.line(folder + "/link_layer"),
            files.line(folder + "/rate"),
            {}};
  for (const std::string& index : files.list(folder + "/gids")) {
    const std::string address = gid_address(files.line(folder + "/gids/" + index));
    if (!address.empty()) {
      port.gids.push_back({to_number(index).value_or(0), address,
                           files.line(folder + "/gid_attrs/types/" + index),
                           files.line(folder + "/gid_attrs/ndevs/" + index)});
    }
  }
  return port;
}

std::optional<bool> find_device_file(const Files& files, const std::string& device) {
  const std::string folder = "sys/class/infiniband_verbs/";
  if (!files.exists("dev")) {
    return std::nullopt;
  }
  const std::vector<std::string> names = files.list(folder);
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    return files.line(folder + name + "/ibdev") == device && files.exists("dev/infiniband/" + name);
  });
}

Nic read_nic(const Files& files, const std::string& name) {
  std::string bus_id;
  for (const std::string& part : tool::split(files.resolved(kRdmaFolder + name + "/device"), "/")) {
    if (part.find(':') != std::string::npos && files.exists(kPciFolder + part)) {
      bus_id = part;  // The earlier ones are bridges.
    }
  }
  Nic nic{name,
          read_pci_device(files, bus_id),
          files.line(kRdmaFolder + name + "/fw_ver"),
          find_device_file(files, name),
          {}};
  for (const std::string& number : files.list(kRdmaFolder + name + "/ports")) {
    nic.ports.push_back(read_port(files, name, number));
  }
  return nic;
}

std::uint32_t little_endian_at(const std::string& bytes, std::size_t at, std::size_t length) {
  std::uint32_t value = 0;
  while (length-- != 0) {
    value = value << 8 | static_cast<unsigned char>(bytes.at(at + length));
  }
  return value;
}

}  // namespace

Devices read_devices(const Files& files) {
  Devices devices;
  read_nvidia_module(files, devices);
  devices.libfabric_nics = files.list("sys/class/cxi/");
  for (const std::string& name : files.list(kRdmaFolder)) {
    if (devices.nics.emplace_back(read_nic(files, name)).is_for_libfabric()) {
      devices.libfabric_nics.push_back(name);
    }
  }
  for (const std::string& bus_id : files.list(kPciFolder)) {
    const Number vendor = to_number(files.line(kPciFolder + bus_id + "/vendor"), 16);
    devices.has_pci_list |= vendor.has_value();
    const std::uint64_t base_class =
        to_number(files.line(kPciFolder + bus_id + "/class"), 16).value_or(0) >> 16;
    if (vendor == kNvidia && base_class == kDisplayClass) {
      devices.gpus.push_back(
          {read_pci_device(files, bus_id),
           files.line("proc/driver/nvidia/gpus/" + bus_id + "/information", "Model:"),
           read_bar1_bytes(files, bus_id)});
    } else if (vendor == kMellanox && base_class == kNetworkClass &&
               std::none_of(devices.nics.begin(), devices.nics.end(),
                            [&](const Nic& nic) { return nic.pci.bus_id == bus_id; })) {
      devices.idle_adapters.push_back(bus_id);
    }
  }
  return devices;
}

std::optional<bool> read_acs_redirection(const Files& files, const std::string& bus_id) {
  // Without CAP_SYS_ADMIN the file ends after 64 bytes.
  const std::string config = files.bytes(kPciFolder + bus_id + "/config").value_or("");
  if (config.size() < PCI_CFG_SPACE_EXP_SIZE) {
    return std::nullopt;
  }
  constexpr std::size_t kLeastEntryBytes = 8;
  std::size_t at = PCI_CFG_SPACE_SIZE;
  for (std::size_t steps = 0; steps < config.size() / kLeastEntryBytes; ++steps) {
    const std::uint32_t header = little_endian_at(config, at, 4);
    if (PCI_EXT_CAP_ID(header) == PCI_EXT_CAP_ID_ACS && at + kLeastEntryBytes <= config.size()) {
      return (little_endian_at(config, at + PCI_ACS_CTRL, 2) & (PCI_ACS_RR | PCI_ACS_CR)) != 0;
    }
    at = PCI_EXT_CAP_NEXT(header);
    if (at < PCI_CFG_SPACE_SIZE) {
      return false;
    }
  }
  return std::nullopt;  // The list runs in a circle.
}

}  // namespace warpline::doctor
