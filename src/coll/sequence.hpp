#pragma once

#include <deque>

#include "coll/argument_check.hpp"
#include "coll/device/host_kernel.hpp"
#include "coll/host/executor.hpp"

namespace wpl::coll {

/// What a call may use of its GPU.
struct GpuMeans {
  GpuReducer* reducer = nullptr;
  HostKernel* kernel = nullptr;
  bool is_awaited = false;  ///< As for HostKernel::offer.
};

/// Runs the collectives of one space, one after another: first the ArgumentCheck, and then, if the
/// check did not do it all, the HostKernel or the Executor. A kernel that falls back is followed by
/// another check and the Executor. It needs the comm lock.
///
/// Each call takes one place in the order, even if it fails. A rank that gives one up sends kGaveUp
/// to every rank that may be waiting for it, and those do likewise, so none waits for its timeout.
/// It then drains them, so that nothing uses the buffers once the failure is reported.
class Sequence {
 public:
  /// The sequence keeps `hook` busy while it has calls, and the hook's poll calls advance().
  Sequence(Comm& comm, ProgressHook& hook, Space space, const Topology& topology);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;

  class Entry final : public RequestDelegate {
   public:
    explicit Entry(Sequence& sequence) : sequence_(sequence) {}

    void withdraw(const Error& why) noexcept override { sequence_.withdraw(*this, why); }
    [[nodiscard]] std::string explain() const override { return sequence_.explain(*this); }

    Hook<Entry> hook{};
    Call call;
    GpuMeans gpu;
    Request* request = nullptr;  ///< Null if it was withdrawn while queued.
    std::optional<Error> failure;

   private:
    Sequence& sequence_;
  };

  /// If this throws, nothing was started. A detached request may be gone on return.
  Request& start(const Call& call, const GpuMeans& gpu, Queue* queue, void* cookie, bool detached);

  /// Queues a call that could not be started, which fails at its place in the order.
  Request& fail_in_order(const Error& why, bool detached,
                         wpl_collective_kind kind = WPL_COLLECTIVE_BARRIER);

  /// Gives the next call this place in the order, since the GPUs did those before it alone.
  void skip_to(std::uint64_t place) noexcept;

  /// The fast path of a blocking call, when no other is under way. It polls for a microsecond or
  /// two, with no request. If it returns false, the caller must start() the call before it unlocks.
  [[nodiscard]] bool try_run_now(const Call& call) noexcept;

  [[nodiscard]] bool is_busy() const noexcept { return order_.runner != nullptr; }
  [[nodiscard]] bool awaits_gpu() const noexcept { return order_.awaits_gpu; }

  /// Needs is_busy(). True if it did anything.
  bool advance();
  bool try_take(const Request& receive, std::span<const std::byte> message) noexcept {
    return phase_ == Phase::kExecuting && executor_.try_take(receive, message);
  }

 private:
  enum class Phase { kIdle, kArgumentCheck, kInKernel, kExecuting, kDrainingKernel, kDraining };

  [[nodiscard]] Entry& add(const Call& call, const GpuMeans& gpu, Queue* queue, void* cookie,
                           bool detached);
  [[nodiscard]] Progress advance(Entry& entry);
  [[nodiscard]] Progress try_advance(Entry& entry);
  [[nodiscard]] Progress advance_kernel(Entry& entry);
  [[nodiscard]] bool try_drain(const Entry& entry) noexcept;
  [[nodiscard]] const char* path() const noexcept;
  [[nodiscard]] const Error* known_failure(const Call& call) const noexcept;
  void give_up(Entry& entry, const Error& why, bool is_ours);
  void end(Entry& entry) noexcept;
  void report(Entry& entry, const char* path) noexcept;
  void withdraw(Entry& entry, const Error& why) noexcept;
  [[nodiscard]] std::string explain(const Entry& entry) const;

  Comm& comm_;
  ProgressHook& hook_;
  const Space space_;
  CollectiveOrder& order_;
  ArgumentCheck argument_check_;
  Executor executor_;
  std::deque<Entry> entries_;
  List<Entry, &Entry::hook> waiting_;  ///< The first is the current one.
  List<Entry, &Entry::hook> spare_;
  Phase phase_ = Phase::kIdle;
  bool is_advancing_ = false;  ///< Starting a message may make progress, and so come back here.
};

}  // namespace wpl::coll
