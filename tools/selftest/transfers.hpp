// The transfers that the host starts.
#pragma once

#include <span>

#include "selftest/trial.hpp"

namespace warpline::selftest {

/// The name of the one that shows whether process_vm_readv works.
inline constexpr const char* kDirectMessage = "message, 3 MiB, direct";

std::span<const Transfer> host_started_transfers();

}  // namespace warpline::selftest
