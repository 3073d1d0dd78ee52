// What sysfs says of the machine's RDMA ports. A port's name is like "mlx5_0:1", and `folder` has a
// folder for each device.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace warpline::nccl {

inline constexpr const char* kRdmaFolder = "/sys/class/infiniband";

/// Returns the names in sorted order.
[[nodiscard]] std::vector<std::string> list_rdma_ports(const std::filesystem::path& folder);

/// Returns the partition that an entry of the port's P_Key table names, which is the key without
/// its membership bit. That is 0 if the entry is empty or absent. It returns nothing for a port
/// that is not an active one of InfiniBand's, since the others have no partitions.
[[nodiscard]] std::optional<std::uint16_t> read_partition(const std::filesystem::path& folder,
                                                          const std::string& port, int index);

}  // namespace warpline::nccl
