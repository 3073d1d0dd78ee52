// The two reduce-scatters from which reductions are planned: direct on one machine, and by a ring.
#pragma once

#include <functional>

#include "coll/host/plan.hpp"

namespace wpl::coll {

class ReducePlanner {
 public:
  ReducePlanner(const Task& task, Plan& plan);

  /// How many elements one rank may own in a stage, if each takes so much scratch memory. Across
  /// machines they are cut into `hops` messages.
  [[nodiscard]] std::uint64_t most_owned(std::uint64_t scratch_for_each, std::uint64_t hops) const;

  /// How many elements one message within this machine carries.
  [[nodiscard]] std::uint64_t segment_count() const noexcept { return segment_count_; }

  [[nodiscard]] std::uint64_t bytes(std::uint64_t count, bool is_partial = false) const noexcept {
    return count * (is_partial ? arithmetic_.partial_bytes : arithmetic_.element_bytes);
  }
  [[nodiscard]] Values at(Values values, std::uint64_t index) const noexcept {
    return {values.place + bytes(index, values.is_partial), values.is_partial};
  }

  /// Returns what this rank gives for a span of its input: the input itself, or for a
  /// pre-multiplied sum its products, which it plans.
  [[nodiscard]] Values contribution(Span span);

  /// The scratch memory that contribution() takes for so many elements.
  [[nodiscard]] std::uint64_t contribution_scratch(std::uint64_t count) const noexcept {
    return task_.call.signature.premultiplies() ? bytes(count) : 0;
  }

  /// The first `owners` ranks of this machine each get all its ranks' input for a span, the first
  /// of which is the longest. Ours is reduced into `to`, and `then` is given each segment in turn.
  void on_machine(int owners, const std::function<Span(int place)>& span_of, Values to,
                  const std::function<void(Span segment)>& then);

  struct Ring {
    int own;
    int members;
    int previous_rank;
    int next_rank;
    bool previous_has_partials;
  };

  /// Each member gets the final result for a span, after it has been round the others.
  /// `values_of` gives ours, and is called once for each member's span.
  void by_ring(const Ring& ring, const std::function<Values(Span span)>& values_of,
               const std::function<Span(int member)>& span_of, Place to);

 private:
  const Task& task_;
  Plan& plan_;
  const Arithmetic& arithmetic_;
  const std::uint64_t segment_count_;
};

}  // namespace wpl::coll
