// One-shot: a lane copies its chunk for each peer into that peer's workspace, and signals. When all
// the peers have signalled, it copies their chunks to the output, or reduces them with its own.
#pragma once

#include "coll/device/algorithms/scatter_allgather.hpp"

namespace wpl {

/// Returns which buffers a lane uses in a step. Without a second shot, it has two sets that take
/// turns: a peer's signal for one step says that it is done with the set of the step before.
WPL_ON_GPU unsigned buffers_of(const WorkspacePlan& plan, unsigned lane, unsigned step) {
  return step % 2 == 0 ? plan.lanes + lane : lane;
}

template <class Team>
WPL_ON_GPU void send_one_shot(Team team, const CollectivePeers& peers, unsigned lane,
                              on_gpu::Word at, unsigned step) {
  const unsigned buffers = buffers_of(peers.plan(), lane, step);
  WPL_RARELY(peers.plan().scatters()) ? scatter_shares(team, peers, buffers, at)
                                      : LaneChunks(peers, buffers).send(team, at);
  peers.signal(team, lane, step);
}

/// The signatures must have agreed by the end of `await`, which waits for the step. The team must
/// have synced since its last chunk.
template <class Team, class Await>
[[nodiscard]] WPL_ON_GPU FallbackReason receive_one_shot(Team team, const CollectivePeers& peers,
                                                         unsigned lane, on_gpu::Word at,
                                                         unsigned step, Await await) {
  const unsigned buffers = buffers_of(peers.plan(), lane, step);
  const LaneChunks chunks(peers, buffers);
  chunks.prepare_sum(team, at);
  const FallbackReason fallback = await();
  if (fallback == kNoFallback) {
    WPL_RARELY(peers.plan().scatters()) ? gather_shares(team, peers, buffers, at)
                                        : chunks.receive(team, at);
  }
  return fallback;
}

}  // namespace wpl
