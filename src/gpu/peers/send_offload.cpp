#include "gpu/peers/send_offload.hpp"

#include "base/bytes.hpp"

namespace wpl {

static_assert(on_gpu::kFifoEagerBytes <= kFrameBytes);

Route SendOffload::route(std::uint64_t bytes, std::uint64_t detours, bool may_open) {
  // Staging a message this long takes longer than opening the gate and closing it again.
  constexpr std::uint64_t kLongBytes = std::uint64_t{1} << 20;
  if (is_offloaded_) {
    return gate_.admits() ? Route::kGate : Route::kLater;
  }
  if (!may_open || !is_invited_ || comm_.peer(peer_).loss || !gate_.is_idle() ||
      (Clock::now() < pause_end_ && !(bytes >= kLongBytes && has_carried_any_))) {
    return Route::kProxy;
  }
  first_ticket_ = gate_.tickets();
  // A frame that still waited when this rank left would hide the FIFO's messages from the peer.
  const Peer& peer = comm_.peer(peer_);
  if (!peer.flows[kUserSpace].queued.empty() || peer.has_control_waiting ||
      !peer.link->try_send(peer_, kOffload, OffloadWord{OffloadStep::kOpened, first_ticket_}.pack(),
                           nullptr, 0)) {
    return Route::kProxy;
  }
  gate_.open_for_sends(detours);
  is_invited_ = false;
  is_offloaded_ = true;
  return Route::kLater;
}

bool SendOffload::poll() {
  if (!is_offloaded_) {
    return false;
  }
  const bool has_moved = gate_.poll();
  if (gate_.state() != GateKeeper::State::kClosed) {
    return has_moved;
  }
  if (comm_.peer(peer_).loss) {
    reader_.stop();
  } else if (!reader_.is_reading()) {
    reader_.start(pair_.remote(), first_ticket_, RingReader::Writer::kDone);
  }
  const bool has_read = reader_.poll();
  if (reader_.is_reading()) {
    return has_moved || has_read;
  }
  finish();
  return true;
}

// A short message can fill a frame, so its tag goes in another.
void SendOffload::forward(const RingReader::Entry& entry) {
  Sender& sender = comm_.sender();
  sender.send_in_order(peer_, {OffloadStep::kForwardedTag, entry.ticket}, bytes_of(*entry.tag));
  sender.send_in_order(peer_, {OffloadStep::kForwarded, entry.ticket}, entry.message());
}

void SendOffload::finish() {
  // An offload has paid for itself once it has carried this many messages.
  constexpr std::uint64_t kEnoughMessages = 32;
  constexpr Duration kShortestPause = std::chrono::milliseconds(1);
  constexpr Duration kLongestPause = std::chrono::seconds(1);
  const std::vector<Proxy::Taken> returned = gate_.take_returned();
  std::vector<RingReader::Entry> left = reader_.take_entries();
  std::erase_if(left, [](const RingReader::Entry& entry) { return entry.is_hole; });
  auto next = left.begin();
  for (const Proxy::Taken& send : returned) {
    for (; next != left.end() && next->ticket < send.command.value; ++next) {
      forward(*next);
    }
    comm_.sender().send_in_order(peer_, {OffloadStep::kResent, send.command.value});
    proxy_.start(send);
  }
  for (; next != left.end(); ++next) {
    forward(*next);
  }
  comm_.sender().send_in_order(peer_, {OffloadStep::kClosed, gate_.tickets()});
  is_offloaded_ = false;
  const std::uint64_t carried = gate_.tickets() - first_ticket_ - returned.size();
  has_carried_any_ = carried != 0;
  pause_ = carried >= kEnoughMessages ? Duration::zero()
                                      : std::clamp(2 * pause_, kShortestPause, kLongestPause);
  pause_end_ = Clock::now() + pause_;
}

}  // namespace wpl
