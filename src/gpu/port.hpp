#pragma once

#include "gpu/graphs.hpp"
#include "gpu/launch_log.hpp"
#include "gpu/launch_memory.hpp"
#include "gpu/peers/peer_table.hpp"
#include "gpu/port_resources.hpp"
#include "gpu/proxy.hpp"
#include "gpu/side_streams.hpp"
#include "gpu/window_tables.hpp"

namespace wpl {

/// A comm's attachment to one GPU, through which streams and kernels reach the comm. While it is
/// open, the progress thread drives the comm, and so runs the port's proxy. Its members need the
/// comm lock, unless they say otherwise.
class Port final : public ProgressHook, public PortResources {
 public:
  /// Opens the port on the calling thread's GPU, if need be. The caller holds no comm lock.
  [[nodiscard]] static Port& of(Comm& comm);

  /// Like of(), but throws an earlier failure that the application has not read.
  [[nodiscard]] static Port& to_enqueue_on(Comm& comm);

  /// Returns null if the port is not open. The caller holds no comm lock.
  [[nodiscard]] static Port* if_open(Comm& comm) noexcept;

  /// Passes the call to the accelerator if the port is open. The caller holds no comm lock.
  static void release_deferred_if_quiet(Comm& comm) {
    if (comm.progress_flags.always_driven.load(std::memory_order_relaxed)) [[unlikely]] {
      comm.context().accelerator()->release_deferred_if_quiet();
    }
  }

  Port(Comm& comm, NonBlockingAccelerator& gpu, Device device);

  // These need no comm lock.
  [[nodiscard]] bool is_lost(int rank) const noexcept;
  [[nodiscard]] bool is_aborted() const noexcept { return is_lost(comm_.rank()); }
  [[nodiscard]] const PeerTable& peers() const noexcept { return peers_; }
  [[nodiscard]] Graphs& graphs() noexcept { return graphs_; }
  [[nodiscard]] LaunchMemory& launch_memory() noexcept { return launch_memory_; }
  [[nodiscard]] SideStreams& side_streams() noexcept { return side_streams_; }

  /// Whoever enqueues a collective holds the mutex, and takes it before the comm lock.
  [[nodiscard]] std::mutex& collective_mutex() noexcept { return collective_mutex_; }
  [[nodiscard]] LaunchOrder& launch_order() const noexcept { return *launch_order_; }

  /// The port owns its groups, so that those that are never destroyed go with the comm, as windows
  /// and channels do. These two need no comm lock.
  void adopt_group(std::shared_ptr<void> group);
  void destroy_group(const void* group) noexcept;

  /// Finds a caller's buffer without the comm lock. An empty one counts as host memory.
  [[nodiscard]] Piece locate(const void* data, std::size_t bytes, Access access);

  /// Notes work that closing the port waits for. A null counter stands for a launch on a stream
  /// that has no mark. These two need no comm lock.
  void note_launch(const LaunchCounter& counter) noexcept { launches_.note(counter); }
  void note_device_handle() noexcept { has_device_handles_ = true; }

  /// Has the progress thread poll, since commands are about to come. The caller holds no comm lock.
  void expect_commands();

  /// Keeps the progress thread polling, for a caller that has just served the GPU.
  void keep_spin_window() noexcept {
    last_activity_.store(Clock::now(), std::memory_order_relaxed);
  }

  /// Waits for all the GPU's work, and then makes the driver calls that were put off. The caller
  /// holds no comm lock.
  void drain() noexcept;

  /// Tells close() that the comm still has a channel, whose memory goes at once with the comm.
  void note_channels_at_closing() noexcept { has_channels_ = true; }

  [[nodiscard]] Proxy& proxy() noexcept { return proxy_; }
  [[nodiscard]] WindowTables& windows() noexcept { return windows_; }

  bool poll() override;
  bool tend(Clock::time_point now) override;
  [[nodiscard]] Duration longest_sleep(Clock::time_point now) const noexcept override;
  void on_peer_lost(int peer) noexcept override;
  void close() noexcept override;
  void release_held_streams() noexcept override;
  [[nodiscard]] bool is_troubled() const noexcept override;
  [[nodiscard]] std::optional<Error> unread_failure() override;

 private:
  void await_own_work() noexcept;
  void leave_to_closed_ports(std::vector<std::weak_ptr<void>> graphs);
  void check_gpu_sharing(Clock::time_point now);

  const bool may_spin_;
  std::mutex callers_mutex_;
  Locator callers_locator_;
  WindowTables windows_;
  Proxy proxy_;
  PeerTable peers_;
  Graphs graphs_;
  LaunchMemory launch_memory_{*this};
  SideStreams side_streams_{launcher()};
  std::mutex collective_mutex_;
  const std::unique_ptr<LaunchOrder> launch_order_;
  /// When a command last came, was answered or was announced.
  std::atomic<Clock::time_point> last_activity_;
  Clock::time_point next_sharing_check_;
  LaunchLog launches_{job_queue()};
  std::vector<std::shared_ptr<void>> groups_;  ///< `callers_mutex_` guards it.
  std::atomic<bool> has_device_handles_{false};
  bool has_channels_ = false;
  bool is_releasing_ = false;  ///< Held streams are to go on once the gates for sends have closed.
  /// Null unless the port is in ClosedPorts. It is true while a failure there would be news.
  std::shared_ptr<std::atomic<bool>> awaits_failure_;
};

}  // namespace wpl
