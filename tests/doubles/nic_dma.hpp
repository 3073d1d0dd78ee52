// The test NIC's access to memory through keys.
#pragma once

#include "doubles/nic_state.hpp"

namespace suite::nic {

/// What a list of keyed ranges is wanted for.
struct Use {
  const ibv_pd* domain;
  unsigned access;  ///< Zero to read local memory. With a remote flag the keys are rkeys.
  std::uint32_t odp_operation;
};

/// A list of keyed ranges, resolved. Valid while the mutex is held.
class Window {
 public:
  /// Empty if a key does not permit the use. Asking whether the pages of on-demand regions would
  /// fault in is slow, so a long transfer sets `check_pages` for its first step only.
  [[nodiscard]] static std::optional<Window> open(const Nic& nic, std::span<const ibv_sge> list,
                                                  const Use& use, bool check_pages);

  /// Whether any of the first `bytes` are on a GPU.
  [[nodiscard]] bool starts_on_gpu(std::uint64_t bytes) const;
  void read(std::uint64_t offset, std::span<std::byte> to) const;
  void write(std::uint64_t offset, std::span<const std::byte> from) const;

 private:
  struct Run {
    std::span<std::byte> range;
    bool on_gpu;
  };

  [[nodiscard]] std::vector<Run> slice(std::uint64_t offset, std::uint64_t bytes) const;

  std::vector<Run> runs_;
};

}  // namespace suite::nic
