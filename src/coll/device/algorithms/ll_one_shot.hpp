// LL one-shot, for the shortest calls. Each thread stores 8 bytes of each peer's part in that
// peer's workspace as an LL pair, whose flag is the collective's count, so it needs no fence and no
// signal. It then polls for the same 8 bytes of each peer, and reduces them or copies them out.
//
// Such a kernel's time is mostly that of its instructions, so all that is rare is out of line.
#pragma once

#include <warpline/detail/send_source.hpp>

#include "coll/device/peers.hpp"
#include "coll/device/reduce.hpp"

namespace wpl {

template <class Team>
class LlOneShot {
  using Word = on_gpu::Word;

 public:
  /// It starts to load the input, which needs neither the directory nor the collective's number.
  WPL_ON_GPU LlOneShot(Team team, const WorkspacePlan& plan, int rank, BlockPlace block)
      : team_(team),
        plan_(plan),
        bytes_(static_cast<unsigned>(plan.part_bytes)),
        step_(8 * block.count * team.threads()),
        at_(8 * (block.index * team.threads() + team.thread())) {
    own_ = at_ < bytes_ && plan.to != 0 ? read(rank, at_) : 0;
  }

  WPL_ON_GPU void send(const CollectivePeers& peers) const {
    const int rank = peers.rank();
    const std::uint32_t receivers = plan_.to & ~(1U << rank);
    WPL_ROLLED
    for (unsigned at = at_; at < bytes_; at += step_) {
      const unsigned place = place_of(peers, rank, at);
      WPL_ROLLED
      for (std::uint32_t rest = receivers; rest != 0; rest &= rest - 1) {
        const int peer = lowest_bit(rest);
        const Word value = plan_.input_stride == 0 && at == at_ ? own_ : read(peer, at);
        Team::store_pair(CollectivePeers::workspace_of<Team>(peer)->ll_pairs() + place,
                         on_gpu::LlPair::of(flag_of(peers), value));
      }
    }
  }

  [[nodiscard]] WPL_ON_GPU FallbackReason receive(const CollectivePeers& peers) {
    if (const FallbackReason fallback = peers.await_signatures(team_); fallback != kNoFallback) {
      return fallback;
    }
    const bool is_usual = plan_.element_bytes == 0 ||
                          (plan_.type == WPL_TYPE_FLOAT32 && plan_.reduction == WPL_REDUCTION_SUM);
    if (WPL_RARELY(!is_usual)) {
      at_ = reduce_any(*this, peers);
    } else if (plan_.element_bytes != 0) {
      reduce<ReduceTypes<float>>(peers, WPL_REDUCTION_SUM);
    } else {
      copy(peers);
    }
    return WPL_RARELY(!team_.all(at_ >= bytes_)) ? receive_slowly(*this, peers) : kNoFallback;
  }

 private:
  static WPL_ON_GPU int lowest_bit(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __ffs(bits) - 1;
#else
    return __builtin_ctz(bits);
#endif
  }

  [[nodiscard]] static WPL_ON_GPU Word flag_of(const CollectivePeers& peers) {
    return peers.count() % Workspace::kLlPeriod << 32;
  }

  /// Returns the index, among a workspace's pairs, of the one with this offset of `sender`'s part.
  [[nodiscard]] WPL_ON_GPU unsigned place_of(const CollectivePeers& peers, int sender,
                                             unsigned at) const {
    return static_cast<unsigned>(peers.count() % 2) * Workspace::kLlPairs +
           sender * ((bytes_ + 7) / 8) + at / 8;
  }

  /// These two access up to 8 bytes of the input for a rank, or of the output from one.
  [[nodiscard]] WPL_ON_GPU Word read(int rank, unsigned at) const {
    const char* const from = plan_.input + (rank * static_cast<unsigned>(plan_.input_stride) + at);
    return WPL_RARELY(reinterpret_cast<Word>(from) % 4 != 0 || bytes_ - at < 8)
               ? read_ragged(from, bytes_ - at)
               : Team::read_four(from) | Word{Team::read_four(from + 4)} << 32;
  }
  WPL_ON_GPU void write(int rank, Word value) const {
    char* const to = plan_.output + (rank * static_cast<unsigned>(plan_.output_stride) + at_);
    if (WPL_RARELY(reinterpret_cast<Word>(to) % 4 != 0 || bytes_ - at_ < 8)) {
      return write_ragged(to, value, bytes_ - at_);
    }
    Team::write_four(to, on_gpu::ll_data32(value));
    Team::write_four(to + 4, static_cast<std::uint32_t>(value >> 32));
  }
  static WPL_OUT_OF_LINE Word read_ragged(const char* from, unsigned bytes) {
    const on_gpu::SendSource source{from, bytes};
    return source.four_bytes<Team>(0) | Word{source.four_bytes<Team>(4)} << 32;
  }
  static WPL_OUT_OF_LINE void write_ragged(char* to, Word value, unsigned bytes) {
    on_gpu::write_up_to_four<Team>(to, value, bytes);
    on_gpu::write_up_to_four<Team>(to + 4, value >> 32, bytes > 4 ? bytes - 4 : 0);
  }

  /// Gets this thread's next bytes from a rank, which may be this one, polling for a while.
  WPL_ON_GPU bool try_take(const CollectivePeers& peers, int rank, Word& value) const {
    if (rank == peers.rank()) {
      value = at_ < step_ ? own_ : read(rank, at_);
      return true;
    }
    const on_gpu::LlPair* const from = plan_.own->ll_pairs() + place_of(peers, rank, at_);
    WPL_ROLLED
    for (unsigned polls = 0; polls < CollectivePeers::kFastPolls; ++polls) {
      if (const on_gpu::LlPair pair = Team::load_pair(from); pair.has(flag_of(peers))) {
        value = pair.value();
        return true;
      }
    }
    return false;
  }

  /// These two move `at_` past the end, or up to the first bytes that have not come.
  WPL_ON_GPU void copy(const CollectivePeers& peers) {
    WPL_ROLLED
    for (; at_ < bytes_; at_ += step_) {
      WPL_ROLLED
      for (std::uint32_t rest = plan_.from; rest != 0; rest &= rest - 1) {
        Word value = 0;
        if (!try_take(peers, lowest_bit(rest), value)) {
          return;
        }
        write(lowest_bit(rest), value);
      }
    }
  }
  template <class Types>
  WPL_ON_GPU void reduce(const CollectivePeers& peers, wpl_reduction reduction) {
    WPL_ROLLED
    for (at_ = plan_.from != 0 ? at_ : bytes_; at_ < bytes_; at_ += step_) {
      Accumulator<Types, Word> sums{};
      WPL_ROLLED
      for (int rank = 0; rank < peers.size(); ++rank) {
        Word value = 0;
        if (!try_take(peers, rank, value)) {
          return;
        }
        Accumulator<Types, Word> next;
        next.widen(value);
        rank == 0 ? void(sums = next) : sums.add(next, reduction);
      }
      write(0, sums.finish(reduction, peers.size()));
    }
  }

  static WPL_OUT_OF_LINE unsigned reduce_any(LlOneShot self, CollectivePeers peers) {
    const auto reduction = static_cast<wpl_reduction>(self.plan_.reduction);
    visit_types(static_cast<wpl_type>(self.plan_.type), reduction,
                [&](auto types) { self.template reduce<decltype(types)>(peers, reduction); });
    return self.at_;
  }

  /// The team waits for the pairs of one thread that lacks some, and then all try again.
  static WPL_OUT_OF_LINE FallbackReason receive_slowly(LlOneShot self, CollectivePeers peers) {
    auto& missing = Team::template of_block<volatile unsigned>();
    for (;;) {
      if (self.at_ < self.bytes_) {
        missing = self.at_;
      }
      if (self.team_.all(self.at_ >= self.bytes_)) {
        return kNoFallback;
      }
      const on_gpu::LlPair* const first =
          self.plan_.own->ll_pairs() + self.place_of(peers, 0, missing);
      const PeerFlags pairs{&first->low,    Word{2} * ((self.bytes_ + 7) / 8),
                            flag_of(peers), Word{1} << 32,
                            true,           self.plan_.from};
      if (const FallbackReason fallback = peers.await(self.team_, pairs); fallback != kNoFallback) {
        return fallback;
      }
      self.plan_.element_bytes != 0 ? void(self.at_ = reduce_any(self, peers)) : self.copy(peers);
    }
  }

  const Team team_;
  const WorkspacePlan& plan_;
  const unsigned bytes_;  ///< Of a part.
  const unsigned step_;
  unsigned at_;  ///< The offset in a part of this thread's next bytes.
  Word own_;     ///< Its first bytes of the input for this rank.
};

}  // namespace wpl
