#pragma once

#include <memory>
#include <span>

#include "core/comm.hpp"
#include "gpu/pool.hpp"
#include "gpu/port_failures.hpp"

namespace wpl {

/// Converts a timeout to the GPU's form: microseconds, with 0 for none.
[[nodiscard]] inline std::uint64_t timeout_for_gpu(Duration timeout) noexcept {
  return timeout < kForever ? static_cast<std::uint64_t>(std::max(timeout, Duration(1)).count())
                            : 0;
}

/// What a port's proxy, window tables, graphs and channels share: the GPU, its job queue, the
/// memory pools, and the structs through which kernels reach the host. It is the base of Port, and
/// knows none of those parts. Its members need no comm lock, unless they say otherwise.
class PortResources {
 public:
  static constexpr std::size_t kLevel = 0;  ///< The level of the Port as a ProgressHook.

  [[nodiscard]] Comm& comm() const noexcept { return comm_; }
  [[nodiscard]] Device device() const noexcept { return device_; }
  [[nodiscard]] const on_gpu::PortHandle& handle() const noexcept { return handle_; }
  [[nodiscard]] JobQueue& job_queue() const noexcept { return registration_.job_queue; }
  [[nodiscard]] Launcher& launcher() const noexcept { return job_queue().launcher(); }
  [[nodiscard]] Pool& gpu_memory() noexcept { return gpu_memory_; }
  [[nodiscard]] Pool& pinned_memory() noexcept { return pinned_memory_; }

  /// How many of the comm's ranks are on this machine, this one included.
  [[nodiscard]] unsigned local_ranks() const noexcept { return local_ranks_; }

  // The objects that these two return need the comm lock.
  [[nodiscard]] Locator& locator() noexcept { return locator_; }
  [[nodiscard]] PortFailures& failures() noexcept { return failures_; }

  [[nodiscard]] unsigned max_sms(std::uint32_t option) const noexcept {
    return comm_.context().settings().sms_for(option);
  }

  /// How many thread blocks are worth using for a copy of this length.
  [[nodiscard]] std::uint32_t shares_for(std::uint64_t bytes) const noexcept;

  // These two copy on the GPU and wait for the copy, so the caller must not hold the comm lock.
  void copy(std::span<const Copy> copies);
  [[nodiscard]] Pool::Lease upload(std::span<const std::byte> content);

 protected:
  PortResources(Comm& comm, NonBlockingAccelerator& gpu, Device device);

  /// Keeps the accelerator in its non-blocking mode while the port is open.
  struct Registration {
    Registration(NonBlockingAccelerator& owner, Device device)
        : gpu(owner), job_queue(owner.open_port(device)) {}
    ~Registration() { gpu.close_port(); }

    NonBlockingAccelerator& gpu;
    JobQueue& job_queue;
  };

  Comm& comm_;
  const Device device_;
  const unsigned local_ranks_;
  const cuda_ipc::MappingBan mapping_ban_;
  const Registration registration_;
  Pool gpu_memory_;
  Pool pinned_memory_;
  const std::shared_ptr<std::byte> control_;  ///< It may outlive the port, in ClosedPorts.
  const Pool::Lease counters_;
  const Pool::Lease losses_;  ///< An abort status for WPL_ANY_SOURCE, and then one for each rank.
  const Pool::Lease troubles_;
  const Pool::Lease peer_entries_;  ///< Like `losses_`, but empty if no FIFO can be used.
  const on_gpu::PortHandle handle_;
  PortFailures failures_;
  Locator locator_;
};

}  // namespace wpl
