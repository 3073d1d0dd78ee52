// The wait with which one block holds a long collective's kernel back until every rank's is about
// to start. That kernel takes many SMs, which the application's other streams could not use while
// it waited for a late rank. Only speed depends on this wait, so it may end early for any reason.
#pragma once

#include "coll/device/start_waits.hpp"

namespace wpl {

/// The Work of that wait. A peer that has no such wait is seen when it enters the collective.
struct LatePeersWait {
  template <class Team>
  WPL_ON_GPU bool attempt(Team team, const on_gpu::PortHandle& port,
                          on_gpu::DeviceRequest& request) const {
    bool are_near = true;
    WPL_ROLLED
    for (auto peer = static_cast<int>(team.thread()); peer < port.size; peer += team.threads()) {
      const on_gpu::Word approached = Team::load(&own->approached[peer]);
      const on_gpu::Word entered = Team::load(&own->peers[peer].entered);
      are_near &= peer == port.rank || approached >= count || entered >= count;
    }
    if (team.all(are_near)) {
      on_gpu::succeed(request, 0);
    }
    return on_gpu::has_ended(request);
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU on_gpu::Word abort_status(
      const on_gpu::PortHandle& port, const on_gpu::DeviceRequest& /*request*/) const {
    on_gpu::Word loss = 0;
    WPL_ROLLED
    for (int peer = 0; peer < port.size && loss == 0; ++peer) {
      loss = Team::load(&port.losses[peer]);
    }
    return loss;
  }

  template <class Team>
  WPL_ON_GPU void roll_back(Team /*team*/, const on_gpu::DeviceRequest& /*request*/,
                            wpl_status /*why*/) const {}

  const Workspace* own;
  on_gpu::Word count;
};

/// Unless the last collective went through the workspaces, a peer may be unable to reach this one.
template <class Team>
WPL_ON_GPU void await_late_peers(Team team, const on_gpu::PortHandle& port, const StartWait& wait) {
  const SequenceWord sequence{
      team.broadcast(team.is_leader() ? Team::load(&port.counters->collective_sequence) : 0)};
  if (!sequence.is_with_peers()) {
    return;
  }
  const on_gpu::Word count = sequence.number() + 1;
  WPL_ROLLED
  for (auto peer = static_cast<int>(team.thread()); peer < port.size; peer += team.threads()) {
    if (peer != port.rank) {
      auto* const theirs = on_gpu::as_pointer<Workspace>(
          Team::load(reinterpret_cast<const on_gpu::Word*>(&wait.own->directory.of[peer])));
      Team::store(&theirs->approached[port.rank], count);
    }
  }
  on_gpu::DeviceRequest request =
      on_gpu::make_request<Team>(on_gpu::Verb::kCollective, 0, 0, wait.timeout_us);
  request.reports_to_host = true;
  on_gpu::wait(team, port, request, LatePeersWait{wait.own, count});
}

}  // namespace wpl
