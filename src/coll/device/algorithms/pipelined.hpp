// Pipelined, for long buffers: a lane runs one-shot or two-shot on one chunk after another, through
// the same buffers. It sends nothing before the signatures have agreed, and a rank sends its
// signature only after it has finished the last collective. So no chunk overwrites one of that.
#pragma once

#include "coll/device/algorithms/two_shot.hpp"

namespace wpl {

template <class Team>
[[nodiscard]] WPL_ON_GPU FallbackReason pipelined(Team team, const CollectivePeers& peers,
                                                  unsigned lane) {
  const WorkspacePlan& plan = peers.plan();
  const on_gpu::Word lap_bytes = on_gpu::Word{plan.lanes} * plan.chunk_bytes;
  FallbackReason fallback = kNoFallback;
  unsigned step = 0;
  WPL_ROLLED
  for (on_gpu::Word at = on_gpu::Word{lane} * plan.chunk_bytes;
       at < plan.part_bytes && fallback == kNoFallback; at += lap_bytes) {
    send_one_shot(team, peers, lane, at, ++step);
    fallback = receive_one_shot(team, peers, lane, at, step,
                                [&] { return peers.await_step(team, lane, step); });
    if (fallback == kNoFallback && plan.is_two_shot()) {
      fallback = second_shot(team, peers, lane, at, ++step);
    }
  }
  return fallback;
}

}  // namespace wpl
