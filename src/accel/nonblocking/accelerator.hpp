#pragma once

#include <future>
#include <map>
#include <memory>
#include <mutex>

#include "accel/accelerator.hpp"
#include "accel/kept_allocation.hpp"
#include "accel/nonblocking/call_rule.hpp"
#include "accel/nonblocking/closed_ports.hpp"
#include "accel/nonblocking/job_queue.hpp"
#include "accel/nonblocking/reserve.hpp"

namespace wpl {

/// Wraps the backend for one context, and keeps this rule: a thread on which a waiting stream or
/// kernel may depend makes no driver call. Otherwise there is a deadlock: the application's
/// cudaFree or first launch of a kernel holds the driver's lock while it waits for the stream, the
/// stream waits for a message, and the thread that would deliver it waits for the driver's lock.
///
/// While the context has a port open, the rule binds the library's progress threads, and any thread
/// that holds a BiasedLock, since the proxy may need that lock. For a bound thread:
///
/// - Copies go to the device's JobQueue, which the waiting kernels themselves serve.
/// - Unpinning is deferred until no kernel can be waiting. So is unmapping, for every thread.
/// - Mapping is given by start() to a DriverThread of its own, and the caller polls the result.
/// - Other calls go to a DriverThread and fail after a timeout, whereupon the transfer is staged.
/// - Pinned memory comes from a reserve, which was allocated when the first port was opened.
/// - Pointer queries, which have not been seen to block, are direct except in a progress thread.
class NonBlockingAccelerator final : public Accelerator {
 public:
  explicit NonBlockingAccelerator(Accelerator& accelerator) : accelerator_(accelerator) {}
  ~NonBlockingAccelerator() override;

  /// A progress thread calls this once. The rule then binds it even while it holds no lock.
  static void protect_this_thread() noexcept { CallRule::is_protected = true; }

  /// While one lives, its thread waits kLongPatience for the driver thread. It is for set-up, where
  /// a timeout would select a slower path permanently.
  struct LongTimeout {
    LongTimeout() noexcept { ++long_timeout_scopes; }
    ~LongTimeout() { --long_timeout_scopes; }
  };

  /// While one lives, what its thread frees or unmaps is kept for a call that may wait anyway.
  /// Freeing waits for all the GPU's work, and another library's kernel may be waiting for this
  /// rank. So no send or enqueue may do it, even if all our own kernels have ended.
  struct DeferredFrees {
    DeferredFrees() noexcept { ++deferring_scopes; }
    ~DeferredFrees() { --deferring_scopes; }
  };

  /// The DeferredFrees of a comm that is closing. If anything is kept, the comm is counted as one
  /// that has left its memory behind.
  struct ClosingScope : DeferredFrees {
    ClosingScope() noexcept { is_comm_uncounted = true; }
    ~ClosingScope() { is_comm_uncounted = false; }
  };

  [[nodiscard]] bool forbids_calls() const noexcept { return rule_.forbids_calls(); }

  /// Runs `calls` here, or on the driver thread if the rule binds this one, and throws what they
  /// throw. It throws Error on a timeout, and they may then still run later.
  void run(const std::function<void()>& calls);

  /// Runs `calls` here, or on the mapper thread if the rule binds this one, and returns a future.
  template <class Calls>
  [[nodiscard]] auto start(Calls calls) {
    const auto task = std::make_shared<std::packaged_task<decltype(calls())()>>(std::move(calls));
    std::shared_future result = task->get_future().share();
    forbids_calls() ? mapper_->post([task] { (*task)(); }) : (*task)();
    return result;
  }

  /// How long a bound thread waits for the driver thread: about 100 times what pinning takes.
  static constexpr Duration kPatience = std::chrono::milliseconds(100);
  static constexpr Duration kLongPatience = std::chrono::seconds(2);

  // The next six functions may block, so the caller must hold no BiasedLock.

  /// Returns once the driver threads have made all the calls that they were given.
  void await_driver_thread() noexcept;

  [[nodiscard]] JobQueue& open_port(Device device);
  void close_port() noexcept;

  /// Does the deferred unmapping and freeing. If there is any, it may wait for all the GPU's work.
  void release_deferred() noexcept;

  /// The same, but only if no kernel of ours would delay it, or if too many comms have left their
  /// memory behind. It is for the calls that allocate or map, which may wait anyway.
  void release_all_if_due() noexcept;

  /// Does it only if no kernel of ours would delay it, and leaves what a DeferredFrees has kept.
  void release_deferred_if_quiet() noexcept;

  [[nodiscard]] bool has_several_ports() const noexcept { return rule_.ports > 1; }
  [[nodiscard]] ClosedPorts& closed_ports() noexcept { return closed_ports_; }

  /// As KeptAllocation::share(). Letting go of the result is put off whenever freeing would be.
  [[nodiscard]] std::shared_ptr<KeptAllocation> borrow(int rank, std::uint64_t id);

  /// Null if no port has been opened on the device.
  [[nodiscard]] JobQueue* find_job_queue(Device device) noexcept;

  bool locate(const void* address, Allocation& found) override;
  bool peek(const void* address, Allocation& found) override;
  ShareHandle share(const Allocation& allocation) override;
  void close(Device device, std::byte* base) noexcept override;
  std::vector<Chunk> list_chunks(Device device, std::span<const std::byte> range) override;
  Fd export_chunk(Device device, const Chunk& chunk) override;
  void close_chunks(Device device, std::span<std::byte> range) noexcept override;
  bool reaches(Device device, Device other) override;
  void grant_access(Device device, const Allocation& allocation,
                    std::span<const std::byte> range) override;
  Pinned find_pinned(std::span<std::byte> range, Device preferred) override;
  std::byte* allocate_pinned(Device device, std::size_t bytes) override;
  void free_pinned(Device device, std::byte* memory) noexcept override;
  void free_shareable(const Allocation& allocation) noexcept override;
  bool is_live(const Allocation& allocation) noexcept override;
  std::unique_ptr<CopyEngine> make_copy_engine(Device device) override;
  GpuId identify(Device device) override;
  void check_nic_access(Device device, const std::byte* address) override;
  Fd export_dma_buf(Device device, std::span<std::byte> pages) override;
  void flush_nic_writes(Device device) override;

  // These go straight to the backend: they make no driver call, or no bound thread uses them.
  std::byte* open(Device device, const ShareHandle& handle, std::uint64_t bytes) override {
    return accelerator_.open(device, handle, bytes);
  }
  std::byte* open_chunks(Device device, std::span<const Fd> chunks,
                         std::span<const std::uint64_t> sizes) override {
    return accelerator_.open_chunks(device, chunks, sizes);
  }
  bool has_atomics(Device device, const GpuId& other) override {
    return accelerator_.has_atomics(device, other);
  }
  Allocation allocate_shareable(Device device, std::size_t bytes, std::uint32_t filling) override {
    return accelerator_.allocate_shareable(device, bytes, filling);
  }
  std::byte* map_pinned(Device device, const Fd& shared, std::size_t bytes) override {
    return accelerator_.map_pinned(device, shared, bytes);
  }
  Device current_device() override { return accelerator_.current_device(); }
  std::unique_ptr<Launcher> make_launcher(Device device) override {
    return accelerator_.make_launcher(device);
  }
  std::string current_bus_id() override { return accelerator_.current_bus_id(); }
  bool needs_flush(Device device) const noexcept override {
    return accelerator_.needs_flush(device);
  }
  int ordinal(Device device) override { return accelerator_.ordinal(device); }
  bool is_time_sliced(Device device) override { return accelerator_.is_time_sliced(device); }
  std::byte* map_io(Device device, std::span<std::byte> pages) override {
    return accelerator_.map_io(device, pages);
  }
  void unmap_io(Device device, std::byte* pages) noexcept override {
    accelerator_.unmap_io(device, pages);
  }

 private:
  struct PortDevice {
    std::unique_ptr<JobQueue> job_queue;
    Reserve reserve;
    bool needs_flush = true;
  };

  /// Runs `call` on the driver thread if the rule binds this one. `undo` gets a result that comes
  /// after the timeout. Both must capture by value, since they may outlive their caller.
  template <class Call, class Undo = std::identity>
  auto delegate(Call call, Undo undo = {});
  template <class Call>
  auto delegate_query(Call call);
  void defer(std::function<void()> release) noexcept;
  [[nodiscard]] std::vector<std::function<void()>> take(
      std::vector<std::function<void()>>& list) noexcept;
  [[nodiscard]] bool is_quiet() noexcept;
  void free_when_safe(std::function<void()> release) noexcept;
  [[nodiscard]] std::byte* try_take_from_reserve(Device device, std::size_t bytes,
                                                 std::size_t most_used);

  static inline thread_local int long_timeout_scopes = 0;  // NOLINT(readability-identifier-naming)
  static inline thread_local int deferring_scopes = 0;     // NOLINT(readability-identifier-naming)
  static inline thread_local bool is_comm_uncounted =
      false;  // NOLINT(readability-identifier-naming)

  Accelerator& accelerator_;
  CallRule rule_;
  ClosedPorts closed_ports_;
  std::atomic<Device> latest_port_device_{kHost};
  std::mutex opening_mutex_;
  std::unique_ptr<DriverThread> driver_thread_;
  std::unique_ptr<DriverThread> mapper_;  ///< Slow mapping must not delay the other calls.
  std::mutex mutex_;  ///< Guards the three below. It is never held during a driver call.
  std::map<Device, PortDevice> port_devices_;
  std::vector<std::function<void()>> deferred_;
  std::vector<std::function<void()>> kept_;  ///< What was deferred under a DeferredFrees.
  std::atomic<bool> has_deferred_{false};    ///< It is for `deferred_` alone.
  std::atomic<int> closed_comms_{0};         ///< Those whose memory is in `kept_`.
};

}  // namespace wpl
