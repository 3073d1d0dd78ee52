#pragma once

#include "coll/argument_check.hpp"
#include "coll/device/private_stream.hpp"
#include "coll/device/workspaces.hpp"

namespace wpl::coll {

/// Runs a collective that the host has started with the kernels that streams use, on a stream and a
/// workspace of its own. It opens no port. Its members need the comm lock.
///
/// Each rank makes a KernelOffer in the argument check, and the combined offer decides for all. If
/// the kernels fall back, which they do on all ranks or on none unless the collective fails, the
/// hosts run it by messages.
///
/// A kernel that waits for a peer's can be what holds that one up: a cudaFree waits for it and
/// blocks the launches of its process, and kernels may share a hardware queue. So as a rule the
/// ranks meet first: await_launches() goes before each kernel, the hosts tell each other by another
/// argument check that those are running, and one that has waited too long makes its kernel fall
/// back. The meeting is left out if on each rank a blocked caller runs the process's only such
/// collective, and the last kernel has succeeded.
class HostKernel {
 public:
  static constexpr const char* kPath = "collective/workspace";

  enum class Outcome { kWaiting, kMoved, kSucceeded, kFellBack };

  /// The constructor and the destructor call the driver, so the caller holds no comm lock.
  HostKernel(Comm& comm, Device device);

  /// This needs no comm lock.
  [[nodiscard]] Workspaces& workspaces() noexcept { return workspaces_; }

  /// Plans the current collective. `is_awaited` says that its caller is blocked until it ends.
  /// `call` must last until end(), which must follow.
  [[nodiscard]] KernelOffer offer(const Call& call, bool is_awaited);

  /// Begins the collective, after a `check` whose combined offer is not kNone.
  void begin(ArgumentCheck& check);

  /// Throws if the collective can never end. The caller must then stop() it.
  [[nodiscard]] Outcome advance();

  void stop() noexcept;

  /// After stop(), returns true once nothing uses the buffers.
  [[nodiscard]] bool try_drain() noexcept;

  void end() noexcept;

  /// Asks the driver whether the GPU has failed, if the kernel has been under way for long.
  void tend(Clock::time_point now) noexcept;

  [[nodiscard]] std::string explain() const;

 private:
  enum class Phase { kIdle, kMapping, kArriving, kMeeting, kRunning };

  /// What the kernel has in pinned memory in place of a port's. Nothing is posted to the ring.
  struct Control {
    alignas(128) on_gpu::Word exited;  ///< The word of the launches' LaunchCounter.
    on_gpu::Word fell_back;
    alignas(128) std::array<on_gpu::Word, Workspace::kMostRanks + 1> losses;
    alignas(128) std::array<std::byte, offsetof(on_gpu::PortControl, commands)> port;
    on_gpu::JobRing ring;
  };

  [[nodiscard]] bool may_launch(const Call& call, bool is_awaited) const;
  void launch(bool meets);
  [[nodiscard]] Outcome try_meet();
  [[nodiscard]] bool has_exited() const noexcept;
  void set_loss(int rank, bool is_lost) noexcept;

  Comm& comm_;
  NonBlockingAccelerator& gpu_;
  CollectiveOrder& order_;
  const std::unique_ptr<Control, PinnedDeleter> control_;
  Workspaces workspaces_;
  PrivateStream stream_;  ///< It is destroyed first, which waits for the kernel.

  Phase phase_ = Phase::kIdle;
  const Call* call_ = nullptr;  ///< Null unless the current collective has been offered.
  ArgumentCheck* check_ = nullptr;
  WorkspacePlan plan_{};
  unsigned blocks_ = 0;
  Duration timeout_{};  ///< The kernel's own.
  std::optional<Clock::time_point> checked_at_;
  std::uint64_t number_ = 0;    ///< The current collective's, in its SequenceWord.
  std::uint64_t launched_ = 0;  ///< One more than the number of the last that was launched.
  bool has_succeeded_ = false;  ///< The last launch has, so the SequenceWord is that of all ranks.
};

}  // namespace wpl::coll
