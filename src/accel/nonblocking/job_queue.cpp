#include "accel/nonblocking/job_queue.hpp"

#include "accel/nonblocking/drain_kernel.hpp"

namespace wpl {
namespace {

constexpr std::size_t kNarrow = 0;
constexpr std::size_t kWide = 1;

/// A waiting kernel runs a short job in a few microseconds, so after this long it needs help.
constexpr Duration kStall{40};

/// The narrow drain kernel stays this long for the jobs that usually follow.
constexpr Duration kLinger{100};

/// More jobs than this are worth a launch of the wide drain kernel.
constexpr std::uint64_t kBacklog = 4;

std::uint64_t read(std::uint64_t& word) {
  return std::atomic_ref(word).load(std::memory_order_acquire);
}

}  // namespace

JobQueue::JobQueue(DeviceMemory& accelerator, std::unique_ptr<Launcher> launcher, Device device,
                   DriverThread& driver_thread)
    : driver_thread_(driver_thread),
      launcher_(std::move(launcher)),
      ring_(new (accelerator.allocate_pinned(device, sizeof *ring_)) on_gpu::JobRing{},
            {accelerator, device}),
      counters_(accelerator, device, sizeof(on_gpu::JobCounters)),
      handle_{.ring = ring_.get(),
              .counters = reinterpret_cast<on_gpu::JobCounters*>(counters_.allocation.base)},
      drain_kernels_{DrainKernel(*launcher_), DrainKernel(*launcher_)},
      copy_stream_(launcher_->create_stream(), {*launcher_}) {}

// ---- Jobs --------------------------------------------------------------------------------------

std::uint64_t JobQueue::try_post(const on_gpu::Job& job) {
  const std::lock_guard lock(mutex_);
  if (posted_ - retired_ == on_gpu::kJobs) {
    return 0;
  }
  if (posted_ == retired_) {
    last_progress_ = Clock::now();
  }
  ring_->jobs[posted_ % on_gpu::kJobs] = job;
  // The acquire is the GPU's load of `posted` in try_take_job.
  std::atomic_ref(ring_->posted).store(++posted_, std::memory_order_release);
  return posted_;
}

std::uint64_t JobQueue::retired() noexcept {
  const std::lock_guard lock(mutex_);
  const std::uint64_t before = retired_;
  while (retired_ != posted_ && read(ring_->done[retired_ % on_gpu::kJobs]) == retired_ + 1) {
    ++retired_;
  }
  if (retired_ != before) {
    last_progress_ = Clock::now();
    heartbeat_ = read(ring_->heartbeat);
  }
  try {
    if (retired_ != posted_ && !failure_) {
      drain_if_due();
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next call tries again.
  }
  return retired_;
}

void JobQueue::drain_if_due() {
  const std::uint64_t backlog = posted_ - retired_;
  const Duration stalled = std::chrono::floor<Duration>(Clock::now() - last_progress_);
  const bool has_waiter = read(ring_->heartbeat) != heartbeat_;
  if (backlog > kBacklog) {
    drain(kWide,
          static_cast<unsigned>(std::min<std::uint64_t>(backlog, 4 * launcher_->most_blocks())),
          Duration(10));
  } else if (stalled >= (has_waiter ? kStall : kStall / 8)) {
    drain(kNarrow, kBacklog, kLinger);
  }
}

void JobQueue::call_later(std::function<void()> call) {
  driver_thread_.post([this, call = std::move(call)] {
    try {
      call();
    } catch (...) {
      const std::lock_guard lock(mutex_);
      failure_ = current_error();
    }
  });
}

void JobQueue::copy_later(const Copy& copy, std::shared_ptr<std::atomic<bool>> has_copied) {
  call_later([this, copy, has_copied = std::move(has_copied)] {
    launcher_->copy(copy_stream_.get(), copy);
    *has_copied = true;
  });
}

void JobQueue::drain(std::size_t which, unsigned blocks, Duration linger) {
  DrainKernel& drain_kernel = drain_kernels_[which];
  // Only one launch of each drain kernel is in flight at a time.
  if (read(ring_->marks[which]) != drain_kernel.launched) {
    return;
  }
  const DrainLaunch launch{
      handle_,
      {&ring_->marks[which], drain_kernel.launched + 1, &handle_.counters->scratch[which]},
      static_cast<std::uint64_t>(linger.count()) * 1000};
  launch_later(drain_kernel.stream.get(), launch, blocks, nullptr);
  ++drain_kernel.launched;
}

void JobQueue::check() {
  const std::lock_guard lock(mutex_);
  if (failure_) {
    throw Error(*failure_);
  }
  if (!is_checking_.exchange(true)) {
    call_later([this] {
      launcher_->check(drain_kernels_[kNarrow].stream.get());
      is_checking_ = false;
    });
  }
}

// ---- The application's streams -----------------------------------------------------------------

bool JobQueue::has_caught_up(const TrackedStream& tracked) const noexcept {
  return read(ring_->marks[tracked.mark]) == tracked.launched;
}

// Nothing tells us when a stream is destroyed. So once all marks are taken, a new stream takes over
// the entry of one that has no work, and continues its count.
JobQueue::TrackedStream* JobQueue::track(std::uint64_t stream) {
  if (const auto found = streams_.find(stream); found != streams_.end()) [[likely]] {
    return &found->second;
  }
  if (const std::size_t mark = drain_kernels_.size() + streams_.size(); mark != on_gpu::kMarks) {
    return &streams_.emplace(stream, TrackedStream{.mark = mark}).first->second;
  }
  const auto idle = std::ranges::find_if(streams_, [&](const auto& entry) {
    return entry.second.launching.use_count() == 1 && has_caught_up(entry.second);
  });
  if (idle == streams_.end()) {
    return nullptr;
  }
  auto tracked = streams_.extract(idle);
  tracked.key() = stream;
  return &streams_.insert(std::move(tracked)).position->second;
}

LaunchCounter JobQueue::begin_launch(Stream stream, StreamLock& held) {
  const std::uint64_t identity = launcher_->identify(stream);
  std::unique_lock lock(mutex_);
  TrackedStream* const tracked = track(identity);
  if (tracked == nullptr) {
    expect_untracked_waits();
    return {};
  }
  held.mutex = tracked->launching;
  held.lock = std::unique_lock(*held.mutex, std::try_to_lock);
  if (!held.lock) {
    lock.unlock();
    held.lock.lock();
    lock.lock();
  }
  const std::size_t mark = tracked->mark;
  return {&ring_->marks[mark], ++tracked->launched, &handle_.counters->scratch[mark]};
}

void JobQueue::undo_launch(const LaunchCounter& mark) noexcept {
  const std::lock_guard lock(mutex_);
  for (auto& [identity, tracked] : streams_) {
    if (&ring_->marks[tracked.mark] == mark.word && tracked.launched == mark.number) {
      --tracked.launched;
    }
  }
}

bool JobQueue::is_quiet() noexcept {
  if (has_untracked_waits_ || graphs_ != 0) {
    return false;
  }
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(streams_,
                             [&](const auto& entry) { return has_caught_up(entry.second); });
}

}  // namespace wpl
