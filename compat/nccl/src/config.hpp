// Reads NCCL's config structs, which have the size of the release that a program was built for.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>

#include "error.hpp"

namespace warpline::nccl {

/// Copies the members that both releases have, and leaves the others at their defaults.
template <class Struct>
[[nodiscard]] Struct read_by_size(const Struct& given, const char* initializer) {
  if (given.header.magic != StructHeader::kMagic || given.header.size < sizeof(StructHeader)) {
    fail(ncclInvalidArgument, "the struct was not initialized with ", initializer);
  }
  Struct known;
  std::memcpy(&known, &given, std::min(given.header.size, sizeof known));
  return known;
}

/// What a comm takes from an ncclConfig_t. The other members tune what only NCCL has.
struct Config {
  /// NULL gives the defaults.
  [[nodiscard]] static Config read(const ncclConfig_t* given);

  bool is_blocking = true;
  std::uint32_t max_sms = 0;  ///< It is 0 for no bound.
  std::optional<int> traffic_class;
  std::string network;
  std::string name;
};

/// Returns a collective's own bound on its SMs, or 0. Refuses what the library cannot honour.
[[nodiscard]] std::uint32_t read_max_sms(const ncclCollConfig_t& given);

}  // namespace warpline::nccl
