// The GPUs and RDMA devices, as the kernel's files show them.
#pragma once

#include <string>
#include <vector>

#include "doctor/files.hpp"

namespace warpline::doctor {

// PCI's base classes.
inline constexpr std::uint64_t kNetworkClass = 0x02;
inline constexpr std::uint64_t kDisplayClass = 0x03;

struct PciDevice {
  std::string bus_id;  ///< Empty for a device that is on no PCI bus, such as Soft-RoCE.
  Text driver;         ///< Empty text if it has none.
  Number lanes;
  Number most_lanes;
  Text iommu;  ///< "off", or the type of its group, such as "identity" or "DMA-FQ".
};

struct Gpu {
  PciDevice pci;
  Text name;
  Number bar1_bytes;
};

struct Gid {
  std::uint64_t index = 0;
  std::string address;
  Text type;  ///< "IB/RoCE v1" or "RoCE v2".
  Text interface;
};

struct Port {
  [[nodiscard]] bool is_active() const { return state == "ACTIVE"; }

  std::string name;  ///< "mlx5_0:1".
  Text state;
  Text physical_state;
  Text link_layer;
  Text rate;
  std::vector<Gid> gids;  ///< Those that are in use.
};

struct Nic {
  /// EFA or Omni-Path.
  [[nodiscard]] bool is_for_libfabric() const {
    return pci.driver == "efa" || pci.driver == "hfi1";
  }

  std::string name;
  PciDevice pci;
  Text firmware;
  std::optional<bool> has_device_file;
  std::vector<Port> ports;
};

struct Devices {
  bool has_pci_list = false;  ///< A sandbox may hide it.
  Text nvidia_version;        ///< Of the kernel module,
  bool is_nvidia_open = false;
  std::vector<Gpu> gpus;
  std::vector<Nic> nics;
  std::vector<std::string> libfabric_nics;  ///< Some of those, and Slingshot's.
  std::vector<std::string> idle_adapters;   ///< Mellanox adapters that have no RDMA device.
};

Devices read_devices(const Files& files);

/// Whether a bridge sends traffic between its peers up to the processor.
std::optional<bool> read_acs_redirection(const Files& files, const std::string& bus_id);

}  // namespace warpline::doctor
