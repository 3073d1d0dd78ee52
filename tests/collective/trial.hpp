// One collective, with its buffers and the answer that it should give.
#pragma once

#include <fmt/core.h>

#include <optional>
#include <warpline/collectives.hpp>

#include "collective/reference.hpp"
#include "harness/checks.hpp"

namespace suite {

struct Case {
  wpl_collective_kind kind = WPL_COLLECTIVE_ALLREDUCE;
  std::uint64_t count = 1;  ///< Of a part. In an all-to-all-v, the most.
  wpl_type type = WPL_TYPE_INT32;
  wpl_reduction reduction = WPL_REDUCTION_SUM;
  int root = 0;  ///< Both are left out where the kind has none.
  Kind memory = Kind::kHost;
  bool in_place = false;
  std::size_t misalignment = 0;
  Kind list_memory = Kind::kHost;
  Kind factor_memory = Kind::kHost;

  [[nodiscard]] std::string name() const {
    return fmt::format("kind {}, {} of type {}, reduction {}, root {}, {}{}, misaligned by {}",
                       kind, count, type, reduction, root, suite::name(memory),
                       in_place ? ", in place" : "", misalignment);
  }
};

class Trial {
 public:
  Trial(const Case& what, int rank, int size);

  [[nodiscard]] const wpl_collective& collective() const { return collective_; }

  /// Writes the input again, and blanks the output.
  void reset();

  /// The output is right, and nothing else has changed.
  void check(Where where = {}) const;

 private:
  void expect_part(std::uint64_t at, const std::vector<std::byte>& part);
  void describe_parts(const Case& what, int rank, int size);
  void describe_lists(const Case& what, int rank, int size);

  const Case case_;
  wpl_collective collective_{};
  std::vector<std::byte> given_;  ///< What the two buffers hold before,
  std::vector<std::byte> blank_;
  std::vector<std::byte> wanted_;  ///< and the output afterwards.
  std::vector<std::uint64_t> wanted_counts_;
  std::optional<Payload> input_;
  std::optional<Payload> output_;
  std::optional<Payload> lists_;
  std::optional<Payload> factor_;
};

/// Runs it from the host and checks it. Returns the path.
std::string try_out(Rank& self, const Case& what, Where where = {});

/// Every kind but the barrier.
inline constexpr std::array<wpl_collective_kind, 9> kKindsWithData{
    WPL_COLLECTIVE_BROADCAST,      WPL_COLLECTIVE_REDUCE,   WPL_COLLECTIVE_ALLREDUCE,
    WPL_COLLECTIVE_REDUCE_SCATTER, WPL_COLLECTIVE_GATHER,   WPL_COLLECTIVE_ALLGATHER,
    WPL_COLLECTIVE_SCATTER,        WPL_COLLECTIVE_ALLTOALL, WPL_COLLECTIVE_ALLTOALLV};

}  // namespace suite
