// The kernel of a collective, for any kind of Team. It uses the workspaces if it can. If not, one
// block has the port run the collective, and all do its copies and folds until it has ended.
#pragma once

#include "memory/steps.hpp"
#include "memory/workspace.hpp"

namespace wpl {

/// With no port, its blocks only fold, until so many `tiles` have been taken.
struct CollectiveLaunch {
  on_gpu::PortHandle port;
  Mark mark;
  on_gpu::Command command;  ///< The GPU adds its number as `offset`, and a Setback as `how`.
  WorkspacePlan plan;
  FoldDesk desk;             ///< Null if it has no folds.
  on_gpu::Scratch* scratch;  ///< If there are several blocks.
  on_gpu::Word tiles;
};

/// A block's part in a collective on a stream.
class Attendant {
  using Word = on_gpu::Word;

 public:
  // Lanes go to blocks as they start, so those that run on one rank have their match on another.
  template <class Team>
  WPL_ON_GPU Attendant(Team team, const CollectiveLaunch& launch, BlockPlace block)
      : launch_(launch),
        block_(block),
        lane_(block.count == 1
                  ? 0
                  : team.share(team.is_leader() ? Team::add(&launch.scratch->arrivals, 1) : 0)),
        leads_(lane_ == 0),
        flight_(on_gpu::take_off<Team>(launch.command.verb, WPL_ANY_SOURCE, launch.command.tag,
                                       launch.command.timeout_us)) {}

  /// False if this block has no more to do.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool begin(Team team) {
    Setback setback = leads_ ? open(team) : await_opening(team);
    if (setback == kNoSetback) {
      setback = lane().exchange(team, static_cast<unsigned>(lane_), block_.count);
      setback = block_.count > 1 ? combine(team, setback) : setback;
    }
    if (setback != kNoSetback && leads_) {
      post(team, setback);
    }
    return setback != kNoSetback;
  }

  /// Does a copy, if there is one. False once the collective has ended.
  template <class Team>
  WPL_ON_GPU bool attend(Team team) {
    Team::pause();
    if (leads_) {
      on_gpu::wait(team, launch_.port, flight_, on_gpu::Answered(), /*once*/ true);
      return !on_gpu::has_ended(flight_);
    }
    on_gpu::try_do_job(team, launch_.port.worklist);
    return team.share(team.is_leader() ? Team::load(&launch_.scratch->ending) : 0) != kOver;
  }

  template <class Team>
  WPL_ON_GPU void leave(Team team) const {
    if (team.is_leader() && block_.count > 1 && !has_reported_) {
      if (leads_) {
        Team::store(&launch_.scratch->ending, kOver);
      }
      report<Team>(false);
    }
    if (team.is_leader() && leads_) {
      Team::store(&launch_.port.counters->collectives_ended, number_ + 1);
    }
    leave_mark(team, launch_.mark, block_);
  }

 private:
  /// What the leader tells the other blocks. The collective's number is added to the last.
  enum News : Word { kNone, kOver, kByPort, kByWorkspace };

  [[nodiscard]] WPL_ON_GPU WorkspaceLane lane() const {
    return {launch_.plan, launch_.port, number_, flight_.deadline_ns};
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU Setback open(Team team) {
    on_gpu::PortCounters* const counters = launch_.port.counters;
    if (team.is_leader()) {
      number_ = Team::add(&counters->collectives_begun, 1);
      // Only one that is on another stream, and under way, makes it wait.
      while (Team::load(&counters->collectives_ended) != number_) {
        Team::pause();
      }
    }
    number_ = team.share(number_);
    const Setback setback = lane().open(team);
    if (block_.count > 1 && team.is_leader()) {
      Team::store(&launch_.scratch->ending,
                  setback == kNoSetback ? kByWorkspace + number_ : Word{kByPort});
    }
    return setback;
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU Setback await_opening(Team team) {
    Word news = kNone;
    while (team.is_leader() && (news = Team::load(&launch_.scratch->ending)) == kNone) {
      Team::pause();
    }
    news = team.share(news);
    number_ = news - kByWorkspace;
    return news >= kByWorkspace ? kNoSetback : kNotByWorkspace;
  }

  /// For the leader of each block, once. The last leaves the scratch at zero.
  template <class Team>
  WPL_ON_GPU on_gpu::Arrival report(bool has_failed) const {
    on_gpu::Scratch* const scratch = launch_.scratch;
    const on_gpu::Arrival turn =
        on_gpu::arrive<Team>({block_.index, block_.count, &scratch->reports}, has_failed);
    if (turn != on_gpu::kEarly) {
      Team::store(&scratch->ending, kNone);
      Team::store(&scratch->arrivals, 0);
    }
    return turn;
  }

  /// The last block to end its lane takes the lead, and the worst of all their setbacks.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU Setback combine(Team team, Setback own) {
    Word* const lateness = &launch_.plan.own->lateness;
    if (team.is_leader() && own >= kFirstRankIsLate) {
      Team::store(lateness, own);
    }
    const Word turn =
        team.share(team.is_leader() ? report<Team>(own != kNoSetback) : on_gpu::kEarly);
    has_reported_ = true;
    leads_ = turn != on_gpu::kEarly;
    if (turn != on_gpu::kLastAfterFailure) {
      return kNoSetback;
    }
    const Word late = team.share(team.is_leader() ? Team::swap(lateness, 0) : 0);
    return late != 0 ? static_cast<Setback>(late) : kNotByWorkspace;
  }

  template <class Team>
  WPL_ON_GPU void post(Team team, Setback setback) {
    on_gpu::Command command = launch_.command;
    command.offset = number_;
    command.how = setback;
    if (command.timeout_us != 0) {
      command.waited_us = (Team::now_ns() + command.timeout_us * 1000 - flight_.deadline_ns) / 1000;
    }
    on_gpu::post(team, launch_.port, flight_, command);
  }

  const CollectiveLaunch& launch_;
  const BlockPlace block_;
  const Word lane_;
  bool leads_;
  bool has_reported_ = false;
  Word number_ = 0;
  on_gpu::Flight flight_;
};

template <class Team>
WPL_ON_GPU void run(Team team, const CollectiveLaunch& launch, BlockPlace block) {
  if (launch.port.board == nullptr) {
    const on_gpu::Word* const taken = &launch.desk.counters->tally.taken;
    while (team.share(team.is_leader() && Team::load(taken) < launch.tiles) != 0) {
      try_fold(team, launch.desk);
      Team::pause();
    }
    return;
  }
  Attendant attendant(team, launch, block);
  for (bool stays = attendant.begin(team); stays;) {
    stays = (launch.desk.board != nullptr && try_fold(team, launch.desk)) || attendant.attend(team);
  }
  attendant.leave(team);
}

}  // namespace wpl
