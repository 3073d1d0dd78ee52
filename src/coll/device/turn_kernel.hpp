// A kernel of one block that goes before or after a collective's, where the collective may not
// simply begin.
//
// Two collectives of one port must not run at once. The host orders them where it can. On a port
// where it cannot order all, each collective's kernel comes between a kTake and a kGiveBack. Those
// hold a ticket lock among themselves. They also lock the SequenceWord, which keeps out the kernels
// that were enqueued or captured while the host could still order all.
#pragma once

#include "coll/device/late_peers.hpp"

namespace wpl {

struct TurnLaunch {
  static constexpr KernelId kKernel = KernelId::kCollectiveTurn;

  enum class Mode { kTake, kGiveBack, kAwaitMapping, kAwaitLaunches, kAwaitLatePeers };

  LaunchCounter mark;
  Mode mode;
  on_gpu::PortHandle port;
  StartWait wait;  ///< For the last three modes.
};

/// For one thread.
template <class Team>
WPL_ON_GPU void take_turn(on_gpu::PortCounters* counters) {
  const on_gpu::Word ticket = Team::add(&counters->turns_begun, 1);
  while (Team::load_acquire(&counters->turns_ended) != ticket) {
    Team::pause();
  }
  on_gpu::Word* const shared = &counters->collective_sequence;
  for (;; Team::pause()) {
    const on_gpu::Word word = Team::load_acquire(shared);
    if (word % SequenceWord::kPerNumber == 0 &&
        Team::compare_swap(shared, word, word | SequenceWord::kLocked) == word) {
      return;
    }
  }
}

/// For one thread.
template <class Team>
WPL_ON_GPU void give_turn_back(on_gpu::PortCounters* counters) {
  Team::add(&counters->collective_sequence, on_gpu::Word{0} - SequenceWord::kLocked);
  Team::fence_gpu();  // The acquire is in take_turn.
  Team::add(&counters->turns_ended, 1);
}

template <class Team>
WPL_ON_GPU void run(Team team, const TurnLaunch& launch, BlockPlace /*block*/) {
  if (launch.mode == TurnLaunch::Mode::kAwaitMapping) {
    await_mapping(team, launch.port, launch.wait);
  } else if (launch.mode == TurnLaunch::Mode::kAwaitLaunches) {
    await_launches(team, launch.port, launch.wait);
  } else if (launch.mode == TurnLaunch::Mode::kAwaitLatePeers) {
    await_late_peers(team, launch.port, launch.wait);
  } else if (team.is_leader()) {
    launch.mode == TurnLaunch::Mode::kTake ? take_turn<Team>(launch.port.counters)
                                           : give_turn_back<Team>(launch.port.counters);
  }
}

}  // namespace wpl
