// The lines that NCCL_DEBUG asks for. They go to NCCL_DEBUG_FILE, or else to stdout.
#pragma once

#include <string_view>

namespace warpline::nccl {

enum class Level { kNone, kVersion, kWarn, kInfo };

/// The first call of these three reads the variables.
[[nodiscard]] Level log_level() noexcept;
void log(Level level, std::string_view text) noexcept;

/// Says which library this is, once in a process.
void log_version();

/// Has the next call read the variables again.
void reset_log() noexcept;

}  // namespace warpline::nccl
