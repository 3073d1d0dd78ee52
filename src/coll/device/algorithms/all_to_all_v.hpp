// All-to-all-v: a pipelined one-shot whose parts have listed lengths. The leading block reads the
// lists, and tells each peer its count and this rank's longest part. So every rank knows the
// longest of all, and runs the same laps.
//
// A rank that finds a list or a count wrong falls back, and the hosts then find the same error. No
// lane gets past its first step without that rank, so no output is written.
#pragma once

#include "coll/device/chunks.hpp"

namespace wpl {

/// Turns one side's counts and offsets into lengths and addresses. Returns whether they all fit.
WPL_ON_GPU bool try_place_parts(char** starts, on_gpu::Word* lengths, int ranks, bool has_offsets,
                                char* buffer, on_gpu::Word room, on_gpu::Word element_bytes) {
  bool fits = true;
  on_gpu::Word next = 0;
  WPL_ROLLED
  for (int rank = 0; rank < ranks; ++rank) {
    const on_gpu::Word offset = has_offsets ? reinterpret_cast<on_gpu::Word>(starts[rank]) : next;
    fits &= lengths[rank] == 0 || (offset <= room && lengths[rank] <= room - offset);
    next = offset + lengths[rank];
    starts[rank] =
        on_gpu::as_pointer<char>(reinterpret_cast<on_gpu::Word>(buffer) + offset * element_bytes);
    lengths[rank] *= element_bytes;
  }
  return fits;
}

/// Reads the lists into the block's Parts. Returns false if they do not fit the buffers.
template <class Team>
[[nodiscard]] WPL_OUT_OF_LINE bool try_tell_counts(Team team, CollectivePeers peers) {
  const WorkspacePlan& plan = peers.plan();
  const PartLists& lists = plan.lists;
  Workspace::Parts& parts = block_parts<Team>();
  WPL_ROLLED
  for (auto rank = static_cast<int>(team.thread()); rank < peers.size(); rank += team.threads()) {
    const auto entry = [&](const on_gpu::Word* list) {
      return list != nullptr ? Team::load(list + rank) : 0;
    };
    parts.input_bytes[rank] = entry(lists.input_counts);
    parts.output_bytes[rank] = entry(lists.output_counts);
    parts.inputs[rank] = on_gpu::as_pointer<char>(entry(lists.input_offsets));
    parts.outputs[rank] = on_gpu::as_pointer<char>(entry(lists.output_offsets));
  }
  team.sync();
  bool fits = true;
  if (team.is_leader()) {
    WPL_ROLLED
    for (int rank = 0; lists.is_in_place && rank < peers.size(); ++rank) {
      fits &= parts.input_bytes[rank] <= parts.output_bytes[rank];
    }
    fits &= try_place_parts(parts.outputs, parts.output_bytes, peers.size(),
                            lists.output_offsets != nullptr, plan.output, lists.output_count,
                            lists.element_bytes);
    fits &= try_place_parts(parts.inputs, parts.input_bytes, peers.size(),
                            lists.input_offsets != nullptr, plan.input, lists.input_count,
                            lists.element_bytes) ||
            lists.is_in_place;
    parts.longest_bytes = 0;
    WPL_ROLLED
    for (int rank = 0; rank < peers.size(); ++rank) {
      const on_gpu::Word bytes = parts.input_bytes[rank];
      parts.longest_bytes = bytes > parts.longest_bytes ? bytes : parts.longest_bytes;
      parts.inputs[rank] = lists.is_in_place ? parts.outputs[rank] : parts.inputs[rank];
    }
  }
  if (!team.all(fits)) {
    return false;
  }
  peers.tell(team, [&](int peer) {
    return Workspace::Details{0, {parts.input_bytes[peer], parts.longest_bytes, 0}};
  });
  return true;
}

/// Checks the peers' counts against the room for them, and completes the block's Parts.
template <class Team>
[[nodiscard]] WPL_OUT_OF_LINE FallbackReason hear_counts(Team team, CollectivePeers peers) {
  struct Longest {
    on_gpu::Word of[Workspace::kMostRanks];  // NOLINT(modernize-avoid-c-arrays): it is for a GPU.
  };
  const PartLists& lists = peers.plan().lists;
  Workspace::Parts& parts = block_parts<Team>();
  auto& longest = Team::template of_block<Longest>();
  const auto takes = [&](int sender, const Workspace::Details& details) {
    const on_gpu::Word room = parts.output_bytes[sender];
    const on_gpu::Word bytes = parts.output_bytes[sender] = details.values[0];
    longest.of[sender] = details.values[1];
    return bytes == room || (bytes < room && lists.received_counts != nullptr);
  };
  const int rank = peers.rank();
  const bool takes_own =
      !team.is_leader() || takes(rank, {0, {parts.input_bytes[rank], parts.longest_bytes, 0}});
  if (!peers.hears_all(team, takes) || !team.all(takes_own)) {
    return peers.fall_back(team, kNeedsProxy);
  }
  WPL_ROLLED
  for (int sender = 0; team.is_leader() && sender < peers.size(); ++sender) {
    parts.longest_bytes =
        longest.of[sender] > parts.longest_bytes ? longest.of[sender] : parts.longest_bytes;
    if (lists.received_counts != nullptr) {
      Team::store(lists.received_counts + sender, parts.output_bytes[sender] / lists.element_bytes);
    }
  }
  return kNoFallback;
}

template <class Team>
[[nodiscard]] WPL_OUT_OF_LINE FallbackReason all_to_all_v(Team team, CollectivePeers peers,
                                                          unsigned lane) {
  using on_gpu::Word;
  constexpr Word kGrainBytes = 4096;
  const WorkspacePlan& plan = peers.plan();
  const Workspace::Parts& parts = block_parts<Team>();
  const LaneChunks chunks(peers, lane);
  const int rank = peers.rank();
  const Word share = (parts.longest_bytes / kGrainBytes / plan.lanes + 1) * kGrainBytes;
  const auto chunk_bytes =
      static_cast<unsigned>(share < plan.chunk_bytes ? share : plan.chunk_bytes);
  const Word lap_bytes = Word{plan.lanes} * chunk_bytes;
  FallbackReason fallback = kNoFallback;
  unsigned step = 0;
  WPL_ROLLED
  for (Word at = Word{lane} * chunk_bytes;
       (at == 0 || at < parts.longest_bytes) && fallback == kNoFallback; at += lap_bytes) {
    const auto length = [&](Word whole) {
      return static_cast<unsigned>(whole <= at                ? 0
                                   : whole - at < chunk_bytes ? whole - at
                                                              : chunk_bytes);
    };
    chunks.copy_with<true>(team, chunks.others(), chunk_bytes, [&](int peer) {
      return ChunkCopy{chunks.buffer_of<Team>(rank, peer), parts.inputs[peer] + at,
                       length(parts.input_bytes[peer])};
    });
    if ((fallback = peers.barrier(team, lane, ++step)) != kNoFallback) {
      break;
    }
    chunks.copy_with<false>(team, plan.from, chunk_bytes, [&](int peer) {
      const char* const from =
          peer != rank ? chunks.buffer_of<Team>(peer, rank) : parts.inputs[rank] + at;
      return ChunkCopy{parts.outputs[peer] + at, from, length(parts.output_bytes[peer])};
    });
    if (at + lap_bytes < parts.longest_bytes) {  // The peers must be done with the buffers.
      fallback = peers.barrier(team, lane, ++step);
    }
  }
  return fallback;
}

}  // namespace wpl
