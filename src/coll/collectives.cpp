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

bool needs_folder(const Call& call, int size) noexcept {
  const wpl_collective_kind kind = call.signature.kind;
  return call.input.is_on_gpu() && size > 1 &&
         (call.signature.reduces() || (kind >= WPL_ALLTOALL && call.is_in_place()));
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

/// Needs a Pass.
void reap_or_throw(Request& request) {
  if (request.failure) [[unlikely]] {
    const Error failure = *request.failure;
    request.comm->requests().release(request);
    throw Error(failure);
  }
  request.comm->requests().release(request);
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

GpuFolder& Collectives::folder_for(const Call& call, Space space) {
  const std::pair key{space, call.input.allocation.device};
  const std::lock_guard lock(comm_.annex_mutex());
  if (const auto found = folders_.find(key); found != folders_.end()) {
    return *found->second;
  }
  auto made = std::make_unique<GpuFolder>(*comm_.context().accelerator(), key.second,
                                          comm_.parts().agenda(space), space != kCollectiveSpace);
  const Comm::Pass pass(comm_);
  return *folders_.try_emplace(key, std::move(made)).first->second;
}

template <class Then>
void Collectives::start_from_host(Comm& comm, const wpl_collective& given, bool detached,
                                  Then then) {
  if (comm.attendance.has_port.load(std::memory_order_relaxed)) [[unlikely]] {
    comm.context().accelerator()->catch_up_if_quiet();
  }
  auto* const queue = reinterpret_cast<Queue*>(given.queue);
  Call call;
  Collectives* self = nullptr;
  {
    const Comm::Pass pass(comm);
    self = &of(comm);
    check_call(given, comm.rank(), comm.size(), comm.locator(), call);
    if (!needs_folder(call, comm.size())) [[likely]] {
      return then(self->from_host_.start(call, nullptr, queue, given.cookie, detached));
    }
  }
  GpuFolder& folder = self->folder_for(call, kCollectiveSpace);
  const Comm::Pass pass(comm);
  then(self->from_host_.start(call, &folder, queue, given.cookie, detached));
}

void Collectives::run(Comm& comm, const wpl_collective& given, Duration timeout) {
  Request* unfinished = nullptr;
  start_from_host(comm, given, false, [&](Request& request) {
    if (spin_for(comm, request, true)) [[likely]] {
      reap_or_throw(request);
    } else {
      unfinished = &request;
    }
  });
  if (unfinished != nullptr) {
    await_or_withdraw(*unfinished, timeout);
    const Comm::Pass pass(comm);
    reap_or_throw(*unfinished);
  }
}

Request* Collectives::start(Comm& comm, const wpl_collective& given, bool detached) {
  Request* started = nullptr;
  start_from_host(comm, given, detached, [&](Request& request) { started = &request; });
  return detached ? nullptr : started;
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
  GpuFolder* const folder =
      needs_folder(call, comm.size()) ? &self->folder_for(call, kStreamCollectiveSpace) : nullptr;
  const bool is_on_gpu = (call.signature.flags & Signature::kOnGpu) != 0;
  const std::uint64_t bytes = is_on_gpu ? std::max(call.input.bytes, call.output.bytes) : 0;
  const auto blocks = static_cast<unsigned>(
      std::clamp<std::uint64_t>(bytes / kBlockBytes, 1, port.launcher().most_blocks()));
  enqueue_collective(port, stream,
                     {given.kind, folder != nullptr ? folder->desk() : FoldDesk{}, blocks, timeout},
                     [self, call, folder]() -> Request& {
                       return self->from_streams_.start(call, folder, nullptr, nullptr, false);
                     });
}

void allgather(Comm& comm, std::span<const std::byte> mine, std::span<std::byte> all,
               Duration timeout) {
  wpl_collective given{};
  given.kind = WPL_ALLGATHER;
  given.input = mine.data();
  given.input_count = mine.size();
  given.output = all.data();
  given.output_count = all.size();
  given.memory = WPL_MEMORY_HOST;
  Collectives::run(comm, given, timeout);
}

}  // namespace wpl::coll
