// One-shot: a lane copies its chunk for each peer into that peer's workspace, and signals. When all
// the peers have signalled, it copies their chunks to the output, or reduces them with its own.
#pragma once

#include "coll/device/chunks.hpp"

namespace wpl {

template <class Team>
WPL_ON_GPU void send_one_shot(Team team, const CollectivePeers& peers, unsigned lane,
                              on_gpu::Word at, unsigned step) {
  LaneChunks(peers, lane).send(team, at);
  peers.signal(team, lane, step);
}

/// The signatures must have agreed, and the team must have synced since its last chunk.
template <class Team>
[[nodiscard]] WPL_ON_GPU FallbackReason receive_one_shot(Team team, const CollectivePeers& peers,
                                                         unsigned lane, on_gpu::Word at,
                                                         unsigned step) {
  const LaneChunks chunks(peers, lane);
  chunks.prepare_sum(team, at);
  const FallbackReason fallback = peers.await_step(team, lane, step);
  if (fallback == kNoFallback) {
    chunks.receive(team, at);
  }
  return fallback;
}

}  // namespace wpl
