// The kernels of a short collective, in which each block has one lane, of one chunk. No block
// leads: each reads the SequenceWord, and adds its share to it once it has succeeded. So the number
// changes only when all have.
//
// A block that fails adds its share to the Scratch instead. The first to do so waits until all the
// shares are in one place or the other, and then runs the fallback alone.
//
// If the first block has waited long, it sets an alarm in the Scratch. Each block that is in the
// same wait then marks its lane there and exits, and the first takes the lane over.
#pragma once

#include "coll/device/algorithms/ll_one_pass.hpp"
#include "coll/device/algorithms/two_shot.hpp"
#include "coll/device/fallback.hpp"

namespace wpl {

struct LlCollectiveLaunch : CollectiveLaunch {
  static constexpr KernelId kKernel = KernelId::kLlCollective;
};
struct ShortCollectiveLaunch : CollectiveLaunch {
  static constexpr KernelId kKernel = KernelId::kShortCollective;
};

/// One block runs all the lanes of a short collective in a fiftieth of this time, so the others
/// make room far sooner than after kMakeRoomNs.
inline constexpr on_gpu::Word kShortMakeRoomNs = 10 * 1000 * 1000;

/// A lane sends before the signatures have agreed, and finishes afterwards.
struct LlLane {
  template <class Team>
  static WPL_ON_GPU void send(Team team, const CollectivePeers& peers, BlockPlace lane) {
    LlOneShot<Team>(team, peers, lane).send();
  }
  template <class Team>
  static WPL_ON_GPU FallbackReason finish(Team team, const CollectivePeers& peers, BlockPlace lane,
                                          Alarm alarm) {
    const FallbackReason fallback = peers.await_signatures(team, alarm);
    return fallback == kNoFallback ? LlOneShot<Team>(team, peers, lane).receive() : fallback;
  }
};
struct ChunkLane {
  template <class Team>
  static WPL_ON_GPU void send(Team team, const CollectivePeers& peers, BlockPlace lane) {
    send_one_shot(team, peers, lane.index, lane.index * peers.plan().chunk_bytes, 1);
  }
  template <class Team>
  static WPL_ON_GPU FallbackReason finish(Team team, const CollectivePeers& peers, BlockPlace lane,
                                          Alarm alarm) {
    const on_gpu::Word at = lane.index * peers.plan().chunk_bytes;
    const FallbackReason fallback = receive_one_shot(team, peers, lane.index, at, 1, [&] {
      return peers.await_first_step(team, lane.index, alarm);
    });
    return fallback == kNoFallback && peers.plan().is_two_shot()
               ? second_shot(team, peers, lane.index, at, 2)
               : fallback;
  }
};

WPL_ON_GPU on_gpu::Word share_of_sequence(BlockPlace block) {
  return block.index == 0 ? SequenceWord::kOneMore + 1 - block.count : 1;
}

/// One block's part in a short collective.
template <class Lane, class Team>
class ShortBlock {
  using Word = on_gpu::Word;

 public:
  WPL_ON_GPU ShortBlock(Team team, const CollectiveLaunch& launch, BlockPlace block)
      : team_(team), launch_(launch), block_(block) {
    const Word loaded = fetch_sequence(team, launch);
    CollectivePeers::fetch_directory(team, launch.plan);
    started_ns_ = Team::now_ns();
    // Another block may change the word at any time, and all this one's threads must agree on it.
    sequence_.word = team.broadcast(loaded);
  }

  WPL_ON_GPU void run() const {
    const CollectivePeers all = peers();
    if (WPL_RARELY(sequence_.is_locked() || !all.may_begin(team_))) {
      return begin_unusually(*this);
    }
    exchange(all);
  }

 private:
  /// The values of the alarm, which name the wait that it ends.
  enum Wait : Word { kForSignatures = 1, kForTurn };

  [[nodiscard]] WPL_ON_GPU Word* shared() const {
    return &launch_.port.counters->collective_sequence;
  }
  [[nodiscard]] WPL_ON_GPU CollectivePeers peers() const {
    return {launch_.plan, launch_.port, sequence_, launch_.deadline_ns(started_ns_)};
  }

  /// The bit of every 64th lane says that no more of its word's may leave, so that lane never does.
  [[nodiscard]] WPL_ON_GPU Alarm alarm(Wait wait) const {
    return {block_.index % 64 != 0 ? &launch_.scratch->abort_status : nullptr, wait,
            block_.index == 0 && block_.count > 1 ? started_ns_ + kShortMakeRoomNs : 0};
  }

  /// For the leader: the sum of the shares that have succeeded or failed.
  [[nodiscard]] WPL_ON_GPU Word ended_shares() const {
    return Team::load_acquire(&launch_.scratch->arrivals) +
           Team::load_acquire(shared()) % SequenceWord::kOneMore;
  }

  WPL_ON_GPU void exchange(const CollectivePeers& all) const {
    if (block_.index == 0) {
      all.announce(team_);
    }
    Lane::send(team_, all, block_);
    const FallbackReason fallback = Lane::finish(team_, all, block_, alarm(kForSignatures));
    WPL_RARELY(fallback != kNoFallback) ? end_unusually(*this, fallback)
                                        : succeed(share_of_sequence(block_));
  }

  static WPL_OUT_OF_LINE void begin_unusually(ShortBlock self) {
    if (!try_await_turn(self.team_, self.launch_, self.sequence_, self.alarm(kForTurn))) {
      if (self.block_.index == 0) {
        return take_over(self, kForTurn);
      }
      if (self.try_leave()) {
        return;
      }
      static_cast<void>(try_await_turn(self.team_, self.launch_, self.sequence_, {}));
    }
    const CollectivePeers all = self.peers();
    all.may_begin(self.team_) ? self.exchange(all) : end_unusually(self, kNeedsProxy);
  }

  static WPL_OUT_OF_LINE void end_unusually(ShortBlock self, FallbackReason fallback) {
    if (fallback == kMakesRoom) {
      if (self.block_.index == 0) {
        return take_over(self, kForSignatures);
      }
      if (self.try_leave()) {
        return;
      }
      fallback = finish_lane(self, self.block_.index);
    }
    end(self, share_of_sequence(self.block_), fallback);
  }

  static WPL_OUT_OF_LINE FallbackReason finish_lane(ShortBlock self, unsigned lane) {
    self.team_.sync();
    return Lane::finish(self.team_, self.peers(), {lane, self.block_.count}, {});
  }

  /// Marks a lane, and returns the marks that its word had.
  [[nodiscard]] WPL_ON_GPU Word mark(unsigned lane) const {
    static_assert(Workspace::kMostBlocks <= 8 * sizeof(on_gpu::Scratch::plan));
    Word* const marks = &launch_.scratch->plan[lane / 64];
    return team_.broadcast(team_.is_leader() ? Team::set_own_bits(marks, Word{1} << lane % 64) : 0);
  }
  [[nodiscard]] WPL_ON_GPU bool try_leave() const { return mark(block_.index) % 2 == 0; }

  /// Runs the first block's lane and those that others leave, in their order, as a peer with few
  /// blocks does.
  static WPL_OUT_OF_LINE void take_over(ShortBlock self, Wait wait) {
    const Team team = self.team_;
    on_gpu::Scratch* const scratch = self.launch_.scratch;
    if (team.is_leader()) {
      Team::store(&scratch->abort_status, wait);
    }
    static_cast<void>(try_await_turn(team, self.launch_, self.sequence_, {}));
    const CollectivePeers all = self.peers();
    FallbackReason fallback = wait == kForSignatures ? all.await_signatures(team)
                              : all.may_begin(team)  ? kNoFallback
                                                     : kNeedsProxy;
    if (wait == kForTurn && fallback == kNoFallback) {
      all.announce(team);
    }
    const Word low_lanes = self.mark(0) | 1;
    const Word high_lanes = self.mark(64);
    const auto is_left = [&](unsigned lane) {
      return ((lane < 64 ? low_lanes : high_lanes) >> lane % 64) % 2;
    };
    WPL_ROLLED
    for (unsigned lane = 0; lane < self.block_.count; ++lane) {
      if (is_left(lane) != 0 && wait == kForTurn && fallback == kNoFallback) {
        Lane::send(team, all, {lane, self.block_.count});
      }
    }
    Word share = share_of_sequence(self.block_) - 1;
    WPL_ROLLED
    for (unsigned lane = 0; lane < self.block_.count; ++lane) {
      share += is_left(lane);
      fallback = is_left(lane) != 0 && fallback == kNoFallback ? finish_lane(self, lane) : fallback;
    }
    if (team.is_leader()) {
      while (share + self.ended_shares() != SequenceWord::kOneMore) {
        Team::pause();
      }
      Team::store(&scratch->abort_status, 0);
      Team::store(&scratch->plan[0], 0);
      Team::store(&scratch->plan[1], 0);
    }
    end(self, share, fallback);
  }

  static WPL_OUT_OF_LINE void end(ShortBlock self, Word share, FallbackReason fallback) {
    fallback == kNoFallback ? self.succeed(share) : self.fail(share, fallback);
  }

  WPL_ON_GPU void succeed(Word share) const {
    // A failure's NaNs follow this share by a round trip to the proxy, which stands in for a fence.
    team_.sync();
    if (team_.is_leader()) {
      const bool marks = block_.index == 0 && !sequence_.is_with_peers();
      Team::add_global(shared(), share + (marks ? SequenceWord::kWithPeers : 0));
    }
  }

  WPL_ON_GPU void fail(Word share, FallbackReason fallback) const {
    bool is_first = true;
    if (block_.count > 1 && team_.is_leader()) {
      Word* const failed = &launch_.scratch->arrivals;
      if (fallback >= kFirstRankIsLate) {
        Team::store(&launch_.plan.own->late_rank, fallback);
      }
      Team::fence_gpu();
      is_first = Team::add(failed, share) == 0;
      while (is_first && ended_shares() != SequenceWord::kOneMore) {
        Team::pause();
      }
      if (is_first) {
        Team::store(failed, 0);
        const Word late = Team::swap(&launch_.plan.own->late_rank, 0);
        fallback = late != 0 ? static_cast<FallbackReason>(late) : fallback;
      }
    }
    if (!team_.all(is_first)) {
      return;
    }
    if (const CollectivePeers all = peers(); !all.may_begin(team_)) {
      all.decline(team_);
    }
    const SequenceWord next = run_by_proxy(team_, launch_, sequence_, started_ns_, fallback);
    if (team_.is_leader()) {
      Team::store(shared(), next.word);
    }
  }

  const Team team_;
  const CollectiveLaunch& launch_;
  const BlockPlace block_;
  Word started_ns_;
  SequenceWord sequence_{};
};

template <class Team, class... Pairs>
WPL_ON_GPU bool try_ll_pairs(Team team, const CollectiveLaunch& launch, BlockPlace block,
                             on_gpu::Word loaded_sequence, Pairs... pairs) {
  CollectivePeers::fetch_directory(team, launch.plan);
  const SequenceWord sequence{team.broadcast(loaded_sequence)};
  const CollectivePeers peers(launch.plan, launch.port, sequence, 0);
  if (WPL_RARELY(sequence.is_locked() || !sequence.is_with_peers() || !peers.may_begin(team))) {
    return false;
  }
  if (block.index == 0) {
    peers.announce(team);
  }
  if (WPL_RARELY(!try_exchange_pairs(team, peers, pairs...))) {
    return false;
  }
  team.sync();  // ShortBlock::succeed says why.
  if (team.is_leader()) {
    Team::add_global(&launch.port.counters->collective_sequence, share_of_sequence(block));
  }
  return true;
}

/// A thread has one pair, and one more for each of `kLaps`.
template <int kRanks, unsigned... kLaps, class Team>
WPL_ON_GPU bool try_ll_one_pass(Team team, const CollectiveLaunch& launch, BlockPlace block) {
  const on_gpu::Word loaded = fetch_sequence(team, launch);
  const auto pairs_of = [&](unsigned lap) {
    return LlOnePass<Team, kRanks>(team, launch.plan, launch.port.rank,
                                   lap * block.count + block.index);
  };
  return try_ll_pairs(team, launch, block, loaded, pairs_of(0), pairs_of(kLaps)...);
}

template <class Team>
WPL_OUT_OF_LINE void run_ll_one_shot(Team team, const CollectiveLaunch& launch, BlockPlace block) {
  ShortBlock<LlLane, Team>(team, launch, block).run();
}

template <class Team>
WPL_ON_GPU void run(Team team, const LlCollectiveLaunch& launch, BlockPlace block) {
  const int size = launch.port.size;
  const unsigned threads = block.count * team.threads();
  const bool is_done = suits_one_pass(launch.plan, threads)
                           ? (size == 2   ? try_ll_one_pass<2>(team, launch, block)
                              : size <= 4 ? try_ll_one_pass<4>(team, launch, block)
                                          : size <= 8 && try_ll_one_pass<8>(team, launch, block))
                           : size == 2 && suits_one_pass(launch.plan, 2 * threads) &&
                                 try_ll_one_pass<2, 1>(team, launch, block);
  if (WPL_RARELY(!is_done)) {
    run_ll_one_shot(team, launch, block);
  }
  fence_for_host(team, launch);
  signal_completion(team, launch.mark, block);
}

template <class Team>
WPL_ON_GPU void run(Team team, const ShortCollectiveLaunch& launch, BlockPlace block) {
  ShortBlock<ChunkLane, Team>(team, launch, block).run();
  fence_for_host(team, launch);
  signal_completion(team, launch.mark, block);
}

}  // namespace wpl
