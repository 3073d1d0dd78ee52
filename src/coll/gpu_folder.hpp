#pragma once

#include <memory>

#include "coll/plan.hpp"
#include "core/comm.hpp"
#include "memory/fold_board.hpp"
#include "memory/launcher.hpp"

namespace wpl::coll {

/// One space's scratch memory on one GPU, and its reductions there. A collective on a stream has
/// its own kernel do them, and for any other they are launched. Its members need a Pass.
class GpuFolder {
 public:
  /// These two call the driver, so the caller holds no Pass.
  GpuFolder(Guard& guard, Device device, Agenda& agenda, bool is_for_streams);
  ~GpuFolder();
  GpuFolder(const GpuFolder&) = delete;
  GpuFolder& operator=(const GpuFolder&) = delete;

  // These two need no Pass.
  [[nodiscard]] const Range& scratch() const noexcept { return scratch_; }
  [[nodiscard]] const FoldDesk& desk() const noexcept { return desk_; }

  /// The last one must have finished.
  void start(const Fold& fold, const Signature& signature, int ranks);

  /// Throws if it never will.
  [[nodiscard]] bool try_finish();

  /// True once the GPU has finished it, or has failed.
  [[nodiscard]] bool try_drain() noexcept;

  /// Asks the driver whether the GPU has failed.
  void tend(Clock::time_point now) noexcept;

 private:
  /// Null unless the rule of the Guard binds this thread.
  [[nodiscard]] Worklist* deputys_worklist() const noexcept;
  void launch();
  void release() noexcept;

  Guard& guard_;
  const Device device_;
  Agenda& agenda_;
  const bool is_for_streams_;
  const std::unique_ptr<Launcher> launcher_;
  Stream stream_ = nullptr;
  Range scratch_;
  FoldDesk desk_{};
  const std::shared_ptr<int> launches_ = std::make_shared<int>();  ///< The deputy's hold copies.

  std::uint64_t posted_ = 0;
  unsigned blocks_ = 0;
  std::optional<Clock::time_point> unlaunched_since_;
  std::optional<Error> failure_;
};

}  // namespace wpl::coll
