#include "coll/collectives.hpp"

#include "coll/device/enqueue.hpp"
#include "coll/device/selector.hpp"
#include "coll/device/staged_lists.hpp"
#include "core/progress/await.hpp"
#include "core/progress/queue.hpp"

namespace wpl::coll {
namespace {

/// How often the progress thread looks whether the mapping that a collective waits for has ended.
constexpr Duration kMappingPoll{100};

Topology topology_of(const Comm& comm) {
  std::vector<int> machine_of;
  machine_of.reserve(static_cast<std::size_t>(comm.size()));
  for (int rank = 0; rank < comm.size(); ++rank) {
    machine_of.push_back(comm.peer(rank).machine);
  }
  return {comm.rank(), machine_of};
}

/// Returns the GPU on which the call needs a GpuReducer, or kHost.
Device reducing_device(const Call& call, int size) noexcept {
  const bool needs_reducer =
      call.input.is_on_gpu() && (size > 1 || call.signature.premultiplies()) &&
      (call.signature.reduces() ||
       (call.signature.kind >= WPL_COLLECTIVE_ALLTOALL && call.is_in_place()));
  return needs_reducer ? call.input.allocation.device : kHost;
}

/// Returns the GPU of a call's buffers, or kHost.
Device device_of(const Call& call) noexcept {
  return (call.input.is_on_gpu() ? call.input : call.output).allocation.device;
}

void check_devices(const Call& call, Device port) {
  const auto check = [&](const Range& range) {
    if (range.is_on_gpu() && range.allocation.device != port) {
      throw Error(WPL_ERR_INVALID, "a buffer or a list is on another GPU than the comm's port");
    }
  };
  check(call.input);
  check(call.output);
  if (call.lists) {
    check(call.lists->received);
    std::ranges::for_each(call.lists->given, check);
  }
}

/// Returns the output that a failure fills with NaN. A broadcast's root must keep its input.
std::span<std::byte> poisoned_by_failure(const Call& call, int rank) noexcept {
  const bool is_source = call.signature.kind == WPL_COLLECTIVE_BROADCAST &&
                         call.signature.root == rank && call.output.data == call.input.data;
  return {call.output.data, call.output.is_on_gpu() && !is_source ? call.output.bytes : 0};
}

}  // namespace

Collectives& Collectives::of(Comm& comm) {
  Collectives* const found = comm.hooks().find<Collectives>();
  return found != nullptr ? *found : comm.hooks().attach(std::make_unique<Collectives>(comm));
}

MappedWindows& Collectives::windows_of(Comm& comm) {
  const Comm::QuietLock comm_lock(comm);
  return of(comm).windows_;
}

Collectives::Collectives(Comm& comm)
    : comm_(comm),
      topology_(topology_of(comm)),
      may_have_host_kernel_(Workspaces::are_possible(comm) &&
                            (comm.context().settings().transports & kCudaIpc) != 0),
      from_host_(comm, *this, kCollectiveSpace, topology_),
      from_streams_(comm, *this, kStreamCollectiveSpace, topology_) {}

bool Collectives::poll() {
  bool moved = workspaces_ && workspaces_->poll();
  moved |= from_host_.is_busy() && from_host_.advance();
  return (from_streams_.is_busy() && from_streams_.advance()) || moved;
}

bool Collectives::tend(Clock::time_point now) {
  for (const auto& [key, reducer] : reducers_) {
    reducer->tend(now);
  }
  if (!host_kernel_) {
    return false;
  }
  host_kernel_->tend(now);
  return host_kernel_->workspaces().poll();
}

Duration Collectives::longest_sleep(Clock::time_point /*now*/) const noexcept {
  return workspaces_ && workspaces_->is_urgent() ? kMappingPoll : kForever;
}

GpuReducer* Collectives::find_reducer(Space space, Device device) const noexcept {
  const auto found = reducers_.find({space, device});
  return found != reducers_.end() ? found->second.get() : nullptr;
}

GpuReducer* Collectives::add_reducer(Space space, Device device) {
  const std::lock_guard lock(comm_.hook_mutex());
  if (GpuReducer* const found = find_reducer(space, device)) {
    return found;
  }
  const Workspaces* const of_host = host_kernel_ ? &host_kernel_->workspaces() : nullptr;
  auto made = std::make_unique<GpuReducer>(comm_, space, device,
                                           space == kCollectiveSpace ? of_host : workspaces_.get());
  const Comm::Lock comm_lock(comm_);
  return reducers_.try_emplace({space, device}, std::move(made)).first->second.get();
}

HostKernel* Collectives::add_host_kernel(Device device) {
  const std::lock_guard lock(comm_.hook_mutex());
  if (!host_kernel_) {
    // The driver refuses new memory at an old mapping's address, so finish any unmapping first.
    comm_.context().accelerator()->release_all_if_due();
    auto made = std::make_unique<HostKernel>(comm_, device);
    const Comm::Lock comm_lock(comm_);
    host_kernel_ = std::move(made);
    host_kernel_->workspaces().check_own();
  }
  return host_kernel_.get();
}

const Workspaces* Collectives::add_workspaces(Port& port) {
  const std::lock_guard lock(comm_.hook_mutex());
  if (!workspaces_) {
    auto made =
        std::make_unique<Workspaces>(comm_, kStreamCollectiveSpace, port.device(), port.launcher());
    const Comm::Lock comm_lock(comm_);
    workspaces_ = std::move(made);
    workspaces_->start();
  }
  return workspaces_.get();
}

Request* Collectives::start(Comm& comm, const wpl_collective& given, Caller caller) {
  Port::release_deferred_if_quiet(comm);
  // The first call on a GPU loops again, since what it needs there is made without the comm lock.
  for (;;) {
    Collectives* self = nullptr;
    Device device = kHost;
    Device kernel_device = kHost;
    {
      const Comm::Lock comm_lock(comm);
      self = &of(comm);
      comm.catch_up();
      Call& call = self->reused_call_;
      check_call(given, comm.rank(), comm.size(), comm.locator(), call);
      if ((call.signature.flags & Signature::kOnGpu) != 0) [[unlikely]] {
        device = reducing_device(call, comm.size());
        kernel_device = self->may_have_host_kernel_ ? device_of(call) : kHost;
      } else if (caller == Caller::kWaits && self->from_host_.try_run_now(call)) {
        return nullptr;
      }
      const GpuMeans gpu{self->find_reducer(kCollectiveSpace, device),
                         kernel_device != kHost ? self->host_kernel_.get() : nullptr,
                         caller == Caller::kWaits};
      if ((gpu.reducer != nullptr || device == kHost) &&
          (gpu.kernel != nullptr || kernel_device == kHost)) {
        Request& request = self->from_host_.start(call, gpu, reinterpret_cast<Queue*>(given.queue),
                                                  given.cookie, caller == Caller::kDetaches);
        return caller != Caller::kDetaches ? &request : nullptr;
      }
    }
    if (kernel_device != kHost) {
      self->add_host_kernel(kernel_device);
    }
    if (device != kHost) {
      self->add_reducer(kCollectiveSpace, device);
    }
  }
}

void Collectives::finish(Request& request, Duration timeout) {
  Comm& comm = *request.comm;
  {
    const Comm::Lock comm_lock(comm);
    static_cast<void>(spin_for(comm, request, true));
  }
  if (!request.ended()) {
    await_or_withdraw(request, timeout);
  }
  const Comm::Lock comm_lock(comm);
  const std::optional<Error> failure = request.failure;
  comm.requests().release(request);
  if (failure) {
    throw Error(*failure);
  }
}

void Collectives::fail_in_order(Comm& comm, const Error& why) noexcept {
  try {
    const Comm::Lock comm_lock(comm);
    of(comm).from_host_.fail_in_order(why, true);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): aborted, or out of memory.
  }
}

void Collectives::fail_in_order_on(Stream stream, Comm& comm, wpl_collective_kind kind,
                                   const Error& why) noexcept {
  try {
    Port& port = Port::of(comm);
    Collectives* self = nullptr;
    {
      const Comm::Lock comm_lock(comm);
      self = &of(comm);
    }
    // Even a refused call needs a plan, to tell peers that wait in their workspaces to fall back.
    StreamCollective refused{0, {}, {}, 1, Duration(WPL_DEFAULT_TIMEOUT), false, true, {}, nullptr};
    try {
      if (Workspaces::are_possible(comm)) {
        const Workspaces* const workspaces = self->add_workspaces(port);
        refused.plan = workspaces->plan(nullptr, refused.blocks);
        refused.control = &workspaces->control();
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): then no rank has any.
    }
    enqueue_collective(port, stream, refused,
                       [self, kind, why](const on_gpu::Command& command) -> Request& {
                         Sequence& sequence = self->from_streams_;
                         sequence.skip_to(command.offset);
                         return sequence.fail_in_order(why, false, kind);
                       });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the stream cannot be used.
  }
}

void Collectives::check_enqueue(Comm& comm, const wpl_collective& given) {
  Port& port = Port::to_enqueue_on(comm);
  Call call;
  const Comm::QuietLock comm_lock(comm);
  comm.check_not_aborted();
  check_call(given, comm.rank(), comm.size(), port.locator(), call);
  check_devices(call, port.device());
}

void Collectives::enqueue(Comm& comm, const wpl_collective& given, Duration timeout,
                          Stream stream) {
  Port& port = Port::to_enqueue_on(comm);
  Call call;
  Collectives* self = nullptr;
  Device device = kHost;
  GpuReducer* reducer = nullptr;
  const Workspaces* workspaces = nullptr;
  bool are_mapped = false;
  {
    const Comm::QuietLock comm_lock(comm);
    comm.check_not_aborted();
    self = &of(comm);
    check_call(given, comm.rank(), comm.size(), port.locator(), call);
    device = reducing_device(call, comm.size());
    reducer = self->find_reducer(kStreamCollectiveSpace, device);
    workspaces = self->workspaces_.get();
    are_mapped = workspaces != nullptr && workspaces->are_ready();
  }
  check_devices(call, port.device());
  if (workspaces == nullptr && Workspaces::are_possible(comm)) {
    workspaces = self->add_workspaces(port);
  }
  if (reducer == nullptr && device != kHost) {
    reducer = self->add_reducer(kStreamCollectiveSpace, device);
  }
  unsigned blocks = blocks_for(call, {comm.rank(), comm.size(), port.launcher().most_blocks(), 0});
  const std::shared_ptr<const StagedLists> lists =
      workspaces != nullptr ? StagedLists::of(call, port) : nullptr;
  WorkspacePlan plan = workspaces != nullptr
                           ? workspaces->plan(&call, blocks, lists ? &lists->on_gpu : nullptr)
                           : WorkspacePlan{};
  self->windows_.place_buffers(plan, call, port);
  blocks = std::min(blocks, port.max_sms(call.max_sms));
  const bool suits_workspaces = plan.signature != 0;
  enqueue_collective(
      port, stream,
      {given.kind, plan, reducer != nullptr ? reducer->queue() : ReduceQueue{}, blocks, timeout,
       are_mapped && suits_workspaces, false, poisoned_by_failure(call, comm.rank()),
       workspaces != nullptr ? &workspaces->control() : nullptr},
      [self, call, lists, reducer, suits_workspaces](const on_gpu::Command& command) -> Request& {
        return self->start_fallback(command, call, reducer, suits_workspaces);
      });
}

Request& Collectives::start_fallback(const on_gpu::Command& command, const Call& call,
                                     GpuReducer* reducer, bool suits_workspaces) {
  from_streams_.skip_to(command.offset);
  std::optional<Error> failure = suits_workspaces ? workspaces_->refusal() : std::nullopt;
  const bool has_waited_in_vain = command.offset == 0 && workspaces_ &&
                                  workspaces_->first_wait() == WorkspaceControl::kTimedOut;
  if (command.how == kBadOffer) {
    failure = Error(WPL_ERR_PROTOCOL, "a rank has named a buffer that lies outside its window");
  }
  if (command.how >= kFirstRankIsLate || has_waited_in_vain) {
    const int late = has_waited_in_vain ? workspaces_->late_rank()
                                        : static_cast<int>(command.how - kFirstRankIsLate);
    failure =
        Error(WPL_ERR_TIMEOUT, "timed out after {}: rank {} has not started it, or has stalled",
              format_duration(Duration(command.timeout_us)), late);
  }
  return failure ? from_streams_.fail_in_order(*failure, false, call.signature.kind)
                 : from_streams_.start(call, {reducer}, nullptr, nullptr, false);
}

void Collectives::allgather(Comm& comm, std::span<const std::byte> mine, std::span<std::byte> all,
                            Duration timeout, Step step) {
  wpl_collective given{};
  given.kind = WPL_COLLECTIVE_ALLGATHER;
  given.input = mine.data();
  given.input_count = mine.size();
  given.output = all.data();
  given.output_count = all.size();
  given.memory = WPL_MEMORY_HOST;
  Request* request = nullptr;
  {
    const Comm::Lock comm_lock(comm);
    Call call;
    check_call(given, comm.rank(), comm.size(), comm.locator(), call);
    call.signature.root = step != Step::kOnly ? Signature::kSplit : 0;
    call.has_next_step = step == Step::kOfSplit;
    request = &of(comm).from_host_.start(call, {}, nullptr, nullptr, false);
  }
  finish(*request, timeout);
}

}  // namespace wpl::coll
