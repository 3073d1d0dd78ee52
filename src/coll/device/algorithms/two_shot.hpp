// Two-shot, for an allreduce or a reduce: a reduce-scatter, and then an allgather or a gather. The
// first is a one-shot of each rank's share, whose result the lane also stores over the chunks of
// the peers that need it. After another signal, each of those copies it from there.
#pragma once

#include "coll/device/algorithms/one_shot.hpp"

namespace wpl {

/// It follows the one-shot of the same chunk.
template <class Team>
[[nodiscard]] WPL_ON_GPU FallbackReason second_shot(Team team, const CollectivePeers& peers,
                                                    unsigned lane, on_gpu::Word at, unsigned step) {
  const FallbackReason fallback = peers.barrier(team, lane, step);
  if (fallback == kNoFallback && peers.plan().output != nullptr) {
    LaneChunks(peers, lane).gather_results(team, at);
  }
  return fallback;
}

}  // namespace wpl
