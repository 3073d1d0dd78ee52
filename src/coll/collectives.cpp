#include "coll/collectives.hpp"

#include "core/await.hpp"
#include "core/queue.hpp"
#include "gpu/launch.hpp"

namespace wpl::coll {
namespace {

/// What a block of a stream's kernel is worth waking for.
constexpr std::uint64_t kBlockBytes = 64 * 1024;

Topology topology_of(const Comm& comm) {
  std::vector<int> machine_of;
  machine_of.reserve(static_cast<std::size_t>(comm.size()));
  for (int rank = 0; rank < comm.size(); ++rank) {
    machine_of.push_back(comm.peer(rank).machine);
  }
  return {comm.rank(), machine_of};
}

/// The GPU on which it needs a folder, or kHost.
Device folding_device(const Call& call, int size) noexcept {
  const bool needs_folder =
      call.input.is_on_gpu() && size > 1 &&
      (call.signature.reduces() || (call.signature.kind >= WPL_ALLTOALL && call.is_in_place()));
  return needs_folder ? call.input.allocation.device : kHost;
}

/// Its blocks spin, and those of all the ranks that may share the GPU must fit on it at once.
unsigned most_blocks(const Port& port) noexcept {
  constexpr int kMostSharing = 16;
  const auto sharing = static_cast<unsigned>(std::clamp(port.comm().size(), 2, kMostSharing));
  return std::max(2 * port.launcher().most_blocks() / sharing, 1U);
}

void check_devices(const Call& call, Device port) {
  std::vector<const Range*> ranges{&call.input, &call.output};
  if (call.lists) {
    ranges.push_back(&call.lists->received);
    for (const Range& list : call.lists->given) {
      ranges.push_back(&list);
    }
  }
  for (const Range* range : ranges) {
    if (range->is_on_gpu() && range->allocation.device != port) {
      throw Error(WPL_ERR_INVALID, "a buffer or a list is on another GPU than the comm's port");
    }
  }
}

}  // namespace

Collectives& Collectives::of(Comm& comm) {
  Collectives* const found = comm.annex<Collectives>();
  return found != nullptr ? *found : comm.attach(std::make_unique<Collectives>(comm));
}

Collectives::Collectives(Comm& comm)
    : comm_(comm),
      topology_(topology_of(comm)),
      from_host_(comm, kCollectiveSpace, topology_),
      from_streams_(comm, kStreamCollectiveSpace, topology_) {}

bool Collectives::tend(Clock::time_point now) {
  for (const auto& [key, folder] : folders_) {
    folder->tend(now);
  }
  return false;
}

GpuFolder* Collectives::find_folder(Space space, Device device) const noexcept {
  const auto found = folders_.find({space, device});
  return found != folders_.end() ? found->second.get() : nullptr;
}

GpuFolder* Collectives::add_folder(Space space, Device device) {
  const std::lock_guard lock(comm_.annex_mutex());
  if (GpuFolder* const found = find_folder(space, device)) {
    return found;
  }
  auto made = std::make_unique<GpuFolder>(*comm_.context().accelerator(), device,
                                          comm_.parts().agenda(space), space != kCollectiveSpace);
  const Comm::Pass pass(comm_);
  return folders_.try_emplace({space, device}, std::move(made)).first->second.get();
}

Request* Collectives::start(Comm& comm, const wpl_collective& given, Caller caller) {
  if (comm.attendance.has_port.load(std::memory_order_relaxed)) [[unlikely]] {
    comm.context().accelerator()->catch_up_if_quiet();
  }
  // The first reduction on a GPU goes round twice, since its folder is made without a Pass.
  for (;;) {
    Collectives* self = nullptr;
    Device device = kHost;
    {
      const Comm::Pass pass(comm);
      self = &of(comm);
      Call& call = self->draft_;
      check_call(given, comm.rank(), comm.size(), comm.locator(), call);
      device = folding_device(call, comm.size());
      if (device == kHost && caller == Caller::kWaits && self->from_host_.try_run_now(call)) {
        return nullptr;
      }
      if (GpuFolder* const folder = self->find_folder(kCollectiveSpace, device);
          folder != nullptr || device == kHost) {
        Request& request =
            self->from_host_.start(call, folder, reinterpret_cast<Queue*>(given.queue),
                                   given.cookie, caller == Caller::kDetaches);
        return caller != Caller::kDetaches ? &request : nullptr;
      }
    }
    self->add_folder(kCollectiveSpace, device);
  }
}

void Collectives::finish(Request* request, Duration timeout) {
  if (request == nullptr) {
    return;
  }
  Comm& comm = *request->comm;
  {
    const Comm::Pass pass(comm);
    static_cast<void>(spin_for(comm, *request, true));
  }
  if (!request->ended()) {
    await_or_withdraw(*request, timeout);
  }
  const Comm::Pass pass(comm);
  const std::optional<Error> failure = request->failure;
  comm.requests().release(*request);
  if (failure) {
    throw Error(*failure);
  }
}

void Collectives::forfeit(Comm& comm, const Error& why) noexcept {
  try {
    const Comm::Pass pass(comm);
    of(comm).from_host_.forfeit(why, true);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): aborted, or out of memory.
  }
}

void Collectives::forfeit_on(Stream stream, Comm& comm, const Error& why) noexcept {
  try {
    enqueue_collective(
        Port::of(comm), stream, {0, {}, 1, Duration(WPL_NO_TIMEOUT)},
        [&comm, why]() -> Request& { return of(comm).from_streams_.forfeit(why, false); });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the stream cannot be used.
  }
}

void Collectives::enqueue(Comm& comm, const wpl_collective& given, Duration timeout,
                          Stream stream) {
  Port& port = Port::of(comm);
  Call call;
  Collectives* self = nullptr;
  {
    Comm::Pass pass(comm);
    pass.changed_nothing();
    if (const std::optional<Error>& aborted = comm.peer(comm.rank()).loss) {
      throw Error(*aborted);
    }
    self = &of(comm);
    check_call(given, comm.rank(), comm.size(), port.locator(), call);
  }
  check_devices(call, port.device());
  const Device device = folding_device(call, comm.size());
  GpuFolder* const folder =
      device != kHost ? self->add_folder(kStreamCollectiveSpace, device) : nullptr;
  const bool is_on_gpu = (call.signature.flags & Signature::kOnGpu) != 0;
  const std::uint64_t bytes = is_on_gpu ? std::max(call.input.bytes, call.output.bytes) : 0;
  const auto blocks =
      static_cast<unsigned>(std::clamp<std::uint64_t>(bytes / kBlockBytes, 1, most_blocks(port)));
  enqueue_collective(port, stream,
                     {given.kind, folder != nullptr ? folder->desk() : FoldDesk{}, blocks, timeout},
                     [self, call, folder]() -> Request& {
                       return self->from_streams_.start(call, folder, nullptr, nullptr, false);
                     });
}

void Collectives::allgather(Comm& comm, std::span<const std::byte> mine, std::span<std::byte> all,
                            Duration timeout, Step step) {
  wpl_collective given{};
  given.kind = WPL_ALLGATHER;
  given.input = mine.data();
  given.input_count = mine.size();
  given.output = all.data();
  given.output_count = all.size();
  given.memory = WPL_MEMORY_HOST;
  Request* request = nullptr;
  {
    const Comm::Pass pass(comm);
    Call call;
    check_call(given, comm.rank(), comm.size(), comm.locator(), call);
    call.signature.root = step != Step::kOnly ? Signature::kSplit : 0;
    call.has_sequel = step == Step::kOfSplit;
    request = &of(comm).from_host_.start(call, nullptr, nullptr, nullptr, false);
  }
  finish(request, timeout);
}

}  // namespace wpl::coll
