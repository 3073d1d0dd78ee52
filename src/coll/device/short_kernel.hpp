// The kernels of a short collective, in which each block has one chunk. No block leads, and none
// waits for another of its rank: each reads the SequenceWord, and adds its share to it once it has
// succeeded. So the number changes only when all have.
//
// A block that fails adds its share to the Scratch instead. The first to do so waits until all the
// shares are in one place or the other, and then runs the fallback alone.
#pragma once

#include "coll/device/algorithms/ll_one_shot.hpp"
#include "coll/device/algorithms/two_shot.hpp"
#include "coll/device/fallback.hpp"

namespace wpl {

struct LlCollectiveLaunch : CollectiveLaunch {
  static constexpr KernelId kKernel = KernelId::kLlCollective;
};
struct ShortCollectiveLaunch : CollectiveLaunch {
  static constexpr KernelId kKernel = KernelId::kShortCollective;
};

WPL_ON_GPU on_gpu::Word share_of_sequence(BlockPlace block) {
  return block.index == 0 ? SequenceWord::kOneMore + 1 - block.count : 1;
}

template <class Team>
WPL_OUT_OF_LINE void fail_short(Team team, const CollectiveLaunch& launch, BlockPlace block,
                                SequenceWord sequence, on_gpu::Word started_ns,
                                FallbackReason fallback) {
  using on_gpu::Word;
  Word* const shared = &launch.port.counters->collective_sequence;
  bool is_first = true;
  if (block.count > 1 && team.is_leader()) {
    Word* const failed = &launch.scratch->arrivals;
    if (fallback >= kFirstRankIsLate) {
      Team::store(&launch.plan.own->late_rank, fallback);
    }
    Team::fence_gpu();
    is_first = Team::add(failed, share_of_sequence(block)) == 0;
    while (is_first &&
           Team::load_acquire(failed) + Team::load_acquire(shared) % SequenceWord::kOneMore !=
               SequenceWord::kOneMore) {
      Team::pause();
    }
    if (is_first) {
      Team::store(failed, 0);
      const Word late = Team::swap(&launch.plan.own->late_rank, 0);
      fallback = late != 0 ? static_cast<FallbackReason>(late) : fallback;
    }
  }
  if (!team.all(is_first)) {
    return;
  }
  if (const CollectivePeers peers(launch.plan, launch.port, sequence, 0); !peers.may_begin(team)) {
    peers.decline(team);
  }
  const SequenceWord next = run_by_proxy(team, launch, sequence, started_ns, fallback);
  if (team.is_leader()) {
    Team::store(shared, next.word);
  }
}

/// `exchange` takes the CollectivePeers, and returns a FallbackReason.
template <class Team, class Exchange>
WPL_ON_GPU void run_short(Team team, const CollectiveLaunch& launch, BlockPlace block,
                          Exchange exchange) {
  on_gpu::Word* const shared = &launch.port.counters->collective_sequence;
  const on_gpu::Word loaded = team.is_leader() ? Team::load(shared) : 0;
  CollectivePeers::fetch_directory(team, launch.plan);
  const on_gpu::Word started_ns = Team::now_ns();
  // Another block may change the word at any time, and all this one's threads must agree on it.
  const SequenceWord sequence{team.broadcast(loaded)};
  const CollectivePeers peers(launch.plan, launch.port, sequence, launch.deadline_ns(started_ns));
  FallbackReason fallback = kNeedsProxy;
  if (!WPL_RARELY(!peers.may_begin(team))) {
    if (block.index == 0) {
      peers.announce(team);
    }
    fallback = exchange(peers);
  }
  if (WPL_RARELY(fallback != kNoFallback)) {
    fail_short(team, launch, block, sequence, started_ns, fallback);
  } else {
    // A failure's NaNs follow this share by a round trip to the proxy, which stands in for a fence.
    team.sync();
    if (team.is_leader()) {
      const bool marks = block.index == 0 && !sequence.is_with_peers();
      Team::add_global(shared, share_of_sequence(block) + (marks ? SequenceWord::kWithPeers : 0));
    }
  }
  signal_end_of_waits(team, launch.mark, block);
}

template <class Team>
WPL_ON_GPU void run(Team team, const LlCollectiveLaunch& launch, BlockPlace block) {
  LlOneShot<Team> algorithm(team, launch.plan, launch.port.rank, block);
  run_short(team, launch, block, [&](const CollectivePeers& peers) {
    algorithm.send(peers);
    return algorithm.receive(peers);
  });
}

template <class Team>
WPL_ON_GPU void run(Team team, const ShortCollectiveLaunch& launch, BlockPlace block) {
  run_short(team, launch, block, [&](const CollectivePeers& peers) {
    const on_gpu::Word at = block.index * launch.plan.chunk_bytes;
    unsigned step = 0;
    const FallbackReason fallback = one_shot(team, peers, block.index, at, step);
    return fallback == kNoFallback && launch.plan.two_shot_bytes != 0
               ? second_shot(team, peers, block.index, at, step)
               : fallback;
  });
}

}  // namespace wpl
