#include "gpu/peers/peer_table.hpp"

#include <thread>

namespace wpl {
namespace {

using on_gpu::Command;

bool is_before_pair(const Proxy::Taken& taken) {
  return (taken.command.flags & Command::kBeforePair) != 0;
}

}  // namespace

PeerTable::PeerTable(PortResources& port, Proxy& proxy)
    : port_(port),
      proxy_(proxy),
      comm_(port.comm()),
      detours_(static_cast<std::size_t>(comm_.size()) + 1),
      open_gates_(static_cast<std::size_t>(comm_.size())) {}

// The driver's threads use the port's pools, and the port closes the mappings.
PeerTable::~PeerTable() { comm_.context().accelerator()->await_driver_thread(); }

bool PeerTable::may_reach(int peer) const noexcept {
  return port_.handle().peers != nullptr && peer >= 0 && peer < comm_.size() &&
         peer != comm_.rank() && comm_.peer(peer).is_local;
}

PeerTable::Neighbour& PeerTable::neighbour(int peer) {
  return neighbours_.try_emplace(peer, port_, peer).first->second;
}

// ---- The host's operations ---------------------------------------------------------------------

bool PeerTable::is_on_host(bool is_send, int peer) {
  const bool is_any = peer == WPL_ANY_SOURCE;
  bool is_back = true;
  for (auto next = is_any ? neighbours_.begin() : neighbours_.find(peer); next != neighbours_.end();
       next = is_any ? std::next(next) : neighbours_.end()) {
    if (Neighbour& other = next->second; other.sends) {
      is_back &= is_send ? other.sends->try_take_back() : other.receives->try_take_back();
    }
  }
  // Such an operation fails at once, whatever came before it.
  return is_back || comm_.aborted() || (is_send && !is_any && comm_.peer(peer).loss);
}

bool PeerTable::try_take_back(bool is_send, int peer) {
  return is_on_host(is_send, peer) && (held_.empty() || comm_.aborted());
}

bool PeerTable::try_stop() {
  is_stopped_ = true;
  return is_on_host(true, WPL_ANY_SOURCE);
}

bool PeerTable::has_sends_on_gpu() noexcept {
  return std::ranges::any_of(neighbours_, [](auto& each) {
    return each.second.sends && each.second.sends->gate().state() != GateKeeper::State::kClosed;
  });
}

bool PeerTable::may_evict(int source) const noexcept {
  return !comm_.aborted() && std::ranges::any_of(neighbours_, [&](const auto& each) {
    const auto& [peer, other] = each;
    return (source == peer || source == WPL_ANY_SOURCE) && other.receives &&
           other.receives->is_offloaded();
  });
}

// ---- The proxy's commands ----------------------------------------------------------------------

void PeerTable::route(std::span<const Proxy::Taken> run) {
  const Command& command = run.front().command;
  const auto found = (command.flags & Command::kReturned) != 0 ? neighbours_.find(command.peer)
                                                               : neighbours_.end();
  if (found != neighbours_.end() && found->second.sends) {
    Neighbour& other = found->second;
    GateKeeper& gate =
        command.verb == on_gpu::Verb::kSend ? other.sends->gate() : other.receives->gate();
    if (gate.state() != GateKeeper::State::kClosed) {
      return gate.keep_returned(run.front());
    }
  }
  if (!held_.empty() || !try_dispatch(run)) {
    held_.emplace_back(run.begin(), run.end());
  }
}

bool PeerTable::try_dispatch(std::span<const Proxy::Taken> run) {
  const Command& command = run.front().command;
  const bool is_send = command.verb == on_gpu::Verb::kSend;
  if ((command.flags & Command::kMatchable) != 0 && may_reach(command.peer) && !comm_.aborted()) {
    neighbour(command.peer).pair.note_own_use(is_send);
    if (std::ranges::none_of(run, is_before_pair)) {
      return try_dispatch_matchable(run);
    }
  }
  if (command.peer >= WPL_ANY_SOURCE && command.peer < comm_.size()) {
    if (!is_on_host(is_send, command.peer)) {
      return false;
    }
    Detours& seen = detours(command.peer);
    (is_send ? seen.sends : seen.receives) += (command.flags & Command::kDetour) != 0 ? 1 : 0;
  }
  for (Proxy::Taken taken : run) {
    taken.command.flags &= ~std::uint32_t{Command::kMatchable};
    proxy_.start(taken);
  }
  return true;
}

bool PeerTable::try_dispatch_matchable(std::span<const Proxy::Taken> run) {
  const int peer = run.front().command.peer;
  const bool is_send = run.front().command.verb == on_gpu::Verb::kSend;
  Neighbour& other = neighbour(peer);
  Route route = Route::kProxy;
  if (other.sends && is_send) {
    const auto bytes_of = [](const Proxy::Taken& taken) { return taken.command.bytes; };
    route = other.sends->route(bytes_of(std::ranges::max(run, {}, bytes_of)), detours(peer).sends,
                               other.pair.is_ready() && !is_stopped_);
  } else if (other.receives) {
    route = other.receives->route();
  }
  if (route == Route::kLater) {
    return false;
  }
  for (const Proxy::Taken& taken : run) {
    route == Route::kGate ? proxy_.retry(taken) : proxy_.start(taken);
  }
  if (!is_send && other.pair.is_ready()) {
    other.receives->on_started();
  }
  return true;
}

// ---- Frames ------------------------------------------------------------------------------------

void PeerTable::take_frame(int peer, OffloadWord word, std::span<const std::byte> payload) {
  if (!may_reach(peer)) {
    return;  // The peer's hints stay unanswered.
  }
  Neighbour& other = neighbour(peer);
  if (word.step > OffloadStep::kOffer && !other.sends) {
    throw Error(WPL_ERR_PROTOCOL, "a frame about a FIFO that it has not been offered");
  }
  switch (word.step) {
    case OffloadStep::kSendsOnGpu:
    case OffloadStep::kReceivesOnGpu:
      other.pair.note_peers_use(word.step == OffloadStep::kSendsOnGpu);
      return;
    case OffloadStep::kMapped:
      other.pair.on_mapped(word.ticket);
      poll(peer, other);  // The peer's next frame may be about the FIFO.
      return;
    case OffloadStep::kOffer:
      other.pair.on_offer(read_body<FifoPair::Offer>(payload));
      return;
    case OffloadStep::kInvite:
      other.sends->on_invited();
      return;
    case OffloadStep::kOpened:
      other.receives->on_opened(word.ticket);
      return;
    case OffloadStep::kTakeBack:
      other.sends->gate().close();
      return;
    case OffloadStep::kForwardedTag:
    case OffloadStep::kForwarded:
    case OffloadStep::kResent:
    case OffloadStep::kClosed:
      other.receives->on_closing_frame(word, payload);
      return;
  }
  throw Error(WPL_ERR_PROTOCOL, "a frame about a FIFO that is of unknown kind");
}

void PeerTable::on_rts(int peer) noexcept {
  if (const auto found = neighbours_.find(peer);
      found != neighbours_.end() && found->second.receives) {
    found->second.receives->on_rts();
  }
}

// ---- Polling -----------------------------------------------------------------------------------

bool PeerTable::poll() {
  bool active = false;
  for (auto& [peer, other] : neighbours_) {
    try {
      active |= poll(peer, other);
    } catch (const Error& error) {
      give_up(peer, other, error);
    }
  }
  for (; !held_.empty() && try_dispatch(held_.front()); active = true) {
    held_.pop_front();
  }
  return active;
}

bool PeerTable::poll(int peer, Neighbour& other) {
  bool active = !other.pair.is_ready() && other.pair.poll();
  if (!other.sends) {
    if (other.pair.own() == nullptr || comm_.aborted()) {
      return active;
    }
    other.receives.emplace(port_, proxy_, peer, other.pair.own(), other.pair.arena());
    other.sends.emplace(port_, proxy_, peer, other.pair);
  }
  if (comm_.peer(peer).loss) {
    other.sends->gate().close();
  }
  active |= other.sends->poll();
  active |= other.receives->poll(detours(peer).receives + detours(WPL_ANY_SOURCE).receives);
  const auto open = static_cast<std::uint8_t>((other.sends->gate().admits() ? 2 : 0) |
                                              (other.receives->gate().admits() ? 1 : 0));
  if (std::atomic<std::uint8_t>& known = open_gates_[static_cast<std::size_t>(peer)];
      known.load(std::memory_order_relaxed) != open) {
    known.store(open, std::memory_order_relaxed);
  }
  return active;
}

bool PeerTable::tend() {
  bool active = false;
  for (auto& [peer, other] : neighbours_) {
    if (!other.sends) {
      continue;
    }
    const std::atomic_ref word(port_.handle().troubles[peer]);
    if (const on_gpu::Word trouble = word.load() != 0 ? word.exchange(0) : 0; trouble != 0) {
      other.sends->gate().close();
      other.receives->gate().close();
      active = true;
      if (trouble == on_gpu::kPeerStalled) {
        comm_.disconnect(peer, Error(WPL_ERR_PEER_LOST,
                                     "rank {}'s GPU stopped in the middle of a message", peer));
      }
    }
    try {
      if (other.sends->is_copying() || other.receives->longest_sleep() == Duration::zero()) {
        port_.job_queue().check();
      }
    } catch (const Error& error) {
      give_up(peer, other, error);
    }
  }
  return active;
}

// Nobody can tell any more what the FIFOs held, so the peer must hear that messages may be lost.
void PeerTable::give_up(int peer, Neighbour& other, const Error& why) {
  other.sends->gate().give_up();
  other.receives->give_up();
  comm_.disconnect(
      peer, Error(why, "the GPU failed while it held messages of rank {}: {}", peer, why.what()));
}

Duration PeerTable::longest_sleep() const noexcept {
  // An operation that needs no CPU may return to the proxy at any time.
  constexpr Duration kWhileOpen = std::chrono::milliseconds(4);
  constexpr Duration kWhileSettingUp{250};
  Duration longest = kForever;
  for (const auto& [peer, other] : neighbours_) {
    longest = other.pair.is_setting_up() ? std::min(longest, kWhileSettingUp) : longest;
    if (other.sends) {
      const bool is_open = other.sends->gate().admits() || other.receives->gate().admits();
      longest = std::min({longest, other.receives->longest_sleep(), is_open ? kWhileOpen : kForever,
                          other.sends->is_copying() ? Duration::zero() : kForever});
    }
  }
  return longest;
}

void PeerTable::await_copies() noexcept {
  try {
    for (auto& [peer, other] : neighbours_) {
      while (other.sends && !(other.sends->is_quiet() && other.receives->is_quiet())) {
        port_.job_queue().check();
        std::this_thread::yield();
      }
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): they will never run.
  }
}

}  // namespace wpl
