// Translates NCCL's variables to Warpline's settings. A WARPLINE_ variable that is set wins.
#pragma once

#include <string>
#include <vector>

#include "config.hpp"
#include "rdma_ports.hpp"

namespace warpline::nccl {

/// What the variables choose among.
struct Devices {
  [[nodiscard]] static Devices of_this_machine();

  std::vector<std::string> interfaces;  ///< Those that are up with an address. Loopback is last.
  std::vector<std::string> rdma_ports;  ///< Each is like "mlx5_0:1".
  std::filesystem::path rdma_folder = kRdmaFolder;
};

/// Returns the `settings` text of a context. NCCL's variables win over the config, as in NCCL.
[[nodiscard]] std::string translate_settings(const Config& config, const Devices& devices);

/// Returns the bound that NCCL_MAX_CTAS sets on an operation's SMs, or else the config's.
[[nodiscard]] std::uint32_t max_sms_of(const Config& config);

}  // namespace warpline::nccl
