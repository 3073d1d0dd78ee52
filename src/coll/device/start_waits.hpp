// The waits for the host that may precede a collective's kernel. They run in a kernel of their own,
// since compute-sanitizer reports memory that was mapped after a kernel started as out of bounds.
//
// Either wait may give up. The collective then falls back before it has sent its signature, which
// is always safe: no rank writes its output without that signature.
#pragma once

#include <warpline/detail/wait_loop.hpp>

#include "coll/device/workspace.hpp"

namespace wpl {

/// What a rank's Workspaces and its kernels tell each other, in pinned memory.
struct WorkspaceControl {
  enum Verdict : on_gpu::Word { kPending, kNotAllMapped, kAllMapped };
  enum FirstWait : on_gpu::Word { kNotOver, kOver, kTimedOut };

  Workspace::Directory directory;
  alignas(128) on_gpu::Word verdict;     ///< The host stores it once.
  alignas(128) on_gpu::Word first_wait;  ///< await_mapping() stores it.
  /// await_launches() stores one more than its collective's number in the first of these, and the
  /// host copies it to the second once every rank's has done so.
  alignas(128) on_gpu::Word arrived;
  alignas(128) on_gpu::Word all_arrived;
};

struct StartWait {
  Workspace* own;
  WorkspaceControl* control;
  on_gpu::Word timeout_us;  ///< 0 for none.
  on_gpu::Word number;      ///< For await_launches(): the number that the collective is to have.
  bool needs_no_peer;  ///< For await_mapping(): the collective will fall back, so it need not wait.
};

/// The Work of a wait until the host has raised a word to `least`.
struct HostWordWait {
  template <class Team>
  WPL_ON_GPU bool attempt(Team team, const on_gpu::PortHandle& /*port*/,
                          on_gpu::DeviceRequest& request) const {
    if (team.all(!team.is_leader() || Team::load_acquire(word) >= least)) {
      on_gpu::succeed(request, 0);
    }
    return on_gpu::has_ended(request);
  }

  /// The host answers when a peer is lost, so only this rank's own end matters here.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU on_gpu::Word abort_status(
      const on_gpu::PortHandle& port, const on_gpu::DeviceRequest& /*request*/) const {
    return Team::load(&port.losses[port.rank]);
  }

  template <class Team>
  WPL_ON_GPU void roll_back(Team /*team*/, const on_gpu::DeviceRequest& /*request*/,
                            wpl_status /*why*/) const {}

  template <class Team>
  [[nodiscard]] WPL_ON_GPU wpl_status run(Team team, const on_gpu::PortHandle& port,
                                          on_gpu::Word timeout_us) const {
    on_gpu::DeviceRequest request =
        on_gpu::make_request<Team>(on_gpu::Verb::kCollective, 0, 0, timeout_us);
    request.reports_to_host = true;
    on_gpu::wait(team, port, request, *this);
    return request.result.status;
  }

  const on_gpu::Word* word;
  on_gpu::Word least;
};

template <class Team>
WPL_ON_GPU void copy_directory(Team team, const StartWait& wait) {
  team.copy_fresh(reinterpret_cast<char*>(&wait.own->directory),
                  reinterpret_cast<const char*>(&wait.control->directory),
                  sizeof(Workspace::Directory));
  team.sync();
}

/// Holds a port's first collective back until the ranks have voted on their mappings. If all have
/// mapped all, it lets the collective use the workspaces. Before any later one it does nothing.
template <class Team>
WPL_ON_GPU void await_mapping(Team team, const on_gpu::PortHandle& port, const StartWait& wait) {
  on_gpu::Word* const shared = &port.counters->collective_sequence;
  const SequenceWord sequence{team.broadcast(team.is_leader() ? Team::load(shared) : 0)};
  if (sequence.number() != 0) {
    return;
  }
  const HostWordWait for_verdict{&wait.control->verdict, WorkspaceControl::kNotAllMapped};
  const wpl_status status =
      wait.needs_no_peer ? WPL_OK : for_verdict.run(team, port, wait.timeout_us);
  bool are_all_mapped = true;
  if (team.is_leader()) {
    Team::store(&wait.control->first_wait,
                status == WPL_ERR_TIMEOUT ? WorkspaceControl::kTimedOut : WorkspaceControl::kOver);
    Team::fence_system();  // Workspaces::vote_if_due says why.
    are_all_mapped = status == WPL_OK &&
                     Team::load_acquire(&wait.control->verdict) == WorkspaceControl::kAllMapped;
  }
  if (!team.all(are_all_mapped)) {
    return;
  }
  copy_directory(team, wait);
  // No collective comes before this one, so no peer can still be using its buffers.
  if (const on_gpu::Word unused = sequence.word & SequenceWord::kLocked; team.is_leader()) {
    Team::compare_swap(shared, unused, unused | SequenceWord::kWithPeers);
  }
}

/// Holds a HostKernel's collective back until every rank's is next on its GPU, and numbers it.
template <class Team>
WPL_ON_GPU void await_launches(Team team, const on_gpu::PortHandle& port, const StartWait& wait) {
  if (team.is_leader()) {
    Team::store(&wait.control->arrived, wait.number + 1);
  }
  copy_directory(team, wait);
  const HostWordWait for_peers{&wait.control->all_arrived, wait.number + 1};
  // The hosts' argument check has shown that every peer has finished the last collective.
  const on_gpu::Word way = for_peers.run(team, port, wait.timeout_us) == WPL_OK
                               ? SequenceWord::kWithPeers
                               : SequenceWord::kOutOfStep << SequenceWord::kHistoryShift;
  if (team.is_leader()) {
    Team::store(&port.counters->collective_sequence, wait.number * SequenceWord::kPerNumber | way);
  }
}

}  // namespace wpl
