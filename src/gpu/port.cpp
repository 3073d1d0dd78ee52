#include "gpu/port.hpp"

#include "accel/discovery.hpp"
#include "core/exit.hpp"
#include "sys/thread.hpp"

namespace wpl {
namespace {

using on_gpu::Word;

/// A GPU cannot wake a thread. So the progress thread polls for this long after a command, which
/// covers the computation between most programs' messages, and then sleeps for longer and longer.
constexpr Duration kSpinWindow = std::chrono::milliseconds(20);
constexpr Duration kLongestProxySleep = std::chrono::milliseconds(4);
constexpr Duration kShortestSleep{50};

/// An operation that needs no host can fail while every thread sleeps, so the progress thread still
/// wakes this often.
constexpr Duration kIdleSleep = std::chrono::milliseconds(250);

}  // namespace

Port* Port::if_open(Comm& comm) noexcept {
  // Only of() sets `always_driven`, and that store publishes the hook.
  return comm.progress_flags.always_driven.load() ? comm.hooks().find<Port>() : nullptr;
}

Port& Port::of(Comm& comm) {
  if (Port* const port = if_open(comm)) [[likely]] {
    return *port;
  }
  const std::lock_guard lock(comm.hook_mutex());
  if (Port* const port = if_open(comm)) {
    return *port;
  }
  NonBlockingAccelerator* const gpu = comm.context().accelerator();
  if (gpu == nullptr) {
    throw no_accelerator_error();
  }
  auto made = std::make_unique<Port>(comm, *gpu, gpu->current_device());
  // If the thread cannot start, the call fails before it has changed anything.
  comm.context().progress_thread().adopt(comm);
  comm.biased_lock().take_turns();
  // The lock loses its bias for good, so that the NonBlockingAccelerator can tell who holds it.
  comm.biased_lock().admit_non_owner();
  {
    const Comm::Lock comm_lock(comm);
    comm.state().copier.prepare(made->device());
    Port& port = comm.hooks().attach(std::move(made));
    for (int peer = 0; peer < comm.size(); ++peer) {
      port.on_peer_lost(peer);
    }
    port.handle_.control->holds_failures =
        (comm.flags() & WPL_COMM_HOLD_ON_FAILURE) != 0 && !comm.was_told_to_abort() ? 1 : 0;
    comm.state().offload = &port.peers_;
    comm.progress_flags.always_driven = true;
  }
  comm.context().progress_thread().adopt(comm);
  deliver_at_exit(comm);
  return *if_open(comm);
}

Port& Port::to_enqueue_on(Comm& comm) {
  Port& port = of(comm);
  if (port.failures_.has_unread()) [[unlikely]] {
    const Comm::QuietLock comm_lock(comm);
    port.failures_.throw_unread();
  }
  return port;
}

Port::Port(Comm& comm, NonBlockingAccelerator& gpu, Device device)
    : PortResources(comm, gpu, device),
      may_spin_(!comm.is_crowded() && usable_processors() > 1),
      callers_locator_(&gpu, /*peeks*/ true),
      windows_(*this),
      proxy_(*this, windows_, peers_),
      peers_(*this, proxy_),
      graphs_(*this, proxy_),
      launch_order_(launcher().make_order(comm.context().settings().graph_order)),
      last_activity_(Clock::now()) {
  std::fill_n(control_.get(), offsetof(on_gpu::PortControl, slots), std::byte{0});
  for (on_gpu::Slot& slot : handle_.control->slots) {
    slot.started = 0;
  }
  std::fill_n(losses_.as<Word>(), comm.size() + 1, 0);
  std::fill_n(troubles_.as<Word>(), comm.size(), on_gpu::kNoTrouble);
  // Load the probe kernel now. Later, a stream that waits could hold up the loading.
  if (comm.size() > 1 && (comm.context().settings().transports & kCudaIpc) != 0) {
    comm.context().ipc().probes.prepare(device);
  }
  if (!may_spin_) {
    comm.state().log.warn(
        "rank {} has no processor to spare for the progress thread, so each operation that the GPU "
        "starts through the port waits {} or more for it",
        comm.rank(), format_duration(kShortestSleep));
  }
}

void Port::close() noexcept {
  try {
    proxy_.poll();  // Answers what is left: every request has ended, and new commands are refused.
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): `closed` releases them.
  }
  std::atomic_ref(handle_.control->closed).store(on_gpu::as_abort_status(WPL_ERR_ABORTED));
  peers_.await_copies();
  std::atomic_ref(handle_.control->holds_failures).store(0);
  await_own_work();
}

// Only waiting for all the GPU's work covers a graph or a kernel of the application's. That wait is
// left for later, unless memory that they may use is about to be freed.
void Port::await_own_work() noexcept try {
  const bool is_all_tracked = launches_.try_await();
  std::vector<std::weak_ptr<void>> graphs = graphs_.list_live();
  if (is_all_tracked && graphs.empty() && !has_device_handles_) {
    return;
  }
  if (!is_all_tracked || has_channels_ || comm_.has_windows() ||
      !registration_.gpu.has_several_ports()) {
    launcher().synchronize_to_free();
  } else {
    leave_to_closed_ports(std::move(graphs));
  }
} catch (const std::exception&) {
  launcher().synchronize_to_free();
}

void Port::leave_to_closed_ports(std::vector<std::weak_ptr<void>> graphs) {
  awaits_failure_ = std::make_shared<std::atomic<bool>>(false);
  const Error why(WPL_ERR_ABORTED, "a graph or a kernel was still using the comm, and has failed");
  registration_.gpu.closed_ports().add(
      {launcher(), std::move(graphs),
       [why, rank = comm_.rank(), awaits = awaits_failure_,
        unread = std::shared_ptr<Word>(control_, &handle_.control->unread)] {
         if (std::atomic_ref(*unread).load() != 0 && awaits->exchange(false)) {
           report_unchecked(rank, why);
         }
       }});
}

bool Port::is_troubled() const noexcept {
  return launches_.has_unended() || std::atomic_ref(handle_.control->failure).load() != 0;
}

std::optional<Error> Port::unread_failure() {
  registration_.gpu.closed_ports().report_failures();
  std::optional<Error> failure = failures_.unread_at_closing();
  if (awaits_failure_) {
    *awaits_failure_ = !failure && !comm_.was_told_to_abort();
  }
  return failure;
}

// While a gate is open, the stream's next send could still give a peer what the failure has left.
void Port::release_held_streams() noexcept {
  is_releasing_ = peers_.has_sends_on_gpu();
  if (!is_releasing_) {
    std::atomic_ref(handle_.control->holds_failures).store(0);
  }
}

void Port::drain() noexcept {
  launcher().synchronize();
  registration_.gpu.release_deferred();
}

bool Port::is_lost(int rank) const noexcept {
  return std::atomic_ref(losses_.as<Word>()[rank + 1]).load() != 0;
}

void Port::adopt_group(std::shared_ptr<void> group) {
  const std::lock_guard lock(callers_mutex_);
  groups_.push_back(std::move(group));
}

void Port::destroy_group(const void* group) noexcept {
  std::shared_ptr<void> gone;  // It outlasts the lock.
  const std::lock_guard lock(callers_mutex_);
  const auto found = std::ranges::find(groups_, group, &std::shared_ptr<void>::get);
  gone = std::move(*found);
  groups_.erase(found);
}

Piece Port::locate(const void* data, std::size_t bytes, Access access) {
  const std::lock_guard lock(callers_mutex_);
  Buffer buffer = callers_locator_.locate(data, bytes, access, WPL_MEMORY_AUTO);
  const Piece found{buffer.data, bytes, 0, buffer.allocation()};
  callers_locator_.recycle(buffer);
  return found;
}

bool Port::poll() {
  bool active = proxy_.poll();
  active |= peers_.poll();
  if (is_releasing_) [[unlikely]] {
    release_held_streams();
  }
  if (active || comm_.must_poll()) {
    keep_spin_window();
  }
  return active;
}

void Port::expect_commands() {
  const Clock::time_point now = Clock::now();
  if (now - last_activity_.load(std::memory_order_relaxed) > kSpinWindow / 16 &&
      now - last_activity_.exchange(now) > kSpinWindow / 2) {
    const Comm::Lock wake_the_progress_thread(comm_);
  }
}

bool Port::tend(Clock::time_point now) {
  // A kernel waits for a rank's signal. Connect to that rank, or its death would go unnoticed.
  if (std::atomic_ref(handle_.control->awaited).load(std::memory_order_relaxed) != 0) {
    const Word awaited = std::atomic_ref(handle_.control->awaited).exchange(0);
    if (awaited - 1 <= static_cast<Word>(comm_.size()) && !comm_.aborted()) {
      comm_.listen_to(static_cast<int>(awaited) - 2);
    }
  }
  if (now >= next_sharing_check_) {
    check_gpu_sharing(now);
  }
  failures_.tend(now);
  registration_.gpu.closed_ports().report_failures();
  graphs_.forget_destroyed();
  launch_memory_.release_ended();
  bool changed = windows_.tend();
  changed |= peers_.tend();
  return proxy_.tend(now) || changed;
}

void Port::check_gpu_sharing(Clock::time_point now) {
  next_sharing_check_ = now + std::chrono::seconds(1);
  if (comm_.state().settings.log == LogLevel::kOff) {
    next_sharing_check_ = Clock::time_point::max();
  } else if (registration_.gpu.is_time_sliced(device_)) {
    next_sharing_check_ = Clock::time_point::max();
    comm_.state().log.warn(
        "rank {} takes turns on its GPU with another process, so a wait on the GPU may take "
        "milliseconds; MPS (nvidia-cuda-mps-control -d) lets them run together",
        comm_.rank());
  }
}

Duration Port::longest_sleep(Clock::time_point now) const noexcept {
  const auto quiet =
      std::chrono::floor<Duration>(now - last_activity_.load(std::memory_order_relaxed));
  const Duration for_peers = peers_.longest_sleep();
  if (quiet < kSpinWindow || for_peers == Duration::zero()) {
    return may_spin_ ? Duration::zero() : kShortestSleep;
  }
  const bool is_unneeded = proxy_.is_idle() && windows_.empty() && job_queue().is_quiet();
  return std::min(for_peers, is_unneeded ? kIdleSleep : std::min(quiet / 64, kLongestProxySleep));
}

void Port::on_peer_lost(int peer) noexcept {
  Word* const losses = losses_.as<Word>() + 1;
  const std::optional<Error>& loss = comm_.peer(peer).loss;
  if (!loss) {
    return;
  }
  std::atomic_ref(losses[peer]).store(on_gpu::as_abort_status(loss->status()));
  try {
    if (const std::optional<Error> why = comm_.receiver().why_hopeless(WPL_ANY_SOURCE)) {
      std::atomic_ref(losses[WPL_ANY_SOURCE]).store(on_gpu::as_abort_status(why->status()));
    }
  } catch (const std::bad_alloc&) {  // There was no memory for the error's text.
    std::atomic_ref(losses[WPL_ANY_SOURCE]).store(on_gpu::as_abort_status(WPL_ERR_PEER_LOST));
  }
}

}  // namespace wpl
