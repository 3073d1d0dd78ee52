// Chooses which RDMA ports to try, so that few packets sort all of them into networks.
#pragma once

#include <functional>
#include <span>

#include "core/wireup/port_map.hpp"

namespace wpl {

/// Calls `run` for each round of trials, up to four, and `run` must note their outcomes in `map`.
///
/// It begins with the ports that are nearest their ranks. The first round tries each rail along its
/// length, and the second tries the networks that result against each other. If the nearest ports
/// then share no network, as on a rail-only fabric, the two rounds are repeated with all ports.
void plan_trials(const PortMap& map, const std::function<void(std::span<const PortTrial>)>& run);

}  // namespace wpl
