// The match test: what a message costs when many receives are posted.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "bench/work/clock.hpp"
#include "bench/work/plan.hpp"
#include "bench/work/probe.hpp"
#include "bench/work/samples.hpp"
#include "bench/work/team.hpp"

namespace warpline::bench {

/// In a pass the follower posts `depth` receives, each with a tag of its own, and the leader sends
/// to the newest first: the worst order for a library that searches a list.
template <Messenger M, class P>
class MatchPass {
 public:
  MatchPass(Team<M>& team, P& payloads, std::size_t depth, double budget_s)
      : team_(team),
        messenger_(team.messenger()),
        payloads_(payloads),
        depth_(depth),
        budget_s_(budget_s),
        requests_(team.leads() ? 0 : depth) {}

  /// Times the matching alone. Returns false if the budget ran out first.
  bool run(Samples& samples) {
    set_up();
    const double took_s = team_.timed([this, &samples] {
      if (team_.leads()) {
        send_newest_first(samples);
      } else {
        receive_groups();
      }
    });
    samples.add_batch(took_s, depth_ - unmatched_);
    finish();
    return unmatched_ == 0;
  }

 private:
  [[nodiscard]] std::byte* buffer(std::size_t slot) const {
    return payloads_.memory() + slot * kMatchBytes;
  }

  void send(std::size_t slot) {
    messenger_.send(buffer(slot), kMatchBytes, team_.partner(), own_tag(slot));
  }

  void set_up() {
    unmatched_ = depth_;
    if (team_.leads()) {
      payloads_.prepare(buffer(0), depth_ * kMatchBytes);
      return;
    }
    for (std::size_t slot = 0; slot < depth_; ++slot) {
      messenger_.irecv(buffer(slot), kMatchBytes, team_.partner(), own_tag(slot), &requests_[slot]);
    }
  }

  void send_newest_first(Samples& samples) {
    for (bool in_budget = true; in_budget && unmatched_ > 0;) {
      const std::size_t group = std::min(unmatched_, kMatchGroup);
      const double start_s = now_s();
      for (std::size_t sent = 0; sent < group; ++sent) {
        send(--unmatched_);
      }
      messenger_.hear(&in_budget, sizeof in_budget, team_.partner(), kReplyTag);
      samples.add_step(now_s() - start_s, group);
    }
  }

  void receive_groups() {
    const double deadline_s = now_s() + budget_s_;
    for (bool in_budget = true; in_budget && unmatched_ > 0;) {
      const std::size_t group = std::min(unmatched_, kMatchGroup);
      unmatched_ -= group;
      messenger_.wait_all(&requests_[unmatched_], group);
      in_budget = now_s() < deadline_s;
      messenger_.tell(&in_budget, sizeof in_budget, team_.partner(), kReplyTag);
    }
  }

  /// What the budget left goes oldest first, which is cheap for any library.
  void finish() {
    for (std::size_t slot = 0; slot < unmatched_; ++slot) {
      if (team_.leads()) {
        send(slot);
      } else {
        messenger_.wait(&requests_[slot]);
      }
    }
    if (!team_.leads()) {
      payloads_.accept(buffer(0), depth_ * kMatchBytes);
    }
  }

  Team<M>& team_;
  M& messenger_;
  P& payloads_;
  std::size_t depth_;
  double budget_s_;
  std::size_t unmatched_ = 0;
  std::vector<typename M::Request> requests_;
};

/// Every rank of the team calls this. Rank 0's row is the whole one.
template <Messenger M, class P>
Row measure_matching(Team<M>& team, Probe<M>& probe, P& payloads, const Plan& plan,
                     std::size_t depth) {
  // A shallow pass is warm-up enough, and a deep one takes some libraries minutes.
  constexpr std::size_t kWarmUpDepth = 1000;
  Row row;
  row.window = std::min(depth, kMatchGroup);
  Samples discarded;
  team.messenger().watch(true);
  MatchPass<M, P>(team, payloads, std::min(depth, kWarmUpDepth), plan.match_budget_s)
      .run(discarded);
  team.messenger().watch(false);
  row.path = team.from_follower(team.messenger().path());

  MatchPass<M, P> pass(team, payloads, depth, plan.match_budget_s);
  Samples samples;
  row.probe_before_ns = probe.measure_ns();
  row.partial = !pass.run(samples);
  while (!row.partial && !samples.enough(plan.seconds)) {
    pass.run(samples);
  }
  row.probe_after_ns = probe.measure_ns();
  samples.summarise(team, row);
  return row;
}

}  // namespace warpline::bench
