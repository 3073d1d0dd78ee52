#include "gpu/peers/eviction.hpp"

namespace wpl {

// A send that returns after it has stored its envelope is long, so it is resent as an RTS. Until
// on_rts() has passed its hole, its message is therefore known not to have come.
static_assert(on_gpu::kFifoEagerBytes >= kFrameBytes);

// Each frame shows that the sender has sent all that it will of the earlier tickets.
void Eviction::take_frame(OffloadWord word, std::span<const std::byte> payload) {
  so_far_.next = std::max(so_far_.next, word.ticket);
  if (word.step == OffloadStep::kForwardedTag) {
    so_far_.tag = read_body<std::uint64_t>(payload);
  } else if (word.step == OffloadStep::kForwarded) {
    take_forwarded(word.ticket, payload);
  } else if (word.step == OffloadStep::kResent) {
    so_far_.resent = word.ticket;
  } else {
    so_far_.has_sender_closed = true;
  }
}

void Eviction::take_forwarded(std::uint64_t ticket, std::span<const std::byte> message) {
  if (!so_far_.tag) {
    throw Error(WPL_ERR_PROTOCOL, "a FIFO's message without its tag");
  }
  if (*so_far_.tag == WPL_ANY_TAG) {
    throw Error(WPL_ERR_PROTOCOL, "a FIFO's message with the wildcard as its tag");
  }
  if (++so_far_.forwarded > on_gpu::kFifoSlots) {
    throw Error(WPL_ERR_PROTOCOL, "more messages than a FIFO holds");
  }
  const std::uint64_t tag = *so_far_.tag;
  so_far_.tag.reset();
  if (ticket < so_far_.next) {
    return;
  }
  so_far_.next = ticket + 1;
  const std::uint64_t place = comm_.receiver().reserve_place();
  if (!so_far_.is_settled) {
    so_far_.unsettled.push_back({ticket, place, tag, {message.begin(), message.end()}});
  } else if (!reader_.is_claimed(ticket)) {
    comm_.receiver().on_evicted(peer_, place, tag, message);
  }
}

bool Eviction::poll() {
  constexpr Duration kReadPeriod = std::chrono::milliseconds(2);
  if (!reader_.is_reading()) {
    const bool is_lost = comm_.peer(peer_).loss.has_value();
    if (!is_lost && Clock::now() < so_far_.next_read) {
      return false;
    }
    reader_.start(fifo_, so_far_.next,
                  is_lost ? RingReader::Writer::kLost : RingReader::Writer::kActive);
    so_far_.next_read = Clock::now() + kReadPeriod;
  }
  const bool has_read = reader_.poll();
  if (!reader_.is_reading()) {
    settle();
    take_entries();
    so_far_.has_looked = true;
    so_far_.is_exhausted = reader_.writer() == RingReader::Writer::kLost;
  }
  return has_read;
}

void Eviction::settle() {
  for (const Unsettled& each : std::exchange(so_far_.unsettled, {})) {
    if (!reader_.is_claimed(each.ticket)) {
      comm_.receiver().on_evicted(peer_, each.place, each.tag, each.message);
    }
  }
  so_far_.is_settled = true;
}

void Eviction::take_entries() {
  Receiver& receiver = comm_.receiver();
  for (const RingReader::Entry& entry : reader_.take_entries()) {
    if (entry.ticket < so_far_.next) {
      continue;
    }
    // If a hole's tag is unknown, any later message could go to the wrong receive.
    if (entry.is_hole && (reader_.writer() != RingReader::Writer::kLost || !entry.tag)) {
      return;
    }
    so_far_.next = entry.ticket + 1;
    if (entry.is_hole) {
      receiver.on_evicted_void(peer_, receiver.reserve_place(), *entry.tag);
    } else {
      receiver.on_evicted(peer_, receiver.reserve_place(), *entry.tag, entry.message());
    }
  }
}

// Nobody can tell any more which messages the GPU had claimed, so their receives must fail.
void Eviction::give_up() {
  for (const Unsettled& each : std::exchange(so_far_.unsettled, {})) {
    comm_.receiver().on_evicted_void(peer_, each.place, each.tag);
  }
  so_far_.is_settled = so_far_.is_exhausted = true;
}

}  // namespace wpl
