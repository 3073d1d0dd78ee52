#pragma once

#include "coll/device/chunk_loops.hpp"
#include "coll/device/peers.hpp"

namespace wpl {

/// The copies and reductions of one block's chunks. `at` is a chunk's offset in a part.
class BlockChunks {
  using Word = on_gpu::Word;

 public:
  WPL_ON_GPU BlockChunks(const CollectivePeers& peers, unsigned block)
      : peers_(peers), plan_(peers.plan()), block_(block) {}

  template <class Team>
  WPL_ON_GPU void send(Team team, Word at) const {
    for_each_of(plan_.to, [&](int peer) {
      copy_chunk<true>(team, buffer_of<Team>(peers_.rank(), peer), input_for(peer, at),
                       length(peer, at));
    });
  }

  template <class Team>
  WPL_ON_GPU void receive(Team team, Word at) const {
    const int rank = peers_.rank();
    const unsigned bytes = length(rank, at);
    const bool has_own = (plan_.from >> rank & 1) != 0;
    if (plan_.element_bytes == 0) {
      for_each_of(plan_.from, [&](int peer) {
        copy_chunk<false>(team, output_from(peer, at), buffer_of<Team>(peer, rank), bytes);
      });
      if (has_own && input_for(rank, at) != output_from(rank, at)) {
        copy_chunk<true>(team, output_from(rank, at), input_for(rank, at), bytes);
      }
    } else if (has_own) {
      if (const unsigned done = try_sum(team, bytes); done != bytes) {
        reduce(team, done / plan_.element_bytes, bytes / plan_.element_bytes);
      }
    }
  }

  template <class Team>
  WPL_ON_GPU void prepare_reduce(Team team, Word at) const {
    if (!team.is_leader()) {  // The last threads poll the peers meanwhile.
      return;
    }
    const int rank = peers_.rank();
    ReduceArgs& args = block_reduce_args<Team>();
    args.to = reinterpret_cast<Word>(output_from(rank, at));
    args.own = reinterpret_cast<Word>(input_for(rank, at));
    args.own_place = static_cast<Word>(rank);
    args.first_source = reinterpret_cast<Word>(buffer_of<Team>(rank == 0 ? 1 : 0, rank));
    args.stride = plan_.chunk_bytes;
    args.sources = static_cast<Word>(peers_.size() - 1);
    args.flags = plan_.two_shot_bytes != 0 ? Word{ReduceArgs::kOverwritesSources} : 0;
    args.type = plan_.type;
    args.reduction = plan_.reduction;
    args.ranks = static_cast<Word>(peers_.size());
  }

  template <class Team>
  WPL_ON_GPU void gather_results(Team team, Word at) const {
    for_each_of(plan_.to, [&](int peer) {
      copy_chunk<false>(team, output_from(peer, at), buffer_of<Team>(peers_.rank(), peer),
                        length(peer, at));
    });
    team.sync();
  }

 private:
  /// Returns the length of the chunk at offset `at` of the part that `owner` receives.
  [[nodiscard]] WPL_ON_GPU unsigned length(int owner, Word at) const {
    const Word first = owner * plan_.part_bytes;
    Word end = plan_.part_bytes;
    if (plan_.two_shot_bytes != 0 && first + end > plan_.two_shot_bytes) {
      end = first < plan_.two_shot_bytes ? plan_.two_shot_bytes - first : 0;
    }
    end = at + plan_.chunk_bytes < end ? at + plan_.chunk_bytes : end;
    return static_cast<unsigned>(end > at ? end - at : 0);
  }

  /// Returns the buffer in `owner`'s workspace for `sender`'s chunk. One block's buffers lie side
  /// by side, in the order of ranks.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU char* buffer_of(int sender, int owner) const {
    const unsigned first =
        plan_.algorithm == DeviceAlgorithm::kPipelined
            ? Workspace::kPipelinedOffset
            : Workspace::kShortOffset +
                  static_cast<unsigned>(peers_.count() % 2) * Workspace::kShortBytes;
    const unsigned place = block_ * (peers_.size() - 1) + sender - (sender > owner ? 1 : 0);
    const unsigned offset = first + place * plan_.chunk_bytes;
    return reinterpret_cast<char*>(CollectivePeers::workspace_of<Team>(owner)) + offset;
  }

  [[nodiscard]] WPL_ON_GPU char* input_for(int rank, Word at) const {
    return plan_.input + rank * plan_.input_stride + at;
  }
  [[nodiscard]] WPL_ON_GPU char* output_from(int rank, Word at) const {
    return plan_.output + rank * plan_.output_stride + at;
  }

  /// Visits the peers in the mask `ranks`. Each rank starts at a different one, to spread the load.
  template <class Visit>
  WPL_ON_GPU void for_each_of(std::uint32_t ranks, Visit visit) const {
    WPL_ROLLED
    for (int distance = 1; distance < peers_.size(); ++distance) {
      const int past = peers_.rank() + distance;
      if (const int peer = past < peers_.size() ? past : past - peers_.size();
          (ranks >> peer & 1) != 0) {
        visit(peer);
      }
    }
  }

  const CollectivePeers& peers_;
  const WorkspacePlan& plan_;
  const unsigned block_;
};

}  // namespace wpl
