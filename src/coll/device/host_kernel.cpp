#include "coll/device/host_kernel.hpp"

#include "coll/device/launch_collective.hpp"
#include "coll/device/turn_kernel.hpp"
#include "gpu/port_resources.hpp"

namespace wpl::coll {
namespace {

/// While a kernel runs, the driver is asked this often whether the GPU has failed.
constexpr Duration kCheckPeriod = std::chrono::milliseconds(125);

/// How many of this process's ranks have offered a kernel for a collective that has not ended.
std::atomic<int> offers_in_process{0};

bool is_all_on(Device device, const Call& call) noexcept {
  const auto is_within_reach = [&](const Range& range) {
    return !range.is_on_gpu() || range.allocation.device == device;
  };
  return is_within_reach(call.input) && is_within_reach(call.output) &&
         (!call.lists || (is_within_reach(call.lists->received) &&
                          std::ranges::all_of(call.lists->given, is_within_reach)));
}

}  // namespace

HostKernel::HostKernel(Comm& comm, Device device)
    : comm_(comm),
      gpu_(*comm.context().accelerator()),
      order_(comm.state().collective_order(kCollectiveSpace)),
      control_(new (gpu_.allocate_pinned(device, sizeof *control_)) Control{}, {gpu_, device}),
      workspaces_(comm, kCollectiveSpace, device, *gpu_.make_launcher(device)),
      stream_(gpu_, device) {}

// ---- Deciding ----------------------------------------------------------------------------------

bool HostKernel::may_launch(const Call& call, bool is_awaited) const {
  const Device device = workspaces_.device();
  // On a GPU that is time-sliced, a kernel that waits for a peer's costs milliseconds.
  if (workspaces_.own() == nullptr || stream_.failure() || !is_all_on(device, call) ||
      gpu_.is_time_sliced(device)) {
    return false;
  }
  // A stream that waits can hold a launch up. A reduction needs one either way, but the copies of
  // other collectives are jobs, which that stream does itself.
  JobQueue* const job_queue = call.signature.reduces() ? nullptr : gpu_.find_job_queue(device);
  return job_queue == nullptr || (is_awaited && job_queue->is_quiet());
}

KernelOffer HostKernel::offer(const Call& call, bool is_awaited) {
  const bool has_verdict = workspaces_.verdict() != WorkspaceControl::kPending;
  if ((has_verdict && !workspaces_.are_ready()) || !may_launch(call, is_awaited)) {
    return {};
  }
  blocks_ = blocks_for(call, workspaces_.placement());
  plan_ = workspaces_.plan(&call, blocks_);
  if (plan_.signature == 0) {
    return {};
  }
  blocks_ = std::min(blocks_, comm_.state().settings.sms_for(call.max_sms));
  call_ = &call;
  // A caller that goes on may block in cudaFree until the kernel ends, and so block those that
  // could stop it.
  timeout_ = is_awaited ? kForever : comm_.state().settings.timeout;
  const bool is_alone = offers_in_process.fetch_add(1) == 0;
  if (!has_verdict) {
    return {KernelOffer::kUnmapped, launched_};
  }
  const bool needs_no_meeting = is_awaited && is_alone && has_succeeded_;
  return {needs_no_meeting ? KernelOffer::kAtOnce : KernelOffer::kMapped, launched_};
}

// A kernel succeeds only if every rank has launched it. So if all the ranks' last kernels have
// succeeded, they were of one collective, and the SequenceWords agree.
void HostKernel::begin(ArgumentCheck& check) {
  check_ = &check;
  number_ = check.offer().number;
  order_.awaits_gpu = true;
  if (check.offer().readiness == KernelOffer::kUnmapped) {
    phase_ = Phase::kMapping;
    workspaces_.start();
  } else {
    launch(check.offer().readiness == KernelOffer::kMapped);
  }
}

// ---- Running -----------------------------------------------------------------------------------

void HostKernel::launch(bool meets) {
  WorkspaceTail* const tail = workspaces_.tail();
  launched_ = number_ + 1;
  has_succeeded_ = false;
  checked_at_.reset();
  std::atomic_ref(control_->fell_back).store(kNoFallback, std::memory_order_relaxed);
  set_loss(comm_.rank(), false);
  CollectiveLaunch collective{};
  collective.port = {WPL_DEVICE_VERSION,
                     reinterpret_cast<on_gpu::PortControl*>(control_->port.data()),
                     &tail->port,
                     &control_->losses[1],
                     {&control_->ring, &tail->jobs},
                     0,
                     comm_.rank(),
                     comm_.size(),
                     nullptr,
                     nullptr};
  collective.mark = {&control_->exited, launched_, &tail->scratch};
  collective.command.timeout_us = timeout_for_gpu(timeout_);
  collective.plan = plan_;
  collective.scratch = &tail->scratch;
  collective.fell_back = &control_->fell_back;
  const StartWait wait{plan_.own, &workspaces_.control(), NonBlockingAccelerator::kPatience.count(),
                       number_, false};
  phase_ = meets ? Phase::kArriving : Phase::kRunning;
  stream_.run([collective, wait, meets, blocks = blocks_](Launcher& launcher, Stream stream) {
    if (meets) {
      const TurnLaunch meeting{{}, TurnLaunch::Mode::kAwaitLaunches, collective.port, wait};
      launcher.launch(stream, meeting, 1);
    }
    launch_collective(launcher, stream, collective, blocks);
  });
}

HostKernel::Outcome HostKernel::advance() {
  if (phase_ == Phase::kMapping) {
    workspaces_.poll();
    if (workspaces_.verdict() != WorkspaceControl::kAllMapped) {
      return workspaces_.verdict() == WorkspaceControl::kPending ? Outcome::kWaiting
                                                                 : Outcome::kFellBack;
    }
    launch(true);
  }
  if (const std::optional<Error>& failure = stream_.failure()) [[unlikely]] {
    throw Error(*failure);
  }
  if (phase_ != Phase::kRunning) {
    return try_meet();
  }
  if (!has_exited()) {
    // The kernel knows whether it still needs a peer that has gone.
    for (int peer = 0; comm_.receiver().has_lost_any() && peer < comm_.size(); ++peer) {
      set_loss(peer, comm_.peer(peer).loss.has_value());
    }
    return Outcome::kWaiting;
  }
  const on_gpu::Word why = std::atomic_ref(control_->fell_back).load(std::memory_order_relaxed);
  if (why >= kFirstRankIsLate) {
    throw Error(WPL_ERR_TIMEOUT, "timed out after {}: the kernel of rank {} has stalled",
                format_duration(timeout_), why - kFirstRankIsLate);
  }
  has_succeeded_ = why == kNoFallback;
  return has_succeeded_ ? Outcome::kSucceeded : Outcome::kFellBack;
}

HostKernel::Outcome HostKernel::try_meet() {
  WorkspaceControl& words = workspaces_.control();
  if (phase_ == Phase::kArriving) {
    if (!stream_.has_launched_all() || std::atomic_ref(words.arrived).load() != launched_) {
      return Outcome::kWaiting;
    }
    phase_ = Phase::kMeeting;
    order_.move_on(true);
    check_->begin(*call_);
  }
  if (const Progress progress = check_->advance(); progress != Progress::kEnded) {
    return progress == Progress::kMoved ? Outcome::kMoved : Outcome::kWaiting;
  }
  phase_ = Phase::kRunning;
  std::atomic_ref(words.all_arrived).store(launched_);  // The acquire is in HostWordWait::attempt.
  return Outcome::kMoved;
}

bool HostKernel::has_exited() const noexcept {
  return std::atomic_ref(control_->exited).load(std::memory_order_acquire) == launched_;
}

void HostKernel::set_loss(int rank, bool is_lost) noexcept {
  std::atomic_ref(control_->losses[rank + 1])
      .store(is_lost ? on_gpu::as_abort_status(WPL_ERR_CANCELLED) : 0, std::memory_order_relaxed);
}

// ---- Ending ------------------------------------------------------------------------------------

void HostKernel::stop() noexcept { set_loss(comm_.rank(), true); }

bool HostKernel::try_drain() noexcept { return has_exited() || stream_.failure(); }

void HostKernel::end() noexcept {
  if (std::exchange(call_, nullptr) != nullptr) {
    --offers_in_process;
    phase_ = Phase::kIdle;
    order_.awaits_gpu = false;
  }
}

void HostKernel::tend(Clock::time_point now) noexcept {
  if (try_drain()) {
    return;
  }
  checked_at_ = checked_at_.value_or(now);
  if (now - *checked_at_ > kCheckPeriod) {
    checked_at_ = now;
    stream_.check_aside();
  }
}

std::string HostKernel::explain() const {
  switch (phase_) {
    case Phase::kMapping:
      return fmt::format("rank {} has not mapped the workspaces", workspaces_.late_rank());
    case Phase::kArriving:
      return "its kernel has not started, so the GPU or its driver is busy";
    case Phase::kMeeting:
      return "the kernel of another rank has not started";
    default:
      return "its kernel waits for the GPU, or for the kernel of another rank";
  }
}

}  // namespace wpl::coll
