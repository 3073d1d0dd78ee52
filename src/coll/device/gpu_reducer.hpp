#pragma once

#include <memory>

#include "coll/device/private_stream.hpp"
#include "coll/device/reduce_queue.hpp"
#include "coll/device/workspaces.hpp"
#include "coll/host/plan.hpp"
#include "core/comm.hpp"

namespace wpl::coll {

/// The host's side of a reduce queue, and the scratch memory of one space on one GPU. A collective
/// on a stream has its own kernel serve the queue. For any other, this launches a kernel for each
/// reduction. Its members need the comm lock.
class GpuReducer {
 public:
  /// The constructor and the destructor call the driver, so the caller holds no comm lock. If
  /// the space has `workspaces` on this GPU, the reducer uses their memory, and they must outlive
  /// it.
  GpuReducer(Comm& comm, Space space, Device device, const Workspaces* workspaces);

  /// The length of the scratch memory, which is the same on every rank.
  [[nodiscard]] static std::uint64_t scratch_bytes(const Comm& comm, Space space) noexcept;

  // These two need no comm lock.
  [[nodiscard]] const Range& scratch() const noexcept { return scratch_; }
  [[nodiscard]] const ReduceQueue& queue() const noexcept { return queue_; }

  /// Each of these two posts a reduction. The last one must have finished.
  void start(const Reduce& reduce, const Signature& signature, int ranks);
  void start(const Premultiply& premultiply, const Call& call);

  /// Returns whether the reduction has finished. Throws if it never will.
  [[nodiscard]] bool try_finish();

  /// Returns true once the GPU has finished the reduction, or has failed.
  [[nodiscard]] bool try_drain() noexcept;

  /// Launches a reduction that no kernel has taken, and asks the driver whether the GPU has failed.
  void tend(Clock::time_point now) noexcept;

 private:
  /// Cuts the reduction into tiles, and posts them.
  void post(ReduceArgs args);
  void launch() noexcept;

  CollectiveOrder& order_;
  const bool is_for_streams_;
  std::optional<ShareableMemory> memory_;  ///< The ReduceCounters, and then the scratch.
  const std::unique_ptr<ReduceControl, PinnedDeleter> control_;
  PrivateStream stream_;
  Range scratch_;
  ReduceQueue queue_{};

  std::uint64_t posted_ = 0;
  unsigned blocks_ = 0;
  std::optional<Clock::time_point> unlaunched_since_;
};

}  // namespace wpl::coll
