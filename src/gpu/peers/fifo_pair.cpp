#include "gpu/peers/fifo_pair.hpp"

#include "base/bytes.hpp"

namespace wpl {
namespace {

/// It covers the two copies of a slot that an eviction reads into, and some words.
constexpr std::size_t kPinnedBytes = std::size_t{256} * 1024;

}  // namespace

// Up to eight ranks on a machine share a budget of 42 MiB, and each peer takes 4 to 8 MiB. The
// driver allocates in steps of 2 MiB.
std::uint64_t FifoPair::allocation_bytes() const noexcept {
  constexpr std::uint64_t kStepBytes = std::uint64_t{2} << 20;
  constexpr std::uint64_t kBudgetSteps = 21;
  return kStepBytes * std::clamp<std::uint64_t>(kBudgetSteps / (port_.local_ranks() - 1), 2, 4);
}

std::uint64_t FifoPair::pipes() const noexcept {
  return std::min<std::uint64_t>(
      (allocation_bytes() - sizeof(on_gpu::Fifo)) / 2 / on_gpu::kChunkBytes, on_gpu::kMostPipes);
}

on_gpu::Fifo* FifoPair::own() const noexcept {
  return memory_ ? reinterpret_cast<on_gpu::Fifo*>(memory_->fifo->allocation().base) : nullptr;
}

// A peer with no port drops the hint, but then sends its own once it has one.
void FifoPair::note_own_use(bool is_send) {
  if (std::exchange(own_uses_[is_send ? 1 : 0], true)) {
    return;
  }
  const OffloadStep hint = is_send ? OffloadStep::kSendsOnGpu : OffloadStep::kReceivesOnGpu;
  comm_.outbox().send(peer_, kOffload, OffloadWord{hint}.pack());
  if (peers_uses_[is_send ? 0 : 1]) {
    allocate();
  }
}

void FifoPair::note_peers_use(bool is_send) {
  peers_uses_[is_send ? 1 : 0] = true;
  if (own_uses_[is_send ? 0 : 1]) {
    allocate();
  }
}

void FifoPair::on_offer(const Offer& offer) {
  if (peers_offer_) {
    throw Error(WPL_ERR_PROTOCOL, "a second offer of a FIFO");
  }
  peers_offer_ = offer;
  if (offer.range.obstacle.exists()) {
    state_ = State::kRefused;  // The peer reports it.
  }
  allocate();
}

void FifoPair::allocate() {
  if (state_ != State::kUnused) {
    return;
  }
  Context& context = comm_.context();
  allocating_ = context.accelerator()->start([&port = port_, &context, bytes = allocation_bytes()] {
    const auto fifo = KeptAllocation::make({port.comm().shared_context(), context.accelerator()},
                                           port.device(), bytes);
    const Allocation& whole = fifo->allocation();
    // A plain allocation stays mappable after its ExportedRange has gone.
    const Piece piece{whole.base, whole.bytes, 0, whole};
    return std::make_shared<Memory>(Memory{fifo, context.ipc().export_range(piece, true).range,
                                           port.pinned_memory().take(kPinnedBytes)});
  });
  state_ = State::kAllocating;
}

bool FifoPair::poll() try {
  const State before = state_;
  if (state_ < State::kEntering && comm_.peer(peer_).loss) {
    state_ = State::kRefused;
  }
  if (state_ == State::kAllocating &&
      allocating_.wait_for(Duration::zero()) == std::future_status::ready) {
    send_offer();
  }
  if (state_ == State::kOffered && peers_offer_) {
    start_mapping();
  }
  if (state_ == State::kMapping && try_enter()) {
    state_ = State::kEntering;
  }
  return state_ != before;
} catch (const Error& error) {
  refuse(error);
  return true;
}

void FifoPair::send_offer() {
  Offer offer{{}, pipes()};
  try {
    memory_ = allocating_.get();
    arena_.emplace(std::span(memory_->pinned.piece().data, kPinnedBytes));
    offer.range = memory_->range;
  } catch (const Error& error) {
    offer.range.obstacle.set(error.what(), true);
  }
  comm_.outbox().send(peer_, kOffload, OffloadWord{OffloadStep::kOffer}.pack(), bytes_of(offer));
  if (offer.range.obstacle.exists()) {
    throw offer.range.obstacle.error();
  }
  state_ = State::kOffered;
}

void FifoPair::start_mapping() {
  const SharedRange& range = peers_offer_->range;
  if (peers_offer_->pipes != pipes() || range.address != range.key.base) {
    throw Error(WPL_ERR_UNSUPPORTED, "its FIFO has another shape");
  }
  if (comm_.is_in_this_process(peer_)) {
    borrowed_ = KeptAllocation::share(peer_, range.key.id);
  }
  mapping_.emplace(comm_.context().ipc(), comm_.peer(peer_).as_owner(), port_.device(), range,
                   allocation_bytes());
  state_ = State::kMapping;
}

bool FifoPair::try_enter() {
  if (!mapping_->try_finish()) {
    return false;
  }
  const MappedRange& remote = *mapping_->mapped();
  const std::array<on_gpu::Word, 3> words{reinterpret_cast<std::uintptr_t>(own()),
                                          reinterpret_cast<std::uintptr_t>(remote.data),
                                          2 * pipes() + (remote.access.is_same_gpu ? 1 : 0)};
  const Copy entry{
      reinterpret_cast<std::byte*>(&port_.handle().peers[peer_].own),
      static_cast<std::byte*>(std::memcpy(arena_->take(sizeof words), words.data(), sizeof words)),
      sizeof words};
  comm_.state().copier.add(port_.device(), {&entry, 1}, *this);
  comm_.state().has_work = true;
  return true;
}

void FifoPair::complete(const Error* failure) {
  state_ = failure == nullptr ? State::kReady : State::kRefused;
}

// The proxy's path is the one that a message would have taken anyway, so strict mode allows this.
void FifoPair::refuse(const Error& why) {
  state_ = State::kRefused;
  comm_.state().warn_of_fallback(
      fmt::format("the GPU's messages with rank {} go through the proxy, not by FIFO", peer_), why);
}

}  // namespace wpl
