#pragma once

#include "coll/device/peers.hpp"
#include "coll/device/sum_loop.hpp"

namespace wpl {

struct ChunkCopy {
  char* to;
  const char* from;
  unsigned bytes;
};

template <class Team>
WPL_OUT_OF_LINE void copy_unaligned(unsigned thread, unsigned threads, char* to, const char* from,
                                    unsigned bytes) {
  const on_gpu::CopyLoop<4, unsigned, CacheHint::kFresh, CacheHint::kNone, Team> loop{
      {thread, threads}};
  loop.template copy<on_gpu::Edges::kLooped>(to, from, bytes);
}

/// The user's side is accessed as streaming data, so that it does not evict the workspaces from L2.
template <bool kIsFromUser, class Team>
WPL_ON_GPU void copy_chunk(unsigned thread, unsigned threads, char* to, const char* from,
                           unsigned bytes) {
  const on_gpu::ThreadPlace place{thread, threads};
  const bool is_aligned =
      (reinterpret_cast<on_gpu::Word>(to) | reinterpret_cast<on_gpu::Word>(from)) % 16 == 0;
  const unsigned even = is_aligned ? bytes / 16 * 16 : 0;
  constexpr CacheHint kLoadHint = kIsFromUser ? CacheHint::kStreaming : CacheHint::kFresh;
  constexpr CacheHint kStoreHint = kIsFromUser ? CacheHint::kNone : CacheHint::kStreaming;
  constexpr unsigned kUnits = Team::kUnitsInFlight;
  using Batch = on_gpu::Batch<kUnits, unsigned, Team>;
  Batch::for_each(place, even / 16, [&](const Batch& batch, unsigned origin) {
    Pack16 units[kUnits];  // NOLINT(modernize-avoid-c-arrays): std::array is for hosts.
    batch.template load_all<kLoadHint>(units, reinterpret_cast<const Pack16*>(from) + origin);
    batch.template store<kStoreHint>(reinterpret_cast<Pack16*>(to) + origin, units);
  });
  if (WPL_RARELY(even != bytes)) {
    copy_unaligned<Team>(thread, threads, to + even, from + even, bytes - even);
  }
}

/// Returns the block's copy of Workspace::parts.
template <class Team>
WPL_ON_GPU Workspace::Parts& block_parts() {
  return Team::template of_block<Workspace::Parts>();
}

/// The copies and reductions of the chunks in one set of a lane's buffers. `at` is a chunk's offset
/// in a part.
class LaneChunks {
  using Word = on_gpu::Word;

 public:
  WPL_ON_GPU LaneChunks(const CollectivePeers& peers, unsigned buffers)
      : peers_(peers), plan_(peers.plan()), buffers_(buffers) {}

  template <class Team>
  WPL_ON_GPU void send(Team team, Word at) const {
    if (WPL_RARELY(premultiplies())) {
      return send_premultiplied(team, peers_, buffers_, at);
    }
    if (plan_.fans_out) {
      return fan_out(team, peers_, buffers_, at);
    }
    copy_with<true>(team, plan_.to & others(), plan_.chunk_bytes, [&](int peer) {
      return ChunkCopy{buffer_of<Team>(peers_.rank(), peer), input_for(peer, at), length(peer, at)};
    });
  }

  /// A reduction needs prepare_sum() and a sync first.
  template <class Team>
  WPL_ON_GPU void receive(Team team, Word at) const {
    const int rank = peers_.rank();
    const unsigned bytes = length(rank, at);
    if (plan_.element_bytes == 0) {
      const std::uint32_t from_ranks = plan_.fans_out ? plan_.from & others() : plan_.from;
      copy_with<false>(team, from_ranks, plan_.chunk_bytes, [&](int peer) {
        const char* const from = peer != rank ? buffer_of<Team>(peer, rank) : input_for(rank, at);
        return ChunkCopy{output_from(peer, at), from, bytes};
      });
    } else if (plan_.from != 0) {
      if (WPL_RARELY(premultiplies())) {
        copy_premultiplied(team, output_from(rank, at), input_for(rank, at), bytes, plan_.type,
                           plan_.factor);
        team.sync();
      }
      const bool is_aligned = (reinterpret_cast<Word>(plan_.input) |
                               reinterpret_cast<Word>(plan_.output) | plan_.input_stride) %
                                  16 ==
                              0;
      const unsigned even =
          is_aligned && has_sum_loop(plan_.type, plan_.reduction) ? bytes / 16 * 16 : 0;
      if (even != 0) {
        sum_units(team, plan_, peers_.size(), even);
      }
      if (WPL_RARELY(even != bytes)) {
        reduce_rest(team, peers_, even, bytes);
      }
    }
  }

  /// The team's first threads do it, while the last poll the peers.
  template <class Team>
  WPL_ON_GPU void prepare_sum(Team team, Word at) const {
    const int rank = peers_.rank();
    SumOperands& operands = block_operands<Team>();
    WPL_ROLLED
    for (auto each = static_cast<int>(team.thread()); each < peers_.size();
         each += team.threads()) {
      operands.sources[each] = each != rank      ? buffer_of<Team>(each, rank)
                               : premultiplies() ? output_from(rank, at)
                                                 : input_for(rank, at);
    }
    if (team.is_leader()) {
      operands.keeps_output = plan_.output == nullptr;  // The root of a reduce will fetch it.
      operands.output =
          operands.keeps_output ? buffer_of<Team>(plan_.root, rank) : output_from(rank, at);
      operands.in_workspace = others();
      operands.overwrites_sources = plan_.are_all_gathering;
    }
  }

  template <class Team>
  WPL_ON_GPU void gather_results(Team team, Word at) const {
    copy_with<false>(team, others(), plan_.chunk_bytes, [&](int peer) {
      return ChunkCopy{output_from(peer, at), buffer_of<Team>(peers_.rank(), peer),
                       length(peer, at)};
    });
    team.sync();
  }

  /// Makes a copy of up to `most_bytes` for each rank in a mask, unless it would be onto itself.
  /// The team splits up for short ones, so that their latencies overlap. Each rank starts at a
  /// different peer, to spread the load.
  template <bool kIsFromUser, class Team, class CopyFor>
  WPL_ON_GPU void copy_with(Team team, std::uint32_t ranks, unsigned most_bytes,
                            CopyFor copy_for) const {
    const int count = peers_.size() - ((ranks >> peers_.rank() & 1) != 0 ? 0 : 1);
    unsigned threads = team.threads();
    int groups = 1;
    WPL_ROLLED
    for (; groups < count && threads >= 64 && threads * 64 >= most_bytes; groups *= 2) {
      threads /= 2;
    }
    WPL_ROLLED
    for (int distance = static_cast<int>(team.thread() * groups / team.threads()) + 1;
         distance <= count; distance += groups) {
      const int past = peers_.rank() + distance;
      const int peer = past < peers_.size() ? past : past - peers_.size();
      if (const ChunkCopy copy = copy_for(peer); (ranks >> peer & 1) != 0 && copy.to != copy.from) {
        copy_chunk<kIsFromUser, Team>(team.thread() & (threads - 1), threads, copy.to, copy.from,
                                      copy.bytes);
      }
    }
  }

  /// Returns the length of the chunk at offset `at` of the part that `owner` receives.
  [[nodiscard]] WPL_ON_GPU unsigned length(int owner, Word at) const {
    return length(owner, at, plan_.chunk_bytes);
  }
  [[nodiscard]] WPL_ON_GPU unsigned length(int owner, Word at, unsigned chunk_bytes) const {
    const Word first = owner * plan_.part_bytes;
    Word end = plan_.part_bytes;
    if (plan_.whole_bytes != 0 && first + end > plan_.whole_bytes) {
      end = first < plan_.whole_bytes ? plan_.whole_bytes - first : 0;
    }
    end = at + chunk_bytes < end ? at + chunk_bytes : end;
    return static_cast<unsigned>(end > at ? end - at : 0);
  }

  /// Returns the buffer in `owner`'s workspace for `sender`'s chunk. One set's buffers lie side by
  /// side, in the order of ranks.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU char* buffer_of(int sender, int owner) const {
    const unsigned first =
        plan_.algorithm == DeviceAlgorithm::kPipelined
            ? Workspace::kPipelinedOffset
            : Workspace::kShortOffset +
                  static_cast<unsigned>(peers_.count() % 2) * Workspace::kShortBytes;
    const unsigned place = buffers_ * (peers_.size() - 1) + sender - (sender > owner ? 1 : 0);
    const unsigned offset = first + place * plan_.chunk_bytes;
    return reinterpret_cast<char*>(CollectivePeers::workspace_of<Team>(owner)) + offset;
  }

  [[nodiscard]] WPL_ON_GPU char* input_for(int rank, Word at) const {
    return plan_.input + rank * plan_.input_stride + at;
  }
  [[nodiscard]] WPL_ON_GPU char* output_from(int rank, Word at) const {
    return plan_.output + rank * plan_.output_stride + at;
  }

  [[nodiscard]] WPL_ON_GPU std::uint32_t others() const {
    return ((1U << peers_.size()) - 1) ^ 1U << peers_.rank();
  }

 private:
  [[nodiscard]] WPL_ON_GPU bool premultiplies() const {
    return plan_.reduction == WPL_REDUCTION_PREMULTIPLIED_SUM;
  }

  template <class Team>
  static WPL_OUT_OF_LINE void send_premultiplied(Team team, CollectivePeers peers, unsigned buffers,
                                                 Word at) {
    const WorkspacePlan& plan = peers.plan();
    const LaneChunks chunks(peers, buffers);
    WPL_ROLLED
    for (int peer = 0; peer < peers.size(); ++peer) {
      if (((plan.to & chunks.others()) >> peer & 1) != 0) {
        copy_premultiplied(team, chunks.buffer_of<Team>(peers.rank(), peer),
                           chunks.input_for(peer, at), chunks.length(peer, at), plan.type,
                           plan.factor);
      }
    }
  }

  /// It also writes this rank's own output, so the signatures must have agreed.
  template <class Team>
  static WPL_OUT_OF_LINE void fan_out(Team team, CollectivePeers peers, unsigned buffers, Word at) {
    const LaneChunks chunks(peers, buffers);
    const int rank = peers.rank();
    const auto* const input = reinterpret_cast<const Pack16*>(chunks.input_for(rank, at));
    auto* const output = reinterpret_cast<Pack16*>(chunks.output_from(rank, at));
    using Batch = on_gpu::Batch<Team::kUnitsInFlight, unsigned, Team>;
    const on_gpu::ThreadPlace place{team.thread(), team.threads()};
    Batch::for_each(place, chunks.length(rank, at) / 16, [&](const Batch& batch, unsigned origin) {
      Pack16 units[Team::kUnitsInFlight];  // NOLINT(modernize-avoid-c-arrays): as in copy_chunk().
      batch.template load_all<CacheHint::kStreaming>(units, input + origin);
      WPL_ROLLED
      for (int past = rank + 1; past < rank + peers.size(); ++past) {
        char* const to =
            chunks.buffer_of<Team>(rank, past < peers.size() ? past : past - peers.size());
        batch.template store<CacheHint::kNone>(reinterpret_cast<Pack16*>(to) + origin, units);
      }
      if (output != input) {
        batch.template store<CacheHint::kStreaming>(output + origin, units);
      }
    });
  }

  /// Reduces the bytes from `first` up to `end` of the block's operands, for any type.
  template <class Team>
  static WPL_OUT_OF_LINE void reduce_rest(Team team, CollectivePeers peers, unsigned first,
                                          unsigned end) {
    const WorkspacePlan& plan = peers.plan();
    if (team.is_leader()) {
      const SumOperands& operands = block_operands<Team>();
      ReduceArgs& args = block_reduce_args<Team>();
      args = {};
      args.to = reinterpret_cast<Word>(operands.output);
      args.own = reinterpret_cast<Word>(operands.sources[peers.rank()]);
      args.own_place = static_cast<Word>(peers.rank());
      args.first_source = reinterpret_cast<Word>(operands.sources[peers.rank() == 0 ? 1 : 0]);
      args.stride = plan.chunk_bytes;
      args.sources = static_cast<Word>(peers.size() - 1);
      args.flags = operands.overwrites_sources ? Word{ReduceArgs::kOverwritesSources} : 0;
      args.type = plan.type;
      args.reduction = plan.reduction;
      args.ranks = static_cast<Word>(peers.size());
    }
    team.sync();
    reduce(team, first / plan.element_bytes, end / plan.element_bytes);
  }

  const CollectivePeers& peers_;
  const WorkspacePlan& plan_;
  const unsigned buffers_;
};

}  // namespace wpl
