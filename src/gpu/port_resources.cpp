#include "gpu/port_resources.hpp"

#include "core/progress/waiter.hpp"
#include "gpu/kernels/ops.hpp"

namespace wpl {
namespace {

unsigned count_local_ranks(const Comm& comm) noexcept {
  unsigned count = 0;
  for (int rank = 0; rank < comm.size(); ++rank) {
    count += rank == comm.rank() || comm.peer(rank).is_local ? 1 : 0;
  }
  return count;
}

Pool::Lease make_peer_entries(Pool& gpu_memory, const Comm& comm, unsigned local_ranks) {
  const std::size_t bytes = sizeof(on_gpu::PeerEntry) * (static_cast<std::size_t>(comm.size()) + 1);
  const bool is_usable = local_ranks > 1 && bytes <= Pool::kChunkBytes &&
                         (comm.context().settings().transports & (kCudaIpc | kShm)) != 0;
  return is_usable ? gpu_memory.take_fresh(bytes) : Pool::Lease();
}

}  // namespace

PortResources::PortResources(Comm& comm, NonBlockingAccelerator& gpu, Device device)
    : comm_(comm),
      device_(device),
      local_ranks_(count_local_ranks(comm)),
      registration_(gpu, device),
      gpu_memory_({comm.shared_context(), &gpu}, device, Pool::Kind::kGpu),
      pinned_memory_({comm.shared_context(), &gpu}, device, Pool::Kind::kPinned),
      control_(gpu.allocate_pinned(device, sizeof(on_gpu::PortControl)),
               PinnedDeleter{gpu, device}),
      counters_(gpu_memory_.take_fresh(sizeof(on_gpu::PortCounters))),
      losses_(
          pinned_memory_.take(sizeof(on_gpu::Word) * (static_cast<std::size_t>(comm.size()) + 1))),
      troubles_(pinned_memory_.take(sizeof(on_gpu::Word) * static_cast<std::size_t>(comm.size()))),
      peer_entries_(make_peer_entries(gpu_memory_, comm, local_ranks_)),
      handle_{WPL_DEVICE_VERSION,
              new (control_.get()) on_gpu::PortControl,
              counters_.as<on_gpu::PortCounters>(),
              losses_.as<on_gpu::Word>() + 1,
              job_queue().handle(),
              timeout_for_gpu(comm.context().settings().timeout),
              comm.rank(),
              comm.size(),
              peer_entries_.piece().data != nullptr ? peer_entries_.as<on_gpu::PeerEntry>() + 1
                                                    : nullptr,
              troubles_.as<on_gpu::Word>()},
      failures_(comm, *handle_.control),
      locator_(&gpu, /*peeks*/ true) {}

std::uint32_t PortResources::shares_for(std::uint64_t bytes) const noexcept {
  // A block loads this much in one round. The blocks' barrier costs about as much as two rounds.
  constexpr std::uint64_t kShareBytes = 16 * 1024;
  if (bytes < on_gpu::kLeastSharedBytes) {
    return 1;
  }
  return static_cast<std::uint32_t>(
      std::min<std::uint64_t>(bytes / kShareBytes, launcher().most_blocks()));
}

void PortResources::copy(std::span<const Copy> copies) {
  AwaitedCompletion copying;
  {
    const Comm::Lock comm_lock(comm_);
    comm_.state().copier.add(device_, copies, copying);
    comm_.state().has_work = true;
  }
  drive_until(comm_, [&] { return copying.has_ended; });
  if (copying.failure) {
    throw Error(*copying.failure);
  }
}

Pool::Lease PortResources::upload(std::span<const std::byte> content) {
  Pool::Lease to = gpu_memory_.take(content.size());
  const Pool::Lease from = pinned_memory_.take(content.size());
  std::copy(content.begin(), content.end(), from.piece().data);
  copy(std::array{Copy{to.piece().data, from.piece().data, content.size()}});
  return to;
}

}  // namespace wpl
