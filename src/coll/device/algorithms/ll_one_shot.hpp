// LL one-shot, for the shortest calls. Each thread stores 8 bytes of each peer's part in that
// peer's workspace as an LL pair, whose flag is the collective's count, so it needs no fence and no
// signal. It then polls for the same 8 bytes of each peer, and reduces them or copies them out.
//
// This is the general form, and ll_one_pass.hpp has the usual case.
#pragma once

#include <warpline/detail/send_source.hpp>

#include "coll/device/peers.hpp"
#include "coll/device/reduce.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace wpl {

/// Where a collective's pairs lie in a workspace, and their flag.
struct LlPlaces {
  WPL_ON_GPU explicit LlPlaces(const CollectivePeers& peers)
      : flag(peers.count() % Workspace::kLlPeriod << 32),
        first(static_cast<unsigned>(peers.count() % 2) * Workspace::kLlPairs),
        pairs_per_part((static_cast<unsigned>(peers.plan().part_bytes) + 7) / 8) {}

  /// Returns the pair with this offset of `sender`'s part.
  [[nodiscard]] WPL_ON_GPU on_gpu::LlPair* in(Workspace* workspace, int sender, unsigned at) const {
    return workspace->ll_pairs() + (first + sender * pairs_per_part + at / 8);
  }

  on_gpu::Word flag;
  unsigned first;
  unsigned pairs_per_part;
};

/// Reduces 8 bytes of each rank, for any type.
inline WPL_OUT_OF_LINE on_gpu::Word reduce_words(const on_gpu::Word* values, int ranks,
                                                 wpl_type type, wpl_reduction reduction) {
  return visit_types(type, reduction, [&](auto types) {
    Accumulator<decltype(types), on_gpu::Word> sums;
    sums.widen(values[0]);
    WPL_ROLLED
    for (int rank = 1; rank < ranks; ++rank) {
      decltype(sums) next;
      next.widen(values[rank]);
      sums.add(next, reduction);
    }
    return sums.finish(reduction, ranks);
  });
}

template <class Team>
class LlOneShot {
  using Word = on_gpu::Word;

 public:
  WPL_ON_GPU LlOneShot(Team team, const CollectivePeers& peers, BlockPlace lane)
      : team_(team),
        peers_(peers),
        plan_(peers.plan()),
        places_(peers),
        bytes_(static_cast<unsigned>(plan_.part_bytes)),
        step_(8 * lane.count * team.threads()),
        at_(8 * (lane.index * team.threads() + team.thread())) {}

  WPL_ON_GPU void send() const {
    WPL_ROLLED
    for (unsigned at = at_; at < bytes_; at += step_) {
      WPL_ROLLED
      for (int peer = 0; peer < peers_.size(); ++peer) {
        if (peer != peers_.rank() && (plan_.to >> peer & 1) != 0) {
          Team::store_pair(places_.in(CollectivePeers::workspace_of<Team>(peer), peers_.rank(), at),
                           on_gpu::LlPair::of(places_.flag, read(peer, at)));
        }
      }
    }
  }

  /// The signatures must have agreed. The team waits for the pairs of one thread that lacks some,
  /// and then all try again.
  [[nodiscard]] WPL_ON_GPU FallbackReason receive() {
    auto& missing = Team::template of_block<volatile unsigned>();
    for (;;) {
      while (at_ < bytes_ && (plan_.from == 0 || try_take())) {
        at_ += step_;
      }
      if (at_ < bytes_) {
        missing = at_;
      }
      if (team_.all(at_ >= bytes_)) {
        return kNoFallback;
      }
      const PeerFlags pairs{&places_.in(plan_.own, 0, missing)->low,
                            Word{2} * places_.pairs_per_part,
                            places_.flag,
                            Word{1} << 32,
                            true,
                            plan_.from};
      if (const FallbackReason fallback = peers_.await(team_, pairs); fallback != kNoFallback) {
        return fallback;
      }
    }
  }

 private:
  /// These two access up to 8 bytes of the input for a rank, or of the output from one.
  [[nodiscard]] WPL_ON_GPU Word read(int rank, unsigned at) const {
    const on_gpu::SendSource source{plan_.input + rank * plan_.input_stride + at, bytes_ - at};
    return source.four_bytes<Team>(0) | Word{source.four_bytes<Team>(4)} << 32;
  }
  WPL_ON_GPU void write(int rank, Word value) const {
    char* const to = plan_.output + rank * plan_.output_stride + at_;
    on_gpu::write_up_to_four<Team>(to, value, bytes_ - at_);
    on_gpu::write_up_to_four<Team>(to + 4, value >> 32, bytes_ - at_ > 4 ? bytes_ - at_ - 4 : 0);
  }

  /// Writes this thread's next bytes of the output, if they have come from every rank.
  WPL_ON_GPU bool try_take() const {
    Word values[Workspace::kMostRanks] = {};
    bool has_all = true;
    WPL_ROLLED
    for (int rank = 0; rank < peers_.size(); ++rank) {
      if ((plan_.from >> rank & 1) != 0) {
        const on_gpu::LlPair pair = rank == peers_.rank()
                                        ? on_gpu::LlPair::of(places_.flag, read(rank, at_))
                                        : Team::load_pair(places_.in(plan_.own, rank, at_));
        has_all &= pair.has(places_.flag);
        values[rank] = pair.value();
      }
    }
    if (has_all && plan_.element_bytes != 0) {
      write(0, reduce_words(values, peers_.size(), plan_.type, plan_.reduction));
    }
    WPL_ROLLED
    for (int rank = 0; has_all && plan_.element_bytes == 0 && rank < peers_.size(); ++rank) {
      if ((plan_.from >> rank & 1) != 0) {
        write(rank, values[rank]);
      }
    }
    return has_all;
  }

  const Team team_;
  const CollectivePeers& peers_;
  const WorkspacePlan& plan_;
  const LlPlaces places_;
  const unsigned bytes_;  ///< Of a part.
  const unsigned step_;
  unsigned at_;  ///< The offset in a part of this thread's next bytes.
};

}  // namespace wpl
// NOLINTEND(modernize-avoid-c-arrays)
