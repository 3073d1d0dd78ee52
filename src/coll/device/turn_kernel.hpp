// Two collectives of one port must not run at once. The host orders them where it can. On a port
// where it cannot order all, each collective's kernel comes between two of these, which take and
// give back a ticket lock.
#pragma once

#include "accel/kernel.hpp"

namespace wpl {

struct TurnLaunch {
  static constexpr KernelId kKernel = KernelId::kCollectiveTurn;

  LaunchCounter mark;
  on_gpu::PortCounters* counters;
  bool takes;
};

template <class Team>
WPL_ON_GPU void run(Team team, const TurnLaunch& launch, BlockPlace /*block*/) {
  if (!team.is_leader()) {
    return;
  }
  if (!launch.takes) {
    Team::add(&launch.counters->turns_ended, 1);
    return;
  }
  const on_gpu::Word ticket = Team::add(&launch.counters->turns_begun, 1);
  while (Team::load_acquire(&launch.counters->turns_ended) != ticket) {
    Team::pause();
  }
}

}  // namespace wpl
