#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "config.hpp"

namespace warpline::nccl {

/// A Warpline context with the settings that NCCL's variables ask for. Thread-safe.
class Context {
 public:
  /// This does not touch the GPU.
  explicit Context(const std::string& settings);

  /// Returns the context that the GPU's comms share. Each GPU has its own, since a context takes
  /// the NIC that is nearest to one. It outlives its comms, which makes the next one cheap.
  [[nodiscard]] static std::shared_ptr<Context> of_gpu(int gpu, const Config& config);

  /// Returns the context that makes ids, for which no GPU need be chosen or started.
  [[nodiscard]] static std::shared_ptr<Context> for_ids() { return of_gpu(kNoGpu, {}); }

  /// Has later comms make their contexts afresh, from the variables as they are then.
  static void forget_shared();

  [[nodiscard]] wpl_context* get() const noexcept { return context_.get(); }

  /// Returns a new id, from which the ranks of one comm can make it.
  [[nodiscard]] ncclUniqueId make_id() const;

  /// WARPLINE_NCCL_ABORT_TIMEOUT, or nothing if that is off.
  [[nodiscard]] std::optional<std::chrono::microseconds> abort_timeout() const;

 private:
  static constexpr int kNoGpu = -1;

  std::unique_ptr<wpl_context, decltype(&wpl_context_destroy)> context_{nullptr,
                                                                        wpl_context_destroy};
};

/// How long a rank waits for the others to join a comm. NCCL waits for ever, and programs rely on
/// that when one rank prepares data first. So there is a limit only if the user has set one.
[[nodiscard]] std::int64_t start_timeout_us();

}  // namespace warpline::nccl
