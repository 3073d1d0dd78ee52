// The halo test from the host.
#pragma once

#include <array>
#include <cstddef>
#include <functional>

#include "bench/work/plan.hpp"
#include "bench/work/team.hpp"

namespace warpline::bench {

/// A step is `compute`, if there is one, and then all the messages of both ranks at once.
template <Messenger M, class P>
class Halo {
 public:
  Halo(const Team<M>& team, const P& payloads, std::size_t cells, std::function<void()> compute)
      : messenger_(team.messenger()),
        sent_(payloads),
        received_(payloads),
        compute_(std::move(compute)),
        partner_(team.partner()),
        sides_(halo_sides(cells)),
        bytes_(halo_bytes(cells)),
        outbox_(payloads.memory()),
        inbox_(outbox_ + inbox_offset(bytes_)) {}

  [[nodiscard]] std::size_t window() const { return kHaloSides; }
  [[nodiscard]] std::size_t messages_per_step() const { return 1; }

  void step() {
    for (std::size_t i = 0; i < kHaloSides; ++i) {
      messenger_.irecv(inbox_ + sides_[i].offset, sides_[i].bytes, partner_, own_tag(i),
                       &requests_[i]);
    }
    if (compute_) {
      compute_();
    }
    sent_.prepare(outbox_, bytes_);
    for (std::size_t i = 0; i < kHaloSides; ++i) {
      messenger_.isend(outbox_ + sides_[i].offset, sides_[i].bytes, partner_, own_tag(i),
                       &requests_[kHaloSides + i]);
    }
    messenger_.wait_all(requests_.data(), requests_.size());
    received_.accept(inbox_, bytes_);
  }

 private:
  M& messenger_;
  P sent_;
  P received_;
  std::function<void()> compute_;
  int partner_;
  std::array<HaloSide, kHaloSides> sides_;
  std::size_t bytes_;
  std::byte* outbox_;
  std::byte* inbox_;
  std::array<typename M::Request, 2 * kHaloSides> requests_{};
};

}  // namespace warpline::bench
