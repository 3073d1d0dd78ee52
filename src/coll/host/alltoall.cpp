// In an all-to-all, each part goes straight to its rank. If any rank works in place, they go a
// segment at a time, and that rank receives into scratch memory.
//
// An all-to-all-v has two stages before that: it fetches the lists that are on a GPU, and then each
// pair of ranks compares counts.
#include "coll/host/plan.hpp"

namespace wpl::coll {
namespace {

constexpr const char* kAlltoallPath = "collective/direct";
constexpr std::uint64_t kCountStages = 2;

/// A rank sends at most this many long parts ahead of its receives. Each one in flight takes a
/// buffer of the link's, so this keeps the memory from growing with the number of ranks.
constexpr int kMostAhead = 16;
constexpr std::uint64_t kLongPartBytes = 4096;

struct Exchange {
  Span out;
  Span in;
};

/// Returns whether the stage is this rank's last.
template <class ExchangeWith>
bool plan_exchanges(const Task& task, std::uint64_t stage, Plan& plan, ExchangeWith exchange_with) {
  const int rank = task.topology.rank;
  const int size = task.topology.size();
  const bool in_place = task.call.is_in_place();
  const std::uint64_t room = task.any_is_on_gpu() ? task.gpu_scratch_bytes : kScratchBytes / 8;
  const std::uint64_t most_bytes =
      (task.flags & Signature::kInPlace) != 0 ? room / size / 64 * 64 : UINT64_MAX;
  const Place input = task.call.input;
  const Place output = task.call.output;
  bool is_last = true;
  const auto segment_of = [&](Span whole) {
    const Span segment = whole.chunk(stage, most_bytes);
    is_last &= segment.first + segment.count == whole.first + whole.count;
    return segment;
  };
  const std::size_t first_send = plan.sends.size();
  const std::size_t first_receive = plan.receives.size();
  for (int distance = 1; distance < size; ++distance) {
    const int other = (rank + distance) % size;
    const Span in = segment_of(exchange_with(other).in);
    plan.receive(other, in_place ? plan.take_scratch(in.count) : output + in.first, in.count);
  }
  for (int distance = 1; distance < size; ++distance) {
    const int other = (rank + distance) % size;
    const Span out = segment_of(exchange_with(other).out);
    if (const int behind = distance - kMostAhead; behind > 0 && out.count > kLongPartBytes) {
      plan.await_send(first_send + behind - 1);
      plan.await_receive(first_receive + size - behind - 1);
    }
    plan.send(other, input + out.first, out.count);
  }
  for (int distance = 1; in_place && distance < size; ++distance) {
    const Span in = segment_of(exchange_with((rank + distance) % size).in);
    const std::size_t receive = first_receive + distance - 1;
    plan.await_send(first_send + distance - 1);
    plan.await_receive(receive);
    plan.copy(output + in.first, plan.receives[receive].place, in.count);
  }
  if (const Exchange own = exchange_with(rank); stage == 0) {
    plan.copy(output + own.in.first, input + own.out.first, own.out.count);
  }
  return is_last;
}

/// An all-to-all-v's state between stages: its lists, the counts received, and each pair's Counts.
class AlltoallvState {
 public:
  struct Counts {
    std::uint64_t count;  ///< How many elements it sends.
    std::uint64_t room;
    std::uint64_t takes_fewer;
  };

  explicit AlltoallvState(const Task& task)
      : call_(task.call), size_(static_cast<std::size_t>(task.topology.size())), all_(task.state) {}

  void fetch(Plan& plan) {
    all_ = call_.lists->values;
    all_.resize((Lists::kLists + 1 + 2 * kCountsWords) * size_);
    for (std::size_t which = 0; which < Lists::kLists; ++which) {
      if (const Range& given = call_.lists->given[which]; given.is_on_gpu()) {
        plan.copy(Place(&at(which, 0)), given, given.bytes);
      }
    }
  }

  void exchange_counts(int rank, Plan& plan) {
    complete_lists(call_, std::span(all_).first(Lists::kLists * size_));
    for (std::size_t distance = 0; distance < size_; ++distance) {
      const auto other = static_cast<int>((rank + distance) % size_);
      const Counts ours{at(Lists::kInputCounts, other), at(Lists::kOutputCounts, other),
                        call_.lists->received.data != nullptr};
      std::memcpy(counts(other, false), &ours, sizeof ours);
      if (other == rank) {
        std::memcpy(counts(other, true), &ours, sizeof ours);
      } else {
        plan.send(other, Place(counts(other, false)), sizeof ours);
        plan.receive(other, Place(counts(other, true)), sizeof ours);
      }
    }
  }

  void check_counts(int rank, Plan& plan) {
    for (int other = 0; other < static_cast<int>(size_); ++other) {
      std::array<Counts, 2> both{};
      std::memcpy(&both[0], counts(other, false), sizeof(Counts));
      std::memcpy(&both[1], counts(other, true), sizeof(Counts));
      check(rank, both[0], other, both[1]);
      check(other, both[1], rank, both[0]);
      at(kReceived, other) = both[1].count;
    }
    plan.copy(call_.lists->received, Place(&at(kReceived, 0)), call_.lists->received.bytes);
  }

  [[nodiscard]] Exchange exchange_with(int other) const {
    const std::uint64_t width = call_.element.bytes();
    return {{at(Lists::kInputOffsets, other) * width, at(Lists::kInputCounts, other) * width},
            {at(Lists::kOutputOffsets, other) * width, at(kReceived, other) * width}};
  }

 private:
  static constexpr std::size_t kReceived = Lists::kLists;
  static constexpr std::size_t kCountsWords = sizeof(Counts) / sizeof(std::uint64_t);

  static void check(int sender, const Counts& offered, int receiver, const Counts& wanted) {
    if (offered.count > wanted.room || (offered.count < wanted.room && wanted.takes_fewer == 0)) {
      throw Error(
          WPL_ERR_INVALID,
          "the ranks disagree on a count: rank {} sends {} elements to rank {}, which {} {}",
          sender, offered.count, receiver, wanted.takes_fewer != 0 ? "has room for" : "expects",
          wanted.room);
    }
  }

  [[nodiscard]] std::uint64_t& at(std::size_t list, int rank) const {
    return all_[list * size_ + rank];
  }
  [[nodiscard]] std::uint64_t* counts(int rank, bool are_theirs) const {
    return &all_[(kReceived + 1) * size_ + (2 * rank + (are_theirs ? 1 : 0)) * kCountsWords];
  }

  const Call& call_;
  const std::size_t size_;
  std::vector<std::uint64_t>& all_;
};

StageInfo plan_alltoallv(const Task& task, std::uint64_t stage, Plan& plan) {
  AlltoallvState state(task);
  const int rank = task.topology.rank;
  if (stage == 0) {
    for (int other = 0; other < task.topology.size(); ++other) {
      plan.receive(other, {}, 0);
    }
    state.fetch(plan);
  } else if (stage == 1) {
    state.exchange_counts(rank, plan);
  }
  if (stage < kCountStages) {
    return {kAlltoallPath, false};
  }
  if (stage == kCountStages) {
    state.check_counts(rank, plan);
  }
  return {kAlltoallPath, plan_exchanges(task, stage - kCountStages, plan,
                                        [&](int other) { return state.exchange_with(other); })};
}

}  // namespace

StageInfo plan_alltoall(const Task& task, std::uint64_t stage, Plan& plan) {
  if (task.call.signature.kind == WPL_COLLECTIVE_ALLTOALLV) {
    return plan_alltoallv(task, stage, plan);
  }
  const std::uint64_t bytes = task.call.part_bytes();
  return {kAlltoallPath, plan_exchanges(task, stage, plan, [&](int other) {
            const Span part{other * bytes, bytes};
            return Exchange{part, part};
          })};
}

}  // namespace wpl::coll
