#include "gpu/peers/fifo_pair.hpp"

#include "base/bytes.hpp"
#include "sys/shared_memory.hpp"

namespace wpl {
namespace {

/// It covers what the pair's two RingReaders read into, and some words.
constexpr std::size_t kPinnedBytes = std::size_t{256} * 1024;

template <class Result>
bool has_result(const std::shared_future<Result>& future) {
  return future.wait_for(Duration::zero()) == std::future_status::ready;
}

}  // namespace

// Up to eight ranks on a machine share a budget of 28 MiB, and each peer takes 4 to 8 MiB. The
// driver allocates in steps of 2 MiB.
std::uint64_t FifoPair::allocation_bytes() const noexcept {
  constexpr std::uint64_t kStepBytes = std::uint64_t{2} << 20;
  constexpr std::uint64_t kBudgetSteps = 14;
  return kStepBytes * std::clamp<std::uint64_t>(kBudgetSteps / (port_.local_ranks() - 1), 2, 4);
}

std::uint64_t FifoPair::pipes() const noexcept {
  return std::min<std::uint64_t>(
      (allocation_bytes() - sizeof(on_gpu::Fifo)) / 2 / on_gpu::kChunkBytes, on_gpu::kMostPipes);
}

on_gpu::Fifo* FifoPair::own() const noexcept {
  return arena_ ? reinterpret_cast<on_gpu::Fifo*>(memory_->fifo) : nullptr;
}

// A peer with no port drops the hint, but then sends its own once it has one.
void FifoPair::note_own_use(bool is_send) {
  if (std::exchange(own_uses_[is_send ? 1 : 0], true)) {
    return;
  }
  const OffloadStep hint = is_send ? OffloadStep::kSendsOnGpu : OffloadStep::kReceivesOnGpu;
  comm_.outbox().send(peer_, kOffload, OffloadWord{hint}.pack());
  if (peers_uses_[is_send ? 0 : 1]) {
    move_to(Medium::kGpu);
  }
}

void FifoPair::note_peers_use(bool is_send) {
  peers_uses_[is_send ? 1 : 0] = true;
  if (own_uses_[is_send ? 0 : 1]) {
    move_to(Medium::kGpu);
  }
}

void FifoPair::on_offer(const Offer& offer) {
  if (offer.medium > Medium::kNone || arena_ ||
      (peers_offer_ && offer.medium <= peers_offer_->medium)) {
    throw Error(WPL_ERR_PROTOCOL, "an offer of a FIFO that is out of turn");
  }
  peers_offer_ = offer;
  move_to(offer.medium);
}

// It takes the first medium from `least` on that the settings allow. What the last one held is
// freed later, since this thread may not call the driver.
void FifoPair::move_to(Medium least) {
  if (state_ == State::kRefused || (state_ != State::kUnused && least <= medium_)) {
    return;
  }
  const std::uint32_t transports = comm_.context().settings().transports;
  medium_ = least == Medium::kGpu && (transports & kCudaIpc) != 0 ? Medium::kGpu
            : least != Medium::kNone && (transports & kShm) != 0  ? Medium::kPinned
                                                                  : Medium::kNone;
  const NonBlockingAccelerator::DeferredFrees deferred;
  gpu_mapping_.reset();
  borrowed_.reset();
  pinned_mapping_ = {};
  allocating_ = {};
  memory_.reset();
  if (medium_ != Medium::kNone) {
    return allocate();
  }
  state_ = State::kRefused;
  send_offer({Medium::kNone, 0, {}, {}});
}

void FifoPair::allocate() {
  Context& context = comm_.context();
  NonBlockingAccelerator& gpu = *context.accelerator();
  const Offer offer{medium_, pipes(), {}, {}};
  allocating_ = gpu.start([&port = port_, &context, &gpu, offer, bytes = allocation_bytes()] {
    auto made = std::make_shared<Memory>();
    made->offer = offer;
    if (offer.medium == Medium::kGpu) {
      made->on_gpu =
          KeptAllocation::make({port.comm().shared_context(), &gpu}, port.device(), bytes);
      const Allocation& whole = made->on_gpu->allocation();
      made->fifo = whole.base;
      // A plain allocation stays mappable after its ExportedRange has gone.
      made->offer.range =
          context.ipc().export_range({whole.base, whole.bytes, 0, whole}, true).range;
    } else {
      std::vector<Fd> pages;
      made->fifo =
          gpu.map_pinned(port.device(), pages.emplace_back(create_shared_memory(bytes)), bytes);
      made->pinned.emplace(made->fifo, PinnedDeleter{gpu, port.device()});
      made->offer.pages = made->loan.emplace(context.fd_server(), std::move(pages)).ticket();
    }
    made->arena = port.pinned_memory().take(kPinnedBytes);
    return made;
  });
  state_ = State::kAllocating;
}

// The proxy's path is the one that a message would have taken anyway, so strict mode allows this.
bool FifoPair::poll() try {
  const State before = state_;
  if (state_ < State::kEntering && comm_.peer(peer_).loss) {
    state_ = State::kRefused;
  }
  if (state_ == State::kAllocating && has_result(allocating_)) {
    memory_ = allocating_.get();
    if (const Obstacle& obstacle = memory_->offer.range.obstacle; obstacle.exists()) {
      throw obstacle.error();
    }
    send_offer(memory_->offer);
    state_ = State::kOffered;
  }
  if (state_ == State::kOffered && peers_offer_ && peers_offer_->medium == medium_) {
    start_mapping();
  }
  if (state_ == State::kMapping && try_finish_mapping()) {
    const OffloadWord mapped{OffloadStep::kMapped, static_cast<std::uint64_t>(medium_)};
    comm_.outbox().send(peer_, kOffload, mapped.pack());
    state_ = State::kMapped;
  }
  if (state_ == State::kMapped && peers_mapped_ == medium_) {
    enter();
  }
  return state_ != before;
} catch (const Error& error) {
  if (arena_) {
    throw;
  }
  move_to(medium_ == Medium::kGpu ? Medium::kPinned : Medium::kNone);
  comm_.state().warn_of_fallback(
      fmt::format(
          "the GPU's messages with rank {} go {}", peer_,
          medium_ == Medium::kPinned ? "through pinned memory" : "through the proxy, not by FIFO"),
      error);
  return true;
}

void FifoPair::send_offer(const Offer& offer) {
  comm_.outbox().send(peer_, kOffload, OffloadWord{OffloadStep::kOffer}.pack(), bytes_of(offer));
}

void FifoPair::start_mapping() {
  const SharedRange& range = peers_offer_->range;
  if (peers_offer_->pipes != pipes() || range.address != range.key.base) {
    throw Error(WPL_ERR_UNSUPPORTED, "its FIFO has another shape");
  }
  if (medium_ == Medium::kPinned) {
    NonBlockingAccelerator& gpu = *comm_.context().accelerator();
    pinned_mapping_ = gpu.start(
        [&gpu, device = port_.device(), ticket = peers_offer_->pages, bytes = allocation_bytes()] {
          const std::vector<Fd> pages = FdServer::borrow(ticket);
          if (pages.size() != 1) {
            throw Error(WPL_ERR_PROTOCOL, "its FIFO has another shape");
          }
          return PinnedPages(gpu.map_pinned(device, pages.front(), bytes), {gpu, device});
        });
  } else {
    if (comm_.is_in_this_process(peer_)) {
      borrowed_ = comm_.context().accelerator()->borrow(peer_, range.key.id);
    }
    gpu_mapping_.emplace(comm_.context().ipc(), comm_.peer(peer_).as_owner(), port_.device(), range,
                         allocation_bytes());
  }
  state_ = State::kMapping;
}

bool FifoPair::try_finish_mapping() {
  if (gpu_mapping_ ? !gpu_mapping_->try_finish() : !has_result(pinned_mapping_)) {
    return false;
  }
  remote_ = gpu_mapping_ ? *gpu_mapping_->mapped() : MappedRange{pinned_mapping_.get().get(), {}};
  return true;
}

void FifoPair::enter() {
  state_ = State::kEntering;
  memory_->loan.reset();
  arena_.emplace(std::span(memory_->arena.piece().data, kPinnedBytes));
  const std::array<on_gpu::Word, 3> words{reinterpret_cast<std::uintptr_t>(own()),
                                          reinterpret_cast<std::uintptr_t>(remote()),
                                          2 * pipes() + (remote_.access.is_same_gpu ? 1 : 0)};
  auto* const from =
      static_cast<std::byte*>(std::memcpy(arena_->take(sizeof words), words.data(), sizeof words));
  on_gpu::PeerEntry* const peers = port_.handle().peers;
  const std::array copies{Copy{reinterpret_cast<std::byte*>(&peers[peer_].own), from, sizeof words},
                          Copy{reinterpret_cast<std::byte*>(&peers[WPL_ANY_SOURCE].shape),
                               from + 2 * sizeof(on_gpu::Word), sizeof(on_gpu::Word)}};
  comm_.state().copier.add(port_.device(), copies, *this);
  comm_.state().has_work = true;
}

void FifoPair::complete(const Error* failure) {
  state_ = failure == nullptr ? State::kReady : State::kRefused;
}

}  // namespace wpl
