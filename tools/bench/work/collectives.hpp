// The measured loop of the tests of collectives.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "bench/work/plan.hpp"
#include "bench/work/team.hpp"

namespace warpline::bench {

/// A step is one collective, from one buffer into another. A broadcast has one buffer, and the
/// ranks take turns as its root, so that no library can run ahead of its receivers.
template <Messenger M, class Arena>
class Together {
 public:
  Together(const Team<M>& team, Arena& arena, const Plan& plan, std::size_t bytes)
      : messenger_(team.messenger()),
        arena_(arena),
        handling_(plan.handling),
        ranks_(static_cast<std::size_t>(plan.ranks)),
        rank_(static_cast<std::size_t>(team.rank())),
        call_{plan.test,
              arena.data(),
              arena.data() + output_offset(plan, bytes),
              bytes,
              0,
              plan.handling == Handling::kValidated} {
    arena_.produce(part(call_.input, 0), 0);
  }

  [[nodiscard]] std::size_t window() const { return 1; }
  [[nodiscard]] std::size_t messages_per_step() const { return 1; }

  void step() {
    messenger_.run(prepare());
    accept();
  }

  /// The two halves of a step, for whoever starts the collective in another way.
  const CollectiveCall& prepare() {
    number_ += ranks_ * ranks_;
    turn_ = turn_ + 1 == ranks_ ? 0 : turn_ + 1;
    call_.root = static_cast<int>(turn_);
    if (handling_ != Handling::kUntouched) {
      write_input();
    }
    return call_;
  }

  void accept() {
    if (handling_ != Handling::kUntouched) {
      read_output();
    }
  }

 private:
  [[nodiscard]] std::span<std::byte> part(std::byte* buffer, std::size_t index) const {
    return {buffer + index * call_.bytes, call_.bytes};
  }

  /// Two floats that any number of ranks can sum exactly.
  [[nodiscard]] std::uint64_t pair_of_floats(std::size_t times) const {
    const std::size_t value = number_ / (ranks_ * ranks_) % 256 * times;
    return std::bit_cast<std::uint32_t>(static_cast<float>(value)) * std::uint64_t{0x100000001};
  }

  void write(std::span<std::byte> to, std::uint64_t number) {
    handling_ == Handling::kValidated ? arena_.write(to, number) : arena_.produce(to, number);
  }
  void read(std::span<std::byte> from, std::uint64_t number) {
    handling_ == Handling::kValidated ? arena_.check(from, number) : arena_.consume(from, number);
  }

  // A validated allreduce sums integers: one rank's pattern, and the others' zeros.
  void write_input() {
    if (call_.test == Test::kAlltoall) {
      for (std::size_t to = 0; to < ranks_; ++to) {
        write(part(call_.input, to), number_ + rank_ * ranks_ + to);
      }
    } else if (call_.test == Test::kAllgather) {
      write(part(call_.input, 0), number_ + rank_ * ranks_);
    } else if (call_.test == Test::kAllreduce && handling_ == Handling::kTouched) {
      arena_.produce(part(call_.input, 0), pair_of_floats(1));
    } else if (turn_ == rank_) {
      write(part(call_.test == Test::kBroadcast ? call_.output : call_.input, 0), number_);
    } else if (call_.test == Test::kAllreduce) {
      arena_.produce(part(call_.input, 0), 0);
    }
  }

  void read_output() {
    if (call_.test == Test::kAlltoall || call_.test == Test::kAllgather) {
      for (std::size_t from = 0; from < ranks_; ++from) {
        read(part(call_.output, from),
             number_ + from * ranks_ + (call_.test == Test::kAlltoall ? rank_ : 0));
      }
    } else if (call_.test == Test::kAllreduce && handling_ == Handling::kTouched) {
      arena_.consume(part(call_.output, 0), pair_of_floats(ranks_));
    } else {
      read(part(call_.output, 0), number_);
    }
  }

  M& messenger_;
  Arena& arena_;
  const Handling handling_;
  const std::size_t ranks_;
  const std::size_t rank_;
  CollectiveCall call_;
  std::uint64_t number_ = 0;
  std::size_t turn_ = 0;
};

}  // namespace warpline::bench
