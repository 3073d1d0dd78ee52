// One-shot: a block copies its chunk for each peer into that peer's workspace, and signals. When
// all the peers have signalled, it copies their chunks to the output, or reduces them with its own.
#pragma once

#include "coll/device/chunks.hpp"

namespace wpl {

/// `step` counts the block's signals so far. A short collective checks the signatures here.
template <class Team>
[[nodiscard]] WPL_ON_GPU FallbackReason one_shot(Team team, const CollectivePeers& peers,
                                                 unsigned block, on_gpu::Word at, unsigned& step) {
  const BlockChunks chunks(peers, block);
  chunks.send(team, at);
  peers.signal(team, block, ++step);
  chunks.prepare_reduce(team, at);
  FallbackReason fallback = peers.plan().algorithm == DeviceAlgorithm::kPipelined
                                ? kNoFallback
                                : peers.await_signatures(team);
  if (fallback == kNoFallback && (fallback = peers.await_step(team, block, step)) == kNoFallback) {
    chunks.receive(team, at);
  }
  return fallback;
}

}  // namespace wpl
