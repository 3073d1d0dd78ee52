#include "rdma_ports.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>

namespace warpline::nccl {
namespace {

std::string first_line_of(const std::filesystem::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

}  // namespace

std::vector<std::string> list_rdma_ports(const std::filesystem::path& folder) {
  using Folder = std::filesystem::directory_iterator;
  std::vector<std::string> names;
  std::error_code absent;
  for (const auto& device : Folder(folder, absent)) {
    for (const auto& port : Folder(device.path() / "ports", absent)) {
      names.push_back(device.path().filename().string() + ":" + port.path().filename().string());
    }
  }
  std::ranges::sort(names);
  return names;
}

std::optional<std::uint16_t> read_partition(const std::filesystem::path& folder,
                                            const std::string& port, int index) {
  constexpr std::uint16_t kPartitionBits = 0x7fff;
  const std::size_t colon = port.rfind(':');
  const std::filesystem::path own =
      folder / port.substr(0, colon) / "ports" / port.substr(colon + 1);
  if (first_line_of(own / "link_layer") != "InfiniBand" ||
      !first_line_of(own / "state").ends_with("ACTIVE")) {
    return std::nullopt;
  }
  const std::string key = first_line_of(own / "pkeys" / std::to_string(index));
  return static_cast<std::uint16_t>(std::strtoul(key.c_str(), nullptr, 16) & kPartitionBits);
}

}  // namespace warpline::nccl
