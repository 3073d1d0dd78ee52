// Scatter and allgather, for a broadcast among more than two ranks. The root cuts its buffer into a
// share for each peer, and stores each in that peer's workspace. All then copy every share from
// where it lies. So each rank's link carries the buffer once each way, as in a ring, and the root's
// one signal serves both phases.
#pragma once

#include "coll/device/chunks.hpp"

namespace wpl {

WPL_ON_GPU int share_of(const WorkspacePlan& plan, int holder) {
  return holder > plan.root ? holder - 1 : holder;
}

template <class Team>
WPL_OUT_OF_LINE void scatter_shares(Team team, CollectivePeers peers, unsigned buffers,
                                    on_gpu::Word at) {
  const WorkspacePlan& plan = peers.plan();
  const LaneChunks chunks(peers, buffers);
  chunks.copy_with<true>(team, plan.to & chunks.others(), plan.chunk_bytes, [&](int holder) {
    const int share = share_of(plan, holder);
    return ChunkCopy{chunks.buffer_of<Team>(plan.root, holder), chunks.input_for(share, at),
                     chunks.length(share, at)};
  });
}

template <class Team>
WPL_OUT_OF_LINE void gather_shares(Team team, CollectivePeers peers, unsigned buffers,
                                   on_gpu::Word at) {
  const WorkspacePlan& plan = peers.plan();
  const LaneChunks chunks(peers, buffers);
  const std::uint32_t holders = ((1U << peers.size()) - 1) ^ 1U << plan.root;
  chunks.copy_with<false>(team, holders, plan.chunk_bytes, [&](int holder) {
    const int share = share_of(plan, holder);
    return ChunkCopy{chunks.output_from(share, at),
                     peers.rank() == plan.root ? chunks.input_for(share, at)
                                               : chunks.buffer_of<Team>(plan.root, holder),
                     chunks.length(share, at)};
  });
}

}  // namespace wpl
