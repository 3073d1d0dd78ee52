// The kernel of a long collective, of an all-to-all-v, of one that has fewer blocks than lanes, and
// of one that cannot use the workspaces. The first block to start leads: it checks the signatures,
// and releases its Decision to the other blocks, which poll for it. If the workspaces can be used,
// the blocks run the lanes, and the last to finish takes the lead. On a fallback, those that are
// still running help with the host's work.
#pragma once

#include "coll/device/algorithms/all_to_all_v.hpp"
#include "coll/device/algorithms/pipelined.hpp"
#include "coll/device/algorithms/zero_copy.hpp"
#include "coll/device/fallback.hpp"

namespace wpl {

/// One block's control flow: the signature check, then the workspaces or the fallback.
class PipelinedKernel {
  using Word = on_gpu::Word;

 public:
  // Blocks take their lanes in the order in which they start, and another whenever they have
  // finished one. So the lowest unfinished lane has a running block on every rank, however few find
  // an SM.
  template <class Team>
  WPL_ON_GPU PipelinedKernel(Team team, const CollectiveLaunch& launch, BlockPlace block)
      : launch_(launch),
        block_(block),
        started_ns_(Team::now_ns()),
        first_lane_(block.count == 1 ? 0 : take_lane(team)),
        leads_(first_lane_ == 0) {}

  template <class Team>
  WPL_ON_GPU void run(Team team) {
    FallbackReason fallback = leads_ ? decide(team) : await_decision(team);
    bool has_reported = block_.count == 1;
    if (fallback == kNoFallback) {
      WPL_ROLLED
      for (unsigned lane = first_lane_; lane < launch_.plan.lanes && fallback == kNoFallback;
           lane = is_alone_ || block_.count == 1 ? lane + 1 : take_lane(team)) {
        fallback = is_listed() ? all_to_all_v(team, peers(), lane)
                   : has_parts() && block_parts<Team>().is_zero_copy != 0
                       ? zero_copy(team, peers(), lane)
                       : pipelined(team, peers(), lane);
      }
      if (!has_reported && !is_alone_) {
        fallback = combine(team, fallback);
        has_reported = true;
      }
    }
    SequenceWord next{(sequence_.word | SequenceWord::kWithPeers | SequenceWord::kBegun) +
                      SequenceWord::kOneMore};
    if (fallback != kNoFallback && leads_) {
      next = run_by_proxy(team, launch_, sequence_, started_ns_, fallback);
    } else if (fallback != kNoFallback) {
      help_proxy(team, launch_, started_ns_);
    }
    if (team.is_leader() && !has_reported) {
      if (leads_) {
        Team::store(&launch_.scratch->abort_status, kOver);
      }
      report<Team>(false);
    }
    if (team.is_leader() && leads_) {
      Team::store(&launch_.port.counters->collective_sequence, next.word);
    }
    fence_for_host(team, launch_);
    signal_completion(team, launch_.mark, block_);
  }

 private:
  /// What the leading block tells the others, in Scratch::abort_status. The collective's
  /// SequenceWord is added to kByWorkspace.
  enum Decision : Word { kNone, kOver, kByProxy, kByWorkspace };

  [[nodiscard]] WPL_ON_GPU bool is_listed() const {
    return launch_.plan.lists.input_counts != nullptr;
  }
  [[nodiscard]] WPL_ON_GPU bool has_parts() const {
    return is_listed() || launch_.plan.input_place.window != nullptr;
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU unsigned take_lane(Team team) const {
    return static_cast<unsigned>(
        team.broadcast(team.is_leader() ? Team::add(&launch_.scratch->arrivals, 1) : 0));
  }

  [[nodiscard]] WPL_ON_GPU CollectivePeers peers() const {
    return {launch_.plan, launch_.port, sequence_, launch_.deadline_ns(started_ns_)};
  }

  [[nodiscard]] WPL_ON_GPU Alarm alarm() const {
    return {nullptr, 0, block_.count > 1 && !is_alone_ ? started_ns_ + kMakeRoomNs : 0};
  }
  template <class Team>
  WPL_ON_GPU void go_on_alone(Team team) {
    is_alone_ = true;
    if (team.is_leader()) {
      Team::store(&launch_.scratch->abort_status, kOver);
    }
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU FallbackReason decide(Team team) {
    const Word loaded = fetch_sequence(team, launch_);
    CollectivePeers::fetch_directory(team, launch_.plan);
    sequence_.word = team.broadcast(loaded);
    Word* const decision = block_.count > 1 ? &launch_.scratch->abort_status : nullptr;
    while (!try_await_turn(team, launch_, sequence_, alarm())) {
      go_on_alone(team);
    }
    FallbackReason fallback = kNeedsProxy;
    const bool may_begin = peers().may_begin(team);
    const bool has_told =
        may_begin && has_parts() &&
        (is_listed() ? try_tell_counts(team, peers()) : try_offer_zero_copy(team, peers()));
    if (may_begin && (has_told || !is_listed())) {
      peers().announce(team);
      fallback = peers().await_signatures(team, alarm());
    } else {
      peers().decline(team);
    }
    if (fallback == kMakesRoom) {
      go_on_alone(team);
      fallback = peers().await_signatures(team);
    }
    if (fallback == kNoFallback && has_parts()) {
      fallback = is_listed() ? hear_counts(team, peers()) : hear_offers(team, peers(), has_told);
      copy_parts(team, &launch_.plan.own->parts, /*publishes*/ true);
    }
    if (decision != nullptr && team.is_leader()) {
      Team::fence_gpu();  // The acquire is in await_decision.
      const Word way = fallback == kNoFallback ? kByWorkspace + sequence_.word : Word{kByProxy};
      Team::store(decision, is_alone_ ? Word{kOver} : way);
    }
    return fallback;
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU FallbackReason await_decision(Team team) {
    Word decision = kNone;
    WPL_ROLLED
    while (team.is_leader() &&
           (decision = Team::load_acquire(&launch_.scratch->abort_status)) == kNone) {
      Team::pause();
    }
    if ((decision = team.broadcast(decision)) < kByWorkspace) {
      return kNeedsProxy;
    }
    sequence_.word = decision - kByWorkspace;
    CollectivePeers::fetch_directory(team, launch_.plan);
    has_parts() ? copy_parts(team, &launch_.plan.own->parts, /*publishes*/ false) : team.sync();
    return kNoFallback;
  }

  /// Copies the block's Parts to the workspace, or from it.
  template <class Team>
  static WPL_ON_GPU void copy_parts(Team team, Workspace::Parts* parts, bool publishes) {
    auto* const own = reinterpret_cast<Word*>(&block_parts<Team>());
    auto* const common = reinterpret_cast<Word*>(parts);
    team.sync();
    WPL_ROLLED
    for (unsigned i = team.thread(); i < sizeof *parts / sizeof(Word); i += team.threads()) {
      publishes ? Team::store(common + i, own[i]) : void(own[i] = Team::load(common + i));
    }
    team.sync();
  }

  /// Counts a block as finished, for its leader. The last block leaves the scratch at zero.
  template <class Team>
  WPL_ON_GPU on_gpu::BarrierResult report(bool has_failed) const {
    on_gpu::Scratch* const scratch = launch_.scratch;
    const on_gpu::BarrierResult arrival =
        on_gpu::arrive<Team>({block_.index, block_.count, &scratch->reports}, has_failed);
    if (arrival != on_gpu::kEarly) {
      Team::store(&scratch->abort_status, kNone);
      Team::store(&scratch->arrivals, 0);
    }
    return arrival;
  }

  /// Makes the last block to finish the leading one. That block returns a reason if any block had
  /// one, and prefers a late rank. The others return kNoFallback.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU FallbackReason combine(Team team, FallbackReason own) {
    Word* const late_rank = &launch_.plan.own->late_rank;
    if (team.is_leader() && own >= kFirstRankIsLate) {
      Team::store(late_rank, own);
    }
    team.sync();
    const Word arrival =
        team.broadcast(team.is_leader() ? report<Team>(own != kNoFallback) : on_gpu::kEarly);
    leads_ = arrival != on_gpu::kEarly;
    if (arrival != on_gpu::kLastAfterFailure) {
      return kNoFallback;
    }
    const Word late = team.broadcast(team.is_leader() ? Team::swap(late_rank, 0) : 0);
    return late != 0 ? static_cast<FallbackReason>(late) : kNeedsProxy;
  }

  /// Does the host's copies and reductions, until the leading block has its answer.
  template <class Team>
  static WPL_OUT_OF_LINE void help_proxy(Team team, const CollectiveLaunch& launch, Word busy_ns) {
    for (bool stays = true; stays; Team::pause()) {
      if ((launch.queue.control != nullptr && try_reduce(team, launch.queue)) ||
          on_gpu::try_do_job(team, launch.port.job_queue)) {
        busy_ns = Team::now_ns();
      } else {
        stays = team.all(!team.is_leader() || (Team::load(&launch.scratch->abort_status) != kOver &&
                                               Team::now_ns() - busy_ns < kMakeRoomNs));
      }
    }
  }

  const CollectiveLaunch& launch_;
  const BlockPlace block_;
  const Word started_ns_;
  const unsigned first_lane_;
  bool leads_;
  bool is_alone_ = false;  ///< The other blocks may have exited, so this one does their chunks.
  SequenceWord sequence_{};
};

template <class Team>
WPL_OUT_OF_LINE void reduce_posted(Team team, ReduceQueue queue, on_gpu::Word tiles) {
  while (team.broadcast(team.is_leader() && Team::load(&queue.counters->claims.taken) < tiles) !=
         0) {
    try_reduce(team, queue);
    Team::pause();
  }
}

template <class Team>
WPL_ON_GPU void run(Team team, const CollectiveLaunch& launch, BlockPlace block) {
  launch.port.control == nullptr ? reduce_posted(team, launch.queue, launch.tiles)
                                 : PipelinedKernel(team, launch, block).run(team);
}

}  // namespace wpl
