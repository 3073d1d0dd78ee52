#include "gpu/peers/eviction.hpp"

namespace wpl {

using on_gpu::kFifoSlots;
using on_gpu::LlPair;

Eviction::Eviction(PortResources& port, int peer, const on_gpu::Fifo* fifo, PinnedArena& arena)
    : comm_(port.comm()),
      peer_(peer),
      fifo_(fifo),
      copy_(port.job_queue(), arena, sizeof fifo->eager[0]) {}

void Eviction::start(std::uint64_t first_ticket) noexcept {
  next_ = passable_ = first_ticket;
  reading_ = Reading::kNothing;
  has_sender_closed_ = reads_final_ = is_final_ = false;
  has_looked_ = false;
  next_read_ = {};
  tickets_.clear();
}

bool Eviction::try_pass(std::uint64_t ticket) noexcept {
  has_sender_closed_ = true;
  passable_ = ticket;
  // If an earlier read has shown that nothing is left below the ticket, the GPU is not needed.
  return tickets_.empty() ? is_final_ : tickets_.back().number >= ticket;
}

bool Eviction::poll() {
  if (reading_ == Reading::kNothing) {
    return advance();
  }
  const std::byte* const read = copy_.poll();
  if (read == nullptr) {
    return false;
  }
  std::exchange(reading_, Reading::kNothing) == Reading::kRing ? take_ring(read)
                                                               : take_message(read);
  advance();
  return true;
}

// A slot is not used again before its message is claimed. So each slot has one ticket that it may
// hold, and the ticket a lap later is a hole.
void Eviction::take_ring(const std::byte* read) {
  on_gpu::FifoRing ring{};
  std::memcpy(&ring, read, sizeof ring);
  tickets_.clear();
  for (std::uint64_t slot = 0; slot < kFifoSlots; ++slot) {
    const std::uint64_t claimed = ring.claimed[slot];
    const bool is_given_up = claimed != 0 && ring.given_up[slot] == claimed;
    const std::uint64_t least = std::max(next_, is_given_up ? claimed - 1 : claimed);
    Ticket ticket{least + (slot - least) % kFifoSlots, std::nullopt};
    const on_gpu::Envelope& envelope = ring.envelopes[slot];
    const on_gpu::Word flag = on_gpu::fifo_flag(ticket.number);
    if (envelope.tag.has(flag) && envelope.bytes.has(flag) && envelope.tag.value() != WPL_ANY_TAG) {
      ticket.tag = envelope.tag.value();
      ticket.bytes = envelope.bytes.value();
      ticket.is_whole = ticket.bytes <= on_gpu::kFifoEagerBytes;
    }
    tickets_.insert(tickets_.end(), {ticket, {ticket.number + kFifoSlots, std::nullopt}});
  }
  std::ranges::sort(tickets_, std::greater(), &Ticket::number);
  is_final_ = reads_final_;
}

void Eviction::take_message(const std::byte* read) {
  Ticket& ticket = tickets_.back();
  std::vector<on_gpu::Word> message((ticket.bytes + 7) / 8);
  bool has_all = true;
  for (std::size_t i = 0; i < message.size(); ++i) {
    LlPair pair{};
    std::memcpy(&pair, read + i * sizeof pair, sizeof pair);
    has_all &= pair.has(on_gpu::fifo_flag(ticket.number));
    message[i] = pair.value();
  }
  // A sender that lives stores all of a short message, so it must never be passed as a hole.
  if (!has_all) {
    ticket.is_whole = is_final_ && !comm_.peer(peer_).loss;
  } else {
    const Ticket evicted = ticket;
    pop();
    comm_.receiver().on_evicted(peer_, *evicted.tag,
                                std::as_bytes(std::span(message)).first(evicted.bytes));
  }
}

void Eviction::pop() noexcept {
  next_ = tickets_.back().number + 1;
  tickets_.pop_back();
}

bool Eviction::advance() {
  constexpr Duration kReadPeriod = std::chrono::milliseconds(2);
  const bool is_lost = comm_.peer(peer_).loss.has_value();
  const std::uint64_t before = next_;
  while (!tickets_.empty()) {
    const Ticket ticket = tickets_.back();
    if (ticket.is_whole && ticket.bytes == 0) {
      take_message(nullptr);
    } else if (ticket.is_whole) {
      copy_.start_reading(&fifo_->eager[ticket.number % kFifoSlots],
                          (ticket.bytes + 7) / 8 * sizeof(LlPair));
      reading_ = Reading::kMessage;
      return true;
    } else if (is_final_ && ticket.number < passable_) {
      pop();
    } else if (!is_final_ || !is_lost) {
      break;
    } else if (ticket.tag && !(has_sender_closed_ && ticket.number == passable_)) {
      pop();
      comm_.receiver().on_evicted_void(peer_, *ticket.tag);
    } else {
      // The hole's tag is unknown, or it is unknown whether its message was sent again. So any
      // later message could go to the wrong receive.
      tickets_.clear();
      return true;
    }
  }
  has_looked_ |= !tickets_.empty();
  if (!is_final_ && (has_sender_closed_ || is_lost || Clock::now() >= next_read_)) {
    copy_.start_reading(&fifo_->ring, sizeof fifo_->ring);
    reading_ = Reading::kRing;
    reads_final_ = has_sender_closed_ || is_lost;
    next_read_ = Clock::now() + kReadPeriod;
    return reads_final_;
  }
  return next_ != before;
}

}  // namespace wpl
