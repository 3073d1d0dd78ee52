#include "gpu/peers/gate_keeper.hpp"

namespace wpl {

using on_gpu::Gate;

GateKeeper::GateKeeper(PortResources& port, Gate* gate, PinnedArena& arena)
    : port_(port),
      gate_(gate),
      opening_words_(reinterpret_cast<on_gpu::Word*>(arena.take(2 * sizeof(on_gpu::Word)))),
      copy_(port.job_queue(), arena, 2 * sizeof(on_gpu::Word)) {}

on_gpu::Word GateKeeper::with_next_epoch(std::uint64_t ticket) const noexcept {
  return ticket << Gate::kTicketShift | (epoch_ % 0xff + 1) << Gate::kEpochShift;
}

void GateKeeper::open_for_sends(std::uint64_t detours) {
  open(detours, tickets_ + on_gpu::kFifoSlots);
}

void GateKeeper::open_for_receives(std::uint64_t detours, std::uint64_t first_message) {
  open(detours, with_next_epoch(first_message));
}

// An operation waits at the proxy whenever a gate is opened, and its kernel runs these jobs.
void GateKeeper::open(std::uint64_t detours, on_gpu::Word cursor) {
  static_assert(offsetof(Gate, cursor) == offsetof(Gate, detours_seen) + sizeof cursor);
  opening_words_[0] = detours;
  opening_words_[1] = cursor;
  const Copy words{reinterpret_cast<std::byte*>(&gate_->detours_seen),
                   reinterpret_cast<std::byte*>(opening_words_), 2 * sizeof cursor};
  const on_gpu::Word state = with_next_epoch(tickets_) | 1;
  const WordUpdate opening{WordUpdate::Kind::kSwap, &gate_->state, state, 0, nullptr};
  CommState& comm = port_.comm().state();
  comm.copier.add(port_.device(), {&words, 1}, *this, &opening);
  comm.has_work = true;
  epoch_ = Gate::epoch_in(state);
  state_ = State::kOpening;
  is_to_close_ = false;
}

void GateKeeper::complete(const Error* failure) {
  if (failure != nullptr) {
    failure_ = *failure;
  } else if (state_ == State::kOpening) {
    state_ = State::kOpen;
  }
}

void GateKeeper::keep_returned(const Proxy::Taken& taken) {
  returned_.push_back(taken);
  ++returns_;
  close();
}

void GateKeeper::read_counts() noexcept {
  static_assert(offsetof(Gate, left) == offsetof(Gate, state) + sizeof(on_gpu::Word));
  copy_.start_reading(&gate_->state, 2 * sizeof(on_gpu::Word));
  state_ = State::kDraining;
}

bool GateKeeper::poll() {
  if (failure_) {
    throw Error(*std::exchange(failure_, std::nullopt));
  }
  if (state_ == State::kOpen && is_to_close_) {
    copy_.start_clearing(&gate_->state);
    state_ = State::kShutting;
  }
  const std::byte* const read = state_ >= State::kShutting ? copy_.poll() : nullptr;
  if (read == nullptr) {
    return false;
  }
  std::array<on_gpu::Word, 2> counts{};
  if (state_ == State::kDraining) {
    std::memcpy(counts.data(), read, sizeof counts);
  }
  if (state_ == State::kDraining && counts[0] >> Gate::kTicketShift == counts[1] + returns_) {
    tickets_ = counts[0] >> Gate::kTicketShift;
    state_ = State::kClosed;
  } else {
    read_counts();
  }
  return true;
}

std::vector<Proxy::Taken> GateKeeper::take_returned() {
  std::ranges::sort(returned_, {}, [](const Proxy::Taken& each) { return each.command.value; });
  return std::exchange(returned_, {});
}

}  // namespace wpl
