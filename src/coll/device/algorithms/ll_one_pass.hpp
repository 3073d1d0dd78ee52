// The usual case of LL one-shot: up to eight ranks, buffers of whole 4-byte words, one pair for
// each thread or two among two ranks, and peers that come promptly. Its time is that of its
// instructions and of its round trips to memory, so it handles nothing else, and has the loads for
// all the ranks in flight together.
//
// It writes no output unless all has come. So the general form can start over after it, and then
// only stores the same pairs again.
#pragma once

#include "coll/device/algorithms/ll_one_shot.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace wpl {

WPL_ON_GPU bool suits_one_pass(const WorkspacePlan& plan, unsigned pairs) {
  const auto bytes = static_cast<unsigned>(plan.part_bytes);
  const auto low_bits = static_cast<unsigned>(reinterpret_cast<on_gpu::Word>(plan.input) |
                                              reinterpret_cast<on_gpu::Word>(plan.output));
  return (low_bits | bytes) % 4 == 0 && bytes <= 8 * pairs;
}

/// One pair for each of a block's threads, among more than half of kRanks ranks.
template <class Team, int kRanks>
class LlOnePass {
  using Word = on_gpu::Word;

 public:
  /// It starts to load the input, which needs neither the directory nor the collective's number.
  WPL_ON_GPU LlOnePass(Team team, const WorkspacePlan& plan, int rank, unsigned block)
      : plan_(plan),
        rank_(rank),
        at_(8 * (block * team.threads() + team.thread())),
        has_pair_(at_ < static_cast<unsigned>(plan.part_bytes)),
        is_whole_(at_ + 4 < static_cast<unsigned>(plan.part_bytes)) {
    if (!has_pair_ || plan.to == 0) {
      return;
    }
    own_ = read(rank);
    if (plan.input_stride != 0) {
      for_each_peer_in(plan.to, [&](int peer) { values_[peer] = read(peer); });
    }
  }

  WPL_ON_GPU void send(const LlPlaces& places) const {
    if (has_pair_) {
      for_each_peer_in(plan_.to, [&](int peer) {
        Team::store_pair(
            places.in(CollectivePeers::workspace_of<Team>(peer), rank_, at_),
            on_gpu::LlPair::of(places.flag, plan_.input_stride != 0 ? values_[peer] : own_));
      });
    }
  }

  /// Returns whether this thread's pair has come from every peer.
  WPL_ON_GPU bool try_gather(const LlPlaces& places) {
    on_gpu::LlPair pairs[kRanks];
    WPL_UNROLLED
    for (on_gpu::LlPair& pair : pairs) {
      pair = on_gpu::LlPair::of(places.flag, own_);
    }
    for_each_peer_in(has_pair_ ? plan_.from : 0, [&](int peer) {
      pairs[peer] = Team::load_pair(places.in(plan_.own, peer, at_));
    });
    bool has_all = true;
    WPL_UNROLLED
    for (int rank = 0; rank < kRanks; ++rank) {
      has_all &= pairs[rank].has(places.flag);
      values_[rank] = pairs[rank].value();
    }
    return has_all;
  }

  WPL_ON_GPU void finish(int ranks) const {
    if (has_pair_ && plan_.element_bytes == 0) {
      WPL_UNROLLED
      for (int rank = 0; rank < kRanks; ++rank) {
        if ((plan_.from >> rank & 1) != 0) {
          write(rank, values_[rank]);
        }
      }
    } else if (has_pair_ && plan_.from != 0) {
      write(0, reduce(ranks));
    }
  }

  [[nodiscard]] WPL_ON_GPU bool has_pair() const { return has_pair_; }

 private:
  template <class Visit>
  WPL_ON_GPU void for_each_peer_in(std::uint32_t ranks, Visit visit) const {
    const std::uint32_t peers = ranks & ~(1U << rank_);
    WPL_UNROLLED
    for (int peer = 0; peer < kRanks; ++peer) {
      if ((peers >> peer & 1) != 0) {
        visit(peer);
      }
    }
  }

  /// These two access this thread's bytes of the input for a rank, or of the output from one.
  [[nodiscard]] WPL_ON_GPU Word read(int rank) const {
    const char* const from = plan_.input + (rank * static_cast<unsigned>(plan_.input_stride) + at_);
    return Team::read_four(from) | Word{is_whole_ ? Team::read_four(from + 4) : 0U} << 32;
  }
  WPL_ON_GPU void write(int rank, Word value) const {
    char* const to = plan_.output + (rank * static_cast<unsigned>(plan_.output_stride) + at_);
    Team::write_four(to, on_gpu::ll_data32(value));
    if (is_whole_) {
      Team::write_four(to + 4, static_cast<std::uint32_t>(value >> 32));
    }
  }

  [[nodiscard]] WPL_ON_GPU Word reduce(int ranks) const {
    if (plan_.reduction == WPL_REDUCTION_SUM && plan_.type == WPL_TYPE_FLOAT32) {
      return sum<ReduceTypes<float>>(ranks);
    }
    if (plan_.reduction == WPL_REDUCTION_SUM && plan_.type == WPL_TYPE_BFLOAT16) {
      return sum<ReduceTypes<Bfloat, float>>(ranks);
    }
    Word copies[kRanks];  // Only these need an address, so the originals stay in registers.
    WPL_UNROLLED
    for (int rank = 0; rank < kRanks; ++rank) {
      copies[rank] = values_[rank];
    }
    return reduce_words(copies, ranks, plan_.type, plan_.reduction);
  }

  template <class Types>
  [[nodiscard]] WPL_ON_GPU Word sum(int ranks) const {
    Accumulator<Types, Word> sums;
    sums.widen(values_[0]);
    WPL_UNROLLED
    for (int rank = 1; rank < kRanks; ++rank) {
      if (rank <= kRanks / 2 || rank < ranks) {
        Accumulator<Types, Word> next;
        next.widen(values_[rank]);
        sums.add(next, WPL_REDUCTION_SUM);
      }
    }
    return sums.finish(WPL_REDUCTION_SUM, ranks);
  }

  const WorkspacePlan& plan_;
  const int rank_;
  const unsigned at_;  ///< The offset in a part of this thread's bytes.
  const bool has_pair_;
  const bool is_whole_;  ///< Otherwise the part ends after four of them.
  Word own_ = 0;         ///< Those of the input for this rank.
  Word values_[kRanks] =
      {};  ///< By rank, the bytes that are to be sent, and later those that came.
};

/// Returns false, in all the threads, if the peers' data and signatures have not come in time.
template <class Team, class First, class... Later>
[[nodiscard]] WPL_ON_GPU bool try_exchange_pairs(Team team, const CollectivePeers& peers,
                                                 First& first, Later&... later) {
  constexpr unsigned kPolls = 4 * CollectivePeers::kFastPolls;
  bool has_all = true;
  if (first.has_pair()) {
    const LlPlaces places(peers);
    (first.send(places), ..., later.send(places));
    unsigned polls = 0;
    WPL_ROLLED
    do {
      has_all = first.try_gather(places);
      ((has_all &= later.try_gather(places)), ...);
    } while (!has_all && polls++ < kPolls);
  }
  if (WPL_RARELY(!team.all(has_all && peers.sees_signatures(team, kPolls)))) {
    return false;
  }
  (first.finish(peers.size()), ..., later.finish(peers.size()));
  return true;
}

}  // namespace wpl
// NOLINTEND(modernize-avoid-c-arrays)
