// Which PCI devices are near a GPU or the calling thread.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/log.hpp"

namespace wpl {

struct PciDevice {
  std::string bus_id;  ///< Empty if unknown.
  int speed = 0;       ///< In any unit.
};

/// The bus id ("0000:3b:00.0") of the PCI device that a sysfs path leads to or into, else empty.
[[nodiscard]] std::string pci_bus_id_at(const std::string& sysfs_path);

/// The indices of the devices nearest the GPU or, if that is empty or unknown, the processors that
/// the calling thread may run on. Of equally near devices the faster win. Those that tie are all
/// returned, and neighbouring GPUs or ranks get a different one first. A device that sysfs does not
/// show is the farthest.
[[nodiscard]] std::vector<std::size_t> choose_nearest(std::string_view gpu_bus_id,
                                                      std::span<const PciDevice> devices,
                                                      const Log& log);

/// Makes choose_nearest read the folder `root`, whose name must last, in place of /sys; null
/// restores that. It is not exported: it is the seam for the tests' machine.
void substitute_sysfs(const char* root);

}  // namespace wpl
