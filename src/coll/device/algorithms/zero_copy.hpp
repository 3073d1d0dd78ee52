// Zero-copy, for a long allreduce, allgather or reduce-scatter whose buffers lie in one window on
// every rank. A lane reads the peers' inputs where they are. In an allreduce it reduces this rank's
// share, signals, and reads the other shares from the peers' outputs.
//
// No rank writes another's buffer, so nothing lands there after its owner has given up. A rank that
// has given up may change its buffers, so a lane ends by checking that none has.
//
// Each rank offers its windows and offsets with its signature. Unless all have offered the same
// windows, all run the pipelined algorithm.
#pragma once

#include "coll/device/chunks.hpp"

namespace wpl {

/// Its factor is odd, so it tells the two windows apart.
WPL_ON_GPU on_gpu::Word digest_of_windows(const WorkspacePlan& plan) {
  return plan.input_place.digest + 3 * plan.output_place.digest;
}

/// Returns false if a window has been destroyed.
template <class Team>
[[nodiscard]] WPL_OUT_OF_LINE bool try_offer_zero_copy(Team team, CollectivePeers peers) {
  const WorkspacePlan& plan = peers.plan();
  const auto lives = [](const WindowPlace& place) {
    return place.window == nullptr || Team::load(&place.window->digest) == place.digest;
  };
  if (!team.all(lives(plan.input_place) && lives(plan.output_place))) {
    return false;
  }
  peers.tell(team, [&](int /*peer*/) {
    return Workspace::Details{
        0, {digest_of_windows(plan), plan.input_place.offset, plan.output_place.offset}};
  });
  return true;
}

/// Fills in the block's Parts with the peers' buffers.
template <class Team>
[[nodiscard]] WPL_OUT_OF_LINE FallbackReason hear_offers(Team team, CollectivePeers peers,
                                                         bool has_offered) {
  using on_gpu::Word;
  const WorkspacePlan& plan = peers.plan();
  Workspace::Parts& parts = block_parts<Team>();
  const Word bytes = plan.whole_bytes != 0
                         ? plan.whole_bytes
                         : plan.part_bytes + (peers.size() - 1) * plan.input_stride;
  bool are_inside = true;
  const auto address = [&](const WindowPlace& place, int peer, Word offset) -> char* {
    if (place.window == nullptr) {
      return nullptr;
    }
    const Word room = Team::load(&place.window->bytes[peer]);
    char* const region = on_gpu::as_pointer<char>(
        Team::load(reinterpret_cast<const Word*>(&place.window->regions[peer])));
    are_inside &= offset <= room && bytes <= room - offset &&
                  (reinterpret_cast<Word>(region) + offset) % 16 == 0;
    return are_inside ? region + offset : nullptr;
  };
  const bool have_all_offered =
      has_offered && peers.hears_all(team, [&](int peer, const Workspace::Details& details) {
        parts.inputs[peer] = address(plan.input_place, peer, details.values[1]);
        parts.outputs[peer] = address(plan.output_place, peer, details.values[2]);
        return details.values[0] == digest_of_windows(plan);
      });
  if (team.is_leader()) {
    parts.is_zero_copy = have_all_offered ? 1 : 0;
    parts.inputs[peers.rank()] = plan.input;
  }
  return have_all_offered && !team.all(are_inside) ? peers.fall_back(team, kBadOffer) : kNoFallback;
}

template <class Team>
[[nodiscard]] WPL_OUT_OF_LINE FallbackReason zero_copy(Team team, CollectivePeers peers,
                                                       unsigned lane) {
  using on_gpu::Word;
  const WorkspacePlan& plan = peers.plan();
  const Workspace::Parts& parts = block_parts<Team>();
  const LaneChunks chunks(peers, lane);
  const int rank = peers.rank();
  const unsigned chunk_bytes = plan.zero_copy_chunk_bytes;
  unsigned step = 0;
  WPL_ROLLED
  for (Word at = Word{lane} * chunk_bytes; at < plan.part_bytes;
       at += Word{plan.lanes} * chunk_bytes) {
    if (plan.element_bytes == 0) {
      chunks.copy_with<false>(team, plan.from, chunk_bytes, [&](int peer) {
        return ChunkCopy{chunks.output_from(peer, at), parts.inputs[peer] + at,
                         chunks.length(peer, at, chunk_bytes)};
      });
      continue;
    }
    SumOperands& operands = block_operands<Team>();
    team.sync();
    WPL_ROLLED
    for (auto each = static_cast<int>(team.thread()); each < peers.size(); each += team.threads()) {
      operands.sources[each] = parts.inputs[each] + rank * plan.part_bytes + at;
    }
    if (team.is_leader()) {
      operands.output = chunks.output_from(rank, at);
      operands.in_workspace = 0;
      operands.overwrites_sources = false;
      operands.keeps_output = plan.whole_bytes != 0;
    }
    team.sync();
    sum_units(team, plan, peers.size(), chunks.length(rank, at, chunk_bytes));
    if (plan.whole_bytes != 0) {
      if (const FallbackReason fallback = peers.barrier(team, lane, ++step);
          fallback != kNoFallback) {
        return fallback;
      }
      chunks.copy_with<false>(team, chunks.others(), chunk_bytes, [&](int peer) {
        return ChunkCopy{chunks.output_from(peer, at),
                         parts.outputs[peer] + peer * plan.part_bytes + at,
                         chunks.length(peer, at, chunk_bytes)};
      });
    }
  }
  const FallbackReason fallback = peers.barrier(team, lane, ++step);
  return fallback != kNoFallback || team.all(peers.sees_signatures(team, 1))
             ? fallback
             : peers.fall_back(team, kNeedsProxy);
}

}  // namespace wpl
