#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/deadline.hpp"
#include "base/log.hpp"
#include "base/parse.hpp"

namespace wpl {

/// The bits of a set of transports, which ranks exchange at start-up.
enum Transport : std::uint32_t { kShm = 1, kCudaIpc = 2, kTcp = 4, kVerbs = 8, kOfi = 16 };

enum class Rendezvous { kAuto, kGet, kPut };

enum class Mlx5 { kOff, kOn, kCpuDoorbell };

/// The least limit leaves room for the longest RTS, and for several eager messages beside it.
inline constexpr std::uint64_t kLeastUnexpectedLimitBytes = 256 * 1024;

/// The values of the WARPLINE_* settings. The defaults are in setting_table().
struct Settings {
  /// Returns the most SMs for an operation whose own `max_sms` is `option`, which may be 0.
  [[nodiscard]] std::uint32_t sms_for(std::uint32_t option) const noexcept {
    return option != 0 ? option : max_sms != 0 ? max_sms : UINT32_MAX;
  }

  std::uint32_t transports{};  ///< A set of Transport.
  std::vector<std::string> interfaces;
  PortRange ports;
  std::vector<std::string> nics;  ///< Empty for any.
  std::string ofi_provider;       ///< Empty for the best.
  std::optional<std::uint8_t> gid_index;
  std::optional<std::uint16_t> partition;  ///< A P_Key without its membership bit.
  std::uint8_t service_level{};
  std::uint8_t traffic_class{};
  Rendezvous rendezvous{};
  Mlx5 mlx5{};
  Duration network_timeout{};
  std::uint64_t eager_limit_bytes{};
  std::uint64_t unexpected_limit_bytes{};
  Switch single_copy{};
  bool strict{};
  std::uint64_t gdrcopy_write_limit_bytes{};
  std::uint64_t gdrcopy_read_limit_bytes{};
  Switch burst{};
  Duration spin{};
  Duration timeout{};
  Duration start_timeout{};
  Duration nccl_abort_timeout{};
  std::uint64_t ipc_cache_mappings{};
  std::uint64_t ipc_cache_bytes{};
  Duration ipc_cache_time{};
  bool graph_order{};
  std::uint32_t max_sms{};  ///< 0 for no bound.
  LogLevel log{};

  /// Each value as it was written, in the order of setting_table().
  std::vector<std::string> texts;

  /// What was odd but not wrong, such as a misspelt variable.
  std::vector<std::string> warnings;
};

/// One row of the table of settings. Its texts are literals, so they end with a NUL.
struct Setting {
  /// "WARPLINE_EAGER_LIMIT".
  [[nodiscard]] std::string variable() const;

  std::string_view name;  ///< In lower case, without "warpline_".
  std::string_view default_value;
  std::string_view meaning;
  void (*apply)(Settings&, std::string_view value);
  Duration Settings::*time = nullptr;  ///< Where its value is kept, if that is a time.
};

[[nodiscard]] std::span<const Setting> setting_table();

/// Applies the defaults, the NAME=VALUE list `environment`, and then `overrides` ("a = 1; b = 2").
[[nodiscard]] Settings read_settings(const char* const* environment, std::string_view overrides);

}  // namespace wpl
