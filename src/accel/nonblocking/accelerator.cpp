#include "accel/nonblocking/accelerator.hpp"

#include <algorithm>

#include "accel/nonblocking/copy_engine.hpp"

namespace wpl {
namespace {

/// Enough to stage for four peers on TCP, or sixteen on other links, in both directions at once.
/// Half of it is kept for when the driver is blocked.
constexpr std::size_t kReserveBytes = std::size_t{32} << 20;

/// The mapper thread drops the results that nobody wants any more, and must not wait to free them.
thread_local bool is_mapper = false;

}  // namespace

NonBlockingAccelerator::~NonBlockingAccelerator() {
  mapper_.reset();
  driver_thread_.reset();
  release_deferred();
  for (auto& [device, port_device] : port_devices_) {
    port_device.job_queue.reset();
    accelerator_.free_pinned(device, port_device.reserve.data());
  }
}

// ---- Ports -------------------------------------------------------------------------------------

JobQueue& NonBlockingAccelerator::open_port(Device device) {
  release_all_if_due();
  const std::lock_guard opening(opening_mutex_);
  if (!driver_thread_) {
    mapper_ = std::make_unique<DriverThread>("warpline-mapper");
    mapper_->post([] { is_mapper = true; });
    driver_thread_ = std::make_unique<DriverThread>("warpline-driver");
  }
  if (find_job_queue(device) == nullptr) {
    PortDevice made;
    made.job_queue = std::make_unique<JobQueue>(accelerator_, accelerator_.make_launcher(device),
                                                device, *driver_thread_);
    made.needs_flush = accelerator_.needs_flush(device);
    made.reserve = Reserve({accelerator_.allocate_pinned(device, kReserveBytes), kReserveBytes});
    const std::lock_guard lock(mutex_);
    port_devices_.emplace(device, std::move(made));
  }
  latest_port_device_ = device;
  ++rule_.ports;
  return *find_job_queue(device);
}

void NonBlockingAccelerator::close_port() noexcept {
  if (--rule_.ports == 0) {
    release_deferred();
  }
}

void NonBlockingAccelerator::await_driver_thread() noexcept {
  std::unique_lock opening(opening_mutex_);
  DriverThread* const driver_thread = driver_thread_.get();
  opening.unlock();
  if (driver_thread != nullptr) {
    mapper_->await_idle();
    driver_thread->await_idle();
  }
}

JobQueue* NonBlockingAccelerator::find_job_queue(Device device) noexcept {
  const std::lock_guard lock(mutex_);
  const auto found = port_devices_.find(device);
  return found != port_devices_.end() ? found->second.job_queue.get() : nullptr;
}

// ---- Deferred releases --------------------------------------------------------------------------

// This defers for every thread, bound or not: one that unmaps may hold a mapping cache's mutex,
// which the progress thread needs.
void NonBlockingAccelerator::defer(std::function<void()> release) noexcept {
  if (rule_.ports.load() == 0) {
    release();
    return;
  }
  const std::lock_guard lock(mutex_);
  try {
    if (deferring_scopes != 0) {
      kept_.push_back(std::move(release));
      closed_comms_ += std::exchange(is_comm_uncounted, false) ? 1 : 0;
    } else {
      deferred_.push_back(std::move(release));
      has_deferred_ = true;
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a leak is better than a hang.
  }
}

void NonBlockingAccelerator::free_when_safe(std::function<void()> release) noexcept {
  if (is_mapper) {
    const DeferredFrees deferred;
    return defer(std::move(release));
  }
  forbids_calls() || deferring_scopes != 0 ? defer(std::move(release)) : release();
}

void NonBlockingAccelerator::free_shareable(const Allocation& allocation) noexcept {
  free_when_safe([=, this] { accelerator_.free_shareable(allocation); });
}

std::shared_ptr<KeptAllocation> NonBlockingAccelerator::borrow(int rank, std::uint64_t id) {
  std::shared_ptr<KeptAllocation> shared = KeptAllocation::share(rank, id);
  KeptAllocation* const memory = shared.get();
  return {memory, [this, shared = std::move(shared)](KeptAllocation* /*memory*/) mutable {
            free_when_safe([kept = std::move(shared)]() mutable { kept.reset(); });
          }};
}

std::vector<std::function<void()>> NonBlockingAccelerator::take(
    std::vector<std::function<void()>>& list) noexcept {
  const std::lock_guard lock(mutex_);
  std::vector<std::function<void()>> releases = std::exchange(list, {});
  has_deferred_ = !deferred_.empty();
  return releases;
}

bool NonBlockingAccelerator::is_quiet() noexcept {
  if (closed_ports_.have_live_graphs()) {
    return false;
  }
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(port_devices_,
                             [](const auto& each) { return each.second.job_queue->is_quiet(); });
}

// A port is listed as closed before its memory is kept. So the lists are taken first, and the wait
// then covers every kernel that may use what they hold.
void NonBlockingAccelerator::release_deferred() noexcept {
  closed_comms_ = 0;
  const std::array lists{take(deferred_), take(kept_)};
  closed_ports_.await_all();
  for (const auto& releases : lists) {
    for (const std::function<void()>& release : releases) {
      release();
    }
  }
}

void NonBlockingAccelerator::release_all_if_due() noexcept {
  // A program that never waits must not let the memory of closed comms pile up without bound.
  constexpr int kMostClosedComms = 16;
  if (closed_comms_ >= kMostClosedComms || is_quiet()) {
    release_deferred();
  }
}

void NonBlockingAccelerator::release_deferred_if_quiet() noexcept {
  if (has_deferred_.load(std::memory_order_relaxed) && is_quiet()) [[unlikely]] {
    for (const std::function<void()>& release : take(deferred_)) {
      release();
    }
  }
}

void NonBlockingAccelerator::close(Device device, std::byte* base) noexcept {
  defer([=, this] { accelerator_.close(device, base); });
}

void NonBlockingAccelerator::close_chunks(Device device, std::span<std::byte> range) noexcept {
  defer([=, this] { accelerator_.close_chunks(device, range); });
}

// ---- Pinned memory -----------------------------------------------------------------------------

template <class Call, class Undo>
auto NonBlockingAccelerator::delegate(Call call, Undo undo) {
  if (!forbids_calls()) [[likely]] {
    return call();
  }
  const auto result = std::make_shared<decltype(call())>();
  driver_thread_->call([=] { *result = call(); }, [=] { static_cast<void>(undo(*result)); },
                       long_timeout_scopes != 0 ? kLongPatience : kPatience);
  return std::move(*result);
}

// A bound thread uses half of the reserve before it asks the driver. That is quicker, and
// compute-sanitizer reports memory that was pinned after a kernel started as out of its bounds.
std::byte* NonBlockingAccelerator::allocate_pinned(Device device, std::size_t bytes) {
  if (std::byte* const memory =
          forbids_calls() ? try_take_from_reserve(device, bytes, kReserveBytes / 2) : nullptr) {
    return memory;
  }
  try {
    return delegate([=, this] { return accelerator_.allocate_pinned(device, bytes); },
                    [=, this](std::byte* memory) {
                      defer([=, this] { accelerator_.free_pinned(device, memory); });
                    });
  } catch (const Error& error) {
    if (!forbids_calls()) {
      throw;
    }
    if (std::byte* const memory = try_take_from_reserve(device, bytes, kReserveBytes)) {
      return memory;
    }
    if (find_job_queue(device) == nullptr) {
      throw;
    }
    throw Error(WPL_ERR_RESOURCE, "the {} of pinned memory in reserve are used up, and {}",
                format_bytes(kReserveBytes), error.what());
  }
}

// What a closing comm frees may still be in use by its graphs, so not even the reserve gets it yet.
void NonBlockingAccelerator::free_pinned(Device device, std::byte* memory) noexcept {
  const auto try_give_back = [=, this] {
    const std::lock_guard lock(mutex_);
    return port_devices_.contains(device) && port_devices_.at(device).reserve.try_give_back(memory);
  };
  if (deferring_scopes != 0 || !try_give_back()) {
    free_when_safe(
        [=, this] { try_give_back() ? void() : accelerator_.free_pinned(device, memory); });
  }
}

std::byte* NonBlockingAccelerator::try_take_from_reserve(Device device, std::size_t bytes,
                                                         std::size_t most_used) {
  const std::lock_guard lock(mutex_);
  const auto found = port_devices_.find(device);
  return found != port_devices_.end() ? found->second.reserve.try_take(bytes, most_used) : nullptr;
}

// ---- Other calls --------------------------------------------------------------------------------

template <class Call>
auto NonBlockingAccelerator::delegate_query(Call call) {
  return CallRule::is_protected ? delegate(call) : call();
}

void NonBlockingAccelerator::run(const std::function<void()>& calls) {
  delegate([=] { return calls(), true; });
}

bool NonBlockingAccelerator::locate(const void* address, Allocation& found) {
  if (!CallRule::is_protected && !forbids_calls()) [[likely]] {
    return accelerator_.locate(address, found);
  }
  const bool is_on_gpu = peek(address, found);
  try {
    if (is_on_gpu && found.has_async_memops && !CallRule::is_protected) {
      delegate([=, this] {
        Allocation same;
        return accelerator_.locate(address, same);
      });
      found.has_async_memops = false;
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the buffer's next use tries again.
  }
  return is_on_gpu;
}

bool NonBlockingAccelerator::peek(const void* address, Allocation& found) {
  const Allocation allocation = delegate_query([=, this] {
    Allocation located;
    return accelerator_.peek(address, located) ? located : Allocation{};
  });
  found = allocation.device != kHost ? allocation : found;
  return allocation.device != kHost;
}

bool NonBlockingAccelerator::is_live(const Allocation& allocation) noexcept {
  try {
    return delegate_query([=, this] { return accelerator_.is_live(allocation); });
  } catch (...) {
    return false;
  }
}

// A port's GPU is preferred, since only it has a JobQueue and so can copy with no driver call.
Pinned NonBlockingAccelerator::find_pinned(std::span<std::byte> range, Device preferred) {
  preferred =
      preferred == kHost && rule_.ports.load() != 0 ? latest_port_device_.load() : preferred;
  try {
    return delegate_query([=, this] { return accelerator_.find_pinned(range, preferred); });
  } catch (const Error&) {
    if (!forbids_calls()) {
      throw;
    }
    return {};
  }
}

std::vector<Chunk> NonBlockingAccelerator::list_chunks(Device device,
                                                       std::span<const std::byte> range) {
  return delegate_query([=, this] { return accelerator_.list_chunks(device, range); });
}

GpuId NonBlockingAccelerator::identify(Device device) {
  return delegate_query([=, this] { return accelerator_.identify(device); });
}

void NonBlockingAccelerator::check_nic_access(Device device, const std::byte* address) {
  delegate_query([=, this] { return accelerator_.check_nic_access(device, address), true; });
}

ShareHandle NonBlockingAccelerator::share(const Allocation& allocation) {
  return delegate([=, this] { return accelerator_.share(allocation); });
}

Fd NonBlockingAccelerator::export_chunk(Device device, const Chunk& chunk) {
  return delegate([=, this] { return accelerator_.export_chunk(device, chunk); });
}

bool NonBlockingAccelerator::reaches(Device device, Device other) {
  return delegate([=, this] { return accelerator_.reaches(device, other); });
}

void NonBlockingAccelerator::grant_access(Device device, const Allocation& allocation,
                                          std::span<const std::byte> range) {
  delegate([=, this] { return accelerator_.grant_access(device, allocation, range), true; });
}

Fd NonBlockingAccelerator::export_dma_buf(Device device, std::span<std::byte> pages) {
  return delegate([=, this] { return accelerator_.export_dma_buf(device, pages); });
}

void NonBlockingAccelerator::flush_nic_writes(Device device) {
  if (forbids_calls()) {
    const std::lock_guard lock(mutex_);
    if (const auto found = port_devices_.find(device);
        found != port_devices_.end() && !found->second.needs_flush) {
      return;
    }
  }
  delegate([=, this] { return accelerator_.flush_nic_writes(device), true; });
}

std::unique_ptr<CopyEngine> NonBlockingAccelerator::make_copy_engine(Device device) {
  return std::make_unique<NonBlockingCopyEngine>(
      rule_, accelerator_, device, [=, this] { return find_job_queue(device); },
      [this](std::shared_ptr<CopyEngine> backend) {
        free_when_safe([backend = std::move(backend)]() mutable { backend.reset(); });
      });
}

}  // namespace wpl
