// What a benchmark is asked to measure, and what it reports.
//
// This folder is compiled into both `warpline bench` and the MPI program that it is compared with,
// so it uses the standard library and Linux alone.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

namespace warpline::bench {

enum class Test {
  kLatency,
  kBandwidth,
  kMatch,
  kHalo,
  kStartup,
  kPutLatency,
  kPut,
  kGet,
  kPaged,
  kAllreduce,
  kAllgather,
  kAlltoall,
  kBroadcast,
  kBarrier
};

constexpr bool is_collective(Test test) { return test >= Test::kAllreduce; }
constexpr bool is_one_sided(Test test) { return test >= Test::kPutLatency && !is_collective(test); }

/// Its sizes are not bytes, but queue depths or the cells along a cube's edge.
constexpr bool has_counts(Test test) { return test == Test::kMatch || test == Test::kHalo; }

/// What the ranks do with a payload besides sending it.
enum class Handling { kUntouched, kTouched, kValidated };

inline constexpr std::size_t kMiB = std::size_t{1} << 20;
inline constexpr std::size_t kFullWindow = 64;
inline constexpr std::size_t kMatchBytes = 8;

/// Matches between two replies: enough to hide the reply, and few enough for a peer's eager queue.
inline constexpr std::size_t kMatchGroup = 250;

/// In a running kernel, one thread sends messages up to this size, and a whole block larger ones.
inline constexpr std::size_t kOneThreadBytes = 16;

struct Plan {
  Test test = Test::kLatency;
  Handling handling = Handling::kUntouched;
  std::vector<std::size_t> sizes;  ///< Bytes, or what has_counts() says.
  int ranks = 2;                   ///< That take part in a collective.
  double seconds = 0;              ///< Of timed work for each row.
  double quiet_s = 0;              ///< An untimed pause before each step.
  /// A window holds fewer than kFullWindow messages when they would add up to more than this.
  std::size_t window_bytes = 64 * kMiB;
  /// A pass of kMatch is cut short after this long.
  double match_budget_s = std::numeric_limits<double>::infinity();
};

struct Row {
  std::size_t size = 0;    ///< The entry of Plan::sizes.
  std::size_t window = 1;  ///< Messages between two replies.
  std::string path;
  double median_us = 0;  ///< For each message of one pair.
  double p99_us = 0;
  double first_us = 0;  ///< As the median, but of the first batch alone.
  std::size_t batches = 0;
  bool partial = false;  ///< The match budget ran out in the first batch.
  std::optional<double> probe_before_ns;
  std::optional<double> probe_after_ns;
  std::optional<double> cpu_share;  ///< Of one core, by all threads of the busiest rank.
  std::size_t resident_bytes = 0;   ///< kStartup only.
};

/// One collective, in parts of `bytes`. An allreduce is a sum of 32-bit numbers.
struct CollectiveCall {
  Test test;
  std::byte* input;
  std::byte* output;  ///< A broadcast has only this.
  std::size_t bytes;
  int root;
  bool has_integers;
};

/// Pairs count their payloads from far apart, so that one which reaches the wrong pair is noticed.
inline std::uint64_t first_number_of(int pair) {
  return static_cast<std::uint64_t>(pair) * 1'000'000'000'000;
}

inline std::size_t window_for(const Plan& plan, std::size_t bytes) {
  return std::clamp<std::size_t>(plan.window_bytes / std::max<std::size_t>(bytes, 1), 1,
                                 kFullWindow);
}

/// A face, an edge or a corner of a cube, among the others in one buffer.
struct HaloSide {
  std::size_t offset;
  std::size_t bytes;
};
inline constexpr std::size_t kHaloSides = 26;

/// The messages of LLNL's Comb, with its three doubles in a cell.
inline std::array<HaloSide, kHaloSides> halo_sides(std::size_t cells) {
  constexpr std::size_t kCellBytes = 24;
  constexpr std::size_t kFaces = 6;
  constexpr std::size_t kEdges = 12;
  std::array<HaloSide, kHaloSides> sides{};
  for (std::size_t i = 0, offset = 0; i < kHaloSides; offset += sides[i++].bytes) {
    sides[i] = {offset, kCellBytes * (i < kFaces            ? cells * cells
                                      : i < kFaces + kEdges ? cells
                                                            : 1)};
  }
  return sides;
}

inline std::size_t halo_bytes(std::size_t cells) {
  const HaloSide last = halo_sides(cells).back();
  return last.offset + last.bytes;
}

/// How many pages kPaged takes at a time.
inline std::size_t pages_for(const Plan& plan, std::size_t bytes) {
  constexpr std::size_t kMostPages = 65536;
  const std::size_t room = std::min(plan.window_bytes, 1024 * kMiB);
  return std::clamp<std::size_t>(room / std::max<std::size_t>(bytes, 1), 1, kMostPages);
}

/// How far apart the buffers of a window lie. Untouched messages share one, as is customary.
inline std::size_t stride_for(const Plan& plan, std::size_t bytes) {
  return plan.handling == Handling::kUntouched ? 0 : bytes;
}

/// Where a ping-pong receives, counted from where it sends. Messages too large for any cache use
/// one buffer for both, which halves the memory that a run of several GiB needs.
inline std::size_t inbox_offset(std::size_t bytes) {
  constexpr std::size_t kPage = 4096;
  return bytes > 256 * kMiB ? 0 : (bytes + kPage - 1) / kPage * kPage;
}

/// Where a collective's output is, counted from its input.
inline std::size_t output_offset(const Plan& plan, std::size_t bytes) {
  constexpr std::size_t kPage = 4096;
  return (bytes * (plan.test == Test::kAlltoall ? plan.ranks : 1) + kPage - 1) / kPage * kPage;
}

inline std::size_t row_bytes(const Plan& plan, std::size_t size) {
  if (is_collective(plan.test)) {
    const bool has_all = plan.test == Test::kAllgather || plan.test == Test::kAlltoall;
    return output_offset(plan, size) + size * (has_all ? plan.ranks : 1);
  }
  if (plan.test == Test::kMatch) {
    return size * kMatchBytes;
  }
  if (plan.test == Test::kHalo) {
    return inbox_offset(halo_bytes(size)) + halo_bytes(size);
  }
  if (plan.test == Test::kPaged) {
    return size * pages_for(plan, size);
  }
  if (plan.test == Test::kBandwidth || plan.test == Test::kPut || plan.test == Test::kGet) {
    return stride_for(plan, size) * (window_for(plan, size) - 1) + size;
  }
  return inbox_offset(size) + size;
}

/// The memory that a rank needs for all of the plan's rows; never 0.
inline std::size_t arena_bytes(const Plan& plan) {
  std::size_t bytes = 1;
  for (const std::size_t size : plan.sizes) {
    bytes = std::max(bytes, row_bytes(plan, size));
  }
  return bytes;
}

}  // namespace warpline::bench
