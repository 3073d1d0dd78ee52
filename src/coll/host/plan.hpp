// What a rank does in one stage of a collective. An algorithm writes it, and an Executor does it.
#pragma once

#include <vector>

#include "coll/call.hpp"
#include "coll/topology.hpp"

namespace wpl::coll {

struct Place {
  Place() = default;
  explicit Place(const void* on_host) : address(reinterpret_cast<std::uintptr_t>(on_host)) {}
  Place(const Range& range)  // NOLINT(google-explicit-constructor)
      : address(reinterpret_cast<std::uintptr_t>(range.data)),
        allocation(range.is_on_gpu() ? &range.allocation : nullptr) {}

  [[nodiscard]] Place operator+(std::uint64_t bytes) const noexcept {
    Place further = *this;
    further.address += bytes;
    return further;
  }
  [[nodiscard]] std::byte* data() const noexcept {
    return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  std::uintptr_t address = 0;
  const Allocation* allocation = nullptr;
};

/// Elements, or partial results.
struct Values {
  Place place;
  bool is_partial = false;
};

/// `to` is `own` combined with what some receives bring, in their order.
struct Reduce {
  Values to;
  Values own;
  Values first;  ///< Where the first receive lands. The others follow, `stride` bytes apart.
  std::uint64_t stride;
  std::size_t first_receive;
  std::size_t receives;
  std::uint64_t count;
  Place between;                ///< Has room for the partial results, if `to` does not.
  std::uint64_t own_place = 0;  ///< On a GPU, so many of the receives come before `own`.
};

/// `to` is `count` elements at `from`, multiplied by the call's factor. It may be `from` itself.
struct Premultiply {
  Place to;
  Place from;
  std::uint64_t count;
};

/// All of a stage's receives are posted first, and then its steps are taken in order. So whatever
/// the rank in the earliest stage waits for has somewhere to land, and flow control cannot stop it.
/// A message of no bytes is left out on both sides.
class Plan {
 public:
  struct Message {
    int peer;
    Place place;
    std::uint64_t bytes;
  };

  struct Step {
    enum Kind { kSend, kAwaitReceive, kAwaitSend, kCopy, kPremultiply, kReduce };
    Kind kind;
    std::size_t index;  ///< In the list for its kind.
  };

  struct HostCopy {
    std::byte* to;
    const std::byte* from;
    std::uint64_t bytes;
  };

  void clear(Place scratch, int own_rank) noexcept;

  /// Returns scratch memory of the same kind as the call's input. It lasts until the stage ends.
  [[nodiscard]] Place take_scratch(std::uint64_t bytes) noexcept;
  [[nodiscard]] std::uint64_t scratch_bytes() const noexcept { return scratch_bytes_; }

  /// Both return an index. A peer's messages are matched in order.
  std::size_t receive(int source, Place to, std::uint64_t bytes);
  std::size_t send(int dest, Place from, std::uint64_t bytes);

  void await_receive(std::size_t index) { steps.push_back({Step::kAwaitReceive, index}); }
  void await_send(std::size_t index) { steps.push_back({Step::kAwaitSend, index}); }

  /// A copy that involves a GPU is a message to this rank, and may last until the stage ends.
  void copy(Place to, Place from, std::uint64_t bytes);

  /// Each of these two is complete before the next step starts.
  void premultiply(const Premultiply& premultiply);
  void reduce(const Reduce& reduce);

  std::vector<Message> receives;
  std::vector<Message> sends;
  std::vector<HostCopy> copies;
  std::vector<Premultiply> premultiplications;
  std::vector<Reduce> reductions;
  std::vector<Step> steps;

 private:
  Place scratch_;
  std::uint64_t scratch_bytes_ = 0;
  int rank_ = 0;
};

/// The most scratch memory of a stage. It is allocated once on a GPU, and as needed on the host.
/// Where a GPU's is part of a workspace, it is shorter.
inline constexpr std::uint64_t kScratchBytes = std::uint64_t{32} << 20;

/// An algorithm's input. The buffers, the lists, the signature's flags and this rank's position in
/// `topology` differ between ranks. An algorithm chooses its pattern of messages by `flags`, which
/// all ranks share.
struct Task {
  const Call& call;
  const Topology& topology;
  std::uint8_t flags;                 ///< The union of the ranks' Signature flags.
  std::vector<std::uint64_t>& state;  ///< Host memory that lasts from stage to stage.
  std::uint64_t gpu_scratch_bytes;    ///< The length of a GPU's scratch, on every rank.

  [[nodiscard]] bool any_is_on_gpu() const noexcept { return (flags & Signature::kOnGpu) != 0; }
  [[nodiscard]] std::uint64_t scratch_bytes() const noexcept {
    return any_is_on_gpu() ? gpu_scratch_bytes : kScratchBytes;
  }
};

struct Span {
  std::uint64_t first;
  std::uint64_t count;

  /// Returns one of `shares` nearly equal ranges.
  [[nodiscard]] Span share(std::uint64_t index, std::uint64_t shares) const noexcept {
    constexpr std::uint64_t kGrain = 64;  // Keeps shares as well aligned as the whole.
    return chunk(index, (count + shares * kGrain - 1) / (shares * kGrain) * kGrain);
  }

  /// Returns one of the range's chunks of `most` elements. Those past its end are empty.
  [[nodiscard]] Span chunk(std::uint64_t index, std::uint64_t most) const noexcept {
    const std::uint64_t skipped = std::min(count, index * most);
    return {first + skipped, std::min(most, count - skipped)};
  }

  [[nodiscard]] std::uint64_t chunks(std::uint64_t most) const noexcept {
    return (count + most - 1) / most;
  }
};

struct StageInfo {
  const char* path;
  bool is_last;
};

/// An algorithm plans one stage, and algorithm_for() in executor.cpp selects it. The first stage
/// must have a message, even if empty, for each peer of any stage, so that a failure reaches them.
/// To find those peers, Executor::partners() plans it with no flags and no scratch memory, so
/// planning must touch no buffer.
using Algorithm = StageInfo(const Task& task, std::uint64_t stage, Plan& plan);
Algorithm plan_broadcast;
Algorithm plan_allreduce;  ///< It also plans a reduce.
Algorithm plan_reduce_scatter;
Algorithm plan_gather;  ///< It also plans a scatter.
Algorithm plan_allgather;
Algorithm plan_alltoall;  ///< It also plans an all-to-all-v.

}  // namespace wpl::coll
