#pragma once

#include <memory>

#include "coll/device/gpu_reducer.hpp"
#include "coll/host/plan.hpp"
#include "core/comm.hpp"

namespace wpl::coll {

/// Runs the current collective after its argument check: it has the algorithm plan one stage at a
/// time, and carries out each Plan with tagged messages. It needs the comm lock.
class Executor {
 public:
  Executor(Comm& comm, Space space, const Topology& topology);

  /// `call` and `reducer` must last until the collective has ended or been drained. `reducer` is
  /// null if the call needs no scratch memory on a GPU.
  void begin(const Call& call, std::uint8_t flags, GpuReducer* reducer);

  /// Throws if the collective can never end. The caller must then withdraw() it.
  [[nodiscard]] Progress advance();

  /// Implements ProgressHook::try_take.
  [[nodiscard]] bool try_take(const Request& receive, std::span<const std::byte> message) noexcept;

  void withdraw(const Error& why) noexcept;

  /// After withdraw(), returns true once nothing uses the buffers.
  [[nodiscard]] bool try_drain() noexcept;

  [[nodiscard]] const char* path() const noexcept { return path_; }
  [[nodiscard]] std::string explain() const;

  /// Returns the ranks with which this one would exchange messages.
  [[nodiscard]] std::vector<int> partners(const Call& call) const;

 private:
  void plan_stage();
  [[nodiscard]] Request* start(bool is_send, const Plan::Message& message);
  [[nodiscard]] bool try_step(const Plan::Step& step);
  [[nodiscard]] bool try_premultiply(const Premultiply& premultiply);
  [[nodiscard]] bool try_reduce(const Reduce& reduce);
  [[nodiscard]] bool try_finish_arithmetic();
  void reduce_on_host(const Reduce& reduce, const std::byte* received) noexcept;
  [[nodiscard]] bool try_reap(Request*& request);
  [[nodiscard]] bool try_reap_all();
  void check_failures();

  Comm& comm_;
  const Space space_;
  CollectiveOrder& order_;
  const Topology& topology_;
  const std::uint64_t gpu_scratch_bytes_;
  std::unique_ptr<std::byte[]> host_scratch_;  // NOLINT(modernize-avoid-c-arrays): left untouched.
  std::uint64_t host_scratch_bytes_ = 0;
  std::vector<std::uint64_t> state_;

  const Call* call_ = nullptr;
  std::uint8_t flags_ = 0;
  GpuReducer* reducer_ = nullptr;
  const char* path_ = "";
  std::uint64_t next_stage_ = 0;
  bool is_last_stage_ = false;
  std::uint64_t failures_seen_ = 0;

  Plan plan_;
  std::vector<Request*> requests_;  ///< The receives, then the sends. Null once they have ended.
  std::size_t reaped_ = 0;          ///< This many of the first requests are known to be null.
  std::size_t step_ = 0;
  /// How many receives the current reduce step has consumed, or 1 while a GPU premultiplies.
  std::size_t reduced_ = 0;
  const Request* awaited_ = nullptr;
};

}  // namespace wpl::coll
