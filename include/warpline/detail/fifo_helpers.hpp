// The thread blocks that help with a long message.
//
// The leading block matches the message alone, while its helpers check in at the Scratch, which
// gives each its share. The leader then stores a plan there, exactly once. The plan counts only on
// those that have checked in, since the others may get no SM until the message has ended. Helpers
// hold SMs that the awaited work may need, so after a long wait the leader dismisses them instead,
// and will copy by itself. The last helper to read the plan clears the Scratch for the next launch.
#pragma once

#include <warpline/detail/abi.hpp>

namespace warpline::device::detail {

/// The pipes that a receive has given to a ticket's message, in one word.
struct Grant {
  static WPL_ON_GPU Grant of(Word ticket, unsigned first_pipe, unsigned pipes) {
    return {(ticket + 1) << 16 | first_pipe << 8 | pipes};
  }
  [[nodiscard]] WPL_ON_GPU Word ticket() const { return (word >> 16) - 1; }
  [[nodiscard]] WPL_ON_GPU unsigned pipes() const { return word & 0xff; }
  [[nodiscard]] WPL_ON_GPU unsigned pipe(unsigned lane) const {
    return (static_cast<unsigned>(word >> 8) + lane) % kMostPipes;
  }

  Word word;
};

/// What each of one side's blocks must know to copy. A grant of no pipes leaves it nothing to do.
struct PipePlan {
  Grant grant;
  Word bytes;
  unsigned blocks;
};

/// Scratch::arrivals counts the helpers that have checked in, and above those, how many of them
/// have read the plan.
inline constexpr Word kHasReadPlan = Word{1} << 32;

template <class Team>
WPL_ON_GPU void publish(Scratch* scratch, const PipePlan& plan) {
  Team::store(&scratch->plan[0], plan.grant.word);
  Team::store(&scratch->plan[1], plan.bytes << 8 | plan.blocks);
}

template <class Team>
class Helper {
 public:
  /// `blocks` counts the leading one too.
  WPL_ON_GPU Helper(Scratch* scratch, unsigned blocks) : scratch_(scratch), blocks_(blocks) {}

  /// Returns the block's share.
  WPL_ON_GPU unsigned check_in(Team team) const {
    const Word before = team.is_leader() ? Team::add_global(&scratch_->arrivals, 1) : 0;
    return static_cast<unsigned>(team.broadcast(before)) + 1;
  }

  WPL_ON_GPU PipePlan await_plan(Team team, unsigned share) {
    Word grant = 0;
    Word rest = 0;
    if (team.is_leader()) {
      WPL_ROLLED
      while (grant == 0 || rest == 0) {
        Team::pause();
        grant = Team::load(&scratch_->plan[0]);
        rest = Team::load(&scratch_->plan[1]);
      }
      earlier_ = static_cast<unsigned>(Team::add_global(&scratch_->arrivals, kHasReadPlan) >> 32);
    }
    grant = team.broadcast(grant);
    rest = team.broadcast(rest);
    const unsigned blocks = rest & 0xff;
    return {{share < blocks ? grant : 0}, rest >> 8, blocks};
  }

  /// Call it after some copying, by when the leader knows whether it was the last to read the plan.
  WPL_ON_GPU void finish() const {
    if (blocks_ > 1 && earlier_ == blocks_ - 2) {
      Team::store(&scratch_->arrivals, 0);
      Team::store(&scratch_->plan[0], 0);
      Team::store(&scratch_->plan[1], 0);
    }
  }

 private:
  Scratch* const scratch_;
  const unsigned blocks_;
  unsigned earlier_ = ~0U;
};

/// For each block's leader, if the message's outcome is wanted. The leading block waits for the
/// others, and gets any failure of theirs in place of its own `status`.
template <class Team>
WPL_ON_GPU wpl_status combine_statuses(Scratch* scratch, unsigned share, unsigned blocks,
                                       wpl_status status) {
  if (share != 0) {
    if (status < WPL_OK) {
      Team::store(&scratch->abort_status, as_abort_status(status));
    }
    Team::fence_gpu();
    Team::add_global(&scratch->reports, 1);
    return status;
  }
  while (Team::load_acquire(&scratch->reports) != blocks - 1) {
    Team::pause();
  }
  Team::store(&scratch->reports, 0);
  const Word failure = Team::swap(&scratch->abort_status, 0);
  return failure != 0 ? status_of(failure) : status;
}

}  // namespace warpline::device::detail
