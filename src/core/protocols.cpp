#include "core/protocols.hpp"

#include "bootstrap/launcher_report.hpp"
#include "core/farewell.hpp"

namespace wpl {
namespace {

RequestDelegate& delegate_of(const Request& request) {
  return *reinterpret_cast<RequestDelegate*>(
      request.transfer);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

// ---- Frames ------------------------------------------------------------------------------------

// A frame passes through up to three functions, so that the shortest messages do not pay for saving
// the registers that the others need.
Link::FrameResult Protocols::on_frame(int peer, std::uint8_t kind, std::uint64_t word,
                                      const std::byte* payload, std::uint32_t bytes) {
  if (kind == kMessage && word != WPL_ANY_TAG && bytes <= WPL_MAX_INLINE_BYTES) [[likely]] {
    if (const Request* request = receiver.try_receive_now<true>(peer, word, payload, bytes))
        [[likely]] {
      return request == awaited ? Link::FrameResult::kEnough : Link::FrameResult::kTaken;
    }
  }
  return on_usual_frame(peer, kind, word, payload, bytes);
}

[[gnu::noinline]] Link::FrameResult Protocols::on_usual_frame(int peer, std::uint8_t kind,
                                                              std::uint64_t word,
                                                              const std::byte* payload,
                                                              std::uint32_t bytes) {
  if (kind == kMessage && word != WPL_ANY_TAG && bytes > WPL_MAX_INLINE_BYTES) {
    if (const Request* request = receiver.try_receive_now<false>(peer, word, payload, bytes)) {
      return request == awaited ? Link::FrameResult::kEnough : Link::FrameResult::kTaken;
    }
  } else if (kind == in_space(kArgumentCheck, kCollectiveSpace) &&
             state.collective_order(kCollectiveSpace).try_keep_now(peer, word, payload, bytes)) {
    return state.peer(peer).is_local ? Link::FrameResult::kEnough : Link::FrameResult::kTaken;
  }
  return on_other_frame(peer, kind, word, payload, bytes);
}

[[gnu::noinline]] Link::FrameResult Protocols::on_other_frame(int peer, std::uint8_t kind,
                                                              std::uint64_t word,
                                                              const std::byte* payload,
                                                              std::uint32_t bytes) {
  try {
    if (!try_dispatch(peer, kind, word, {payload, bytes})) {
      return Link::FrameResult::kLater;
    }
  } catch (const Error& error) {
    disconnect(peer, Error(error.status(), "rank {} sent {}", peer, error.what()));
    return Link::FrameResult::kLater;
  }
  // Stop after a collective's frame, so that it can post the receive for the next one first.
  if (const auto space = static_cast<Space>(kind % kSpaces);
      kind < kCts && is_collective(space) && state.peer(peer).is_local &&
      state.collective_order(space).runner != nullptr) {
    return Link::FrameResult::kEnough;
  }
  return awaited != nullptr && awaited->ended() ? Link::FrameResult::kEnough
                                                : Link::FrameResult::kTaken;
}

std::span<std::byte> Protocols::landing(int peer, std::uint64_t word) {
  return receiver.rndv().landing(peer, word);
}

bool Protocols::try_dispatch(int peer, std::uint8_t kind, std::uint64_t word,
                             std::span<const std::byte> payload) {
  const auto space = static_cast<Space>(kind % kSpaces);
  if (kind < kCredit && word == WPL_ANY_TAG) {
    throw Error(WPL_ERR_PROTOCOL, "a message with the wildcard as its tag");
  }
  if (kind >= kArgumentCheck && kind < kCts && !is_collective(space)) {
    throw Error(WPL_ERR_PROTOCOL, "a frame of unknown kind {}", kind);
  }
  switch (kind < kCts ? kind - space : kind) {
    case kData:
      return receiver.rndv().try_take_data(peer, word, payload);
    case kOffload:
      // A rank with no port has no use for a peer's hints, and invites nothing else.
      if (state.offload != nullptr) {
        state.offload->take_frame(peer, OffloadWord::unpack(word), payload);
      }
      break;
    case kMessage:
      receiver.on_message(peer, space, word, payload);
      break;
    case kRts:
      receiver.on_rts(peer, space, word, payload);
      if (space == kUserSpace && state.offload != nullptr) {
        state.offload->on_rts(peer);
      }
      break;
    case kCredit:
      sender.on_credit(peer, space, word);
      break;
    case kArgumentCheck:
      state.collective_order(space).on_argument_check(peer, word, payload);
      break;
    case kGaveUp:
      state.collective_order(space).on_gave_up(word, payload, state.peers);
      break;
    case kCts:
      sender.rndv().on_cts(peer, word, payload);
      break;
    case kFin:
      sender.rndv().on_fin(peer, word, payload);
      break;
    case kCancel:
      receiver.on_cancel(peer, word);
      break;
    case kWithdraw:
      receiver.on_withdraw(peer, word, !payload.empty());
      break;
    case kPay:
      receiver.on_payment(peer, word, read_body<Payment>(payload));
      break;
    case kWritten:
      receiver.rndv().on_written(peer, word, payload);
      break;
    case kPut:
    case kGet:
      rma_target.on_put_or_get(peer, kind == kPut, word, payload);
      break;
    case kUpdate:
      rma_target.on_update(peer, word, read_body<UpdateRequest>(payload));
      break;
    case kAnswer:
      rma_engine.soft_origin().on_answer(peer, word, payload);
      break;
    default:
      throw Error(WPL_ERR_PROTOCOL, "a frame of unknown kind {}", kind);
  }
  return true;
}

bool Protocols::progress_transfers() {
  bool active = !faults_.empty();
  for (; !faults_.empty(); faults_.pop_back()) {
    const auto& [peer, fault] = faults_.back();
    state.peer(peer).link->disconnect(peer);
    on_peer_lost(peer, fault);
  }
  RndvReceiver& rndv = receiver.rndv();
  active |= !outbox.empty() && outbox.pump();
  active |= receiver.has_prefetchable() && receiver.start_overdue_prefetches();
  active |= rndv.has_work() && rndv.pump();
  active |= sender.has_work() && sender.pump();
  active |= rma_engine.soft_origin().has_work() && rma_engine.soft_origin().pump();
  active |= state.copier.busy() && state.copier.poll();
  return active;
}

bool Protocols::has_work() noexcept {
  return hooks.is_busy() || !outbox.empty() || receiver.rndv().has_work() || sender.has_work() ||
         state.copier.busy() || receiver.has_prefetchable() ||
         rma_engine.soft_origin().has_work() || !faults_.empty();
}

// ---- Requests ----------------------------------------------------------------------------------

void Protocols::cancel(Request& request) {
  if (request.stage() == Stage::kDelegated) {
    delegate_of(request).withdraw(Error(WPL_ERR_CANCELLED, "it was cancelled"));
  } else if (!request.ended() && !request.other_verb) {
    request.is_send ? sender.cancel(request) : receiver.cancel(request);
  }
}

void Protocols::withdraw(Request& request, const Error& why, Duration patience) {
  if (request.stage() == Stage::kAccessing) {
    rma_engine.withdraw(request, why);
  } else if (request.stage() == Stage::kDelegated) {
    delegate_of(request).withdraw(why);
  } else if (!request.ended()) {
    request.is_send ? sender.withdraw(request, why, patience) : receiver.withdraw(request, why);
  }
}

std::string Protocols::explain(const Request& request) const {
  if (request.ended()) {
    return "it ended just too late";
  }
  if (request.stage() == Stage::kDelegated) {
    return delegate_of(request).explain();
  }
  if (request.other_verb) {
    return rma_engine.explain(request);
  }
  return request.is_send ? sender.explain(request) : receiver.explain(request);
}

// ---- Lost peers --------------------------------------------------------------------------------

// Networks connect on first use, and only a connection tells of a peer's death. A receive from any
// source fails when the last peer has gone, so it needs one live connection at a time.
void Protocols::listen_to(int source) {
  if (is_listening_to(source)) {
    return;
  }
  if (source != WPL_ANY_SOURCE) {
    state.peer(source).link->contact(source);
    state.peer(source).contacted = true;
    return;
  }
  wants_liveness_peer_ = true;
  std::optional<int> chosen;
  for (int distance = state.size - 1; distance != 0; --distance) {
    const int other = (state.rank + distance) % state.size;
    if (!state.peer(other).loss && (!chosen || !state.peer(*chosen).contacted)) {
      chosen = other;
    }
  }
  if (chosen) {
    listen_to(*chosen);
    has_liveness_peer_ = true;
  }
}

void Protocols::disconnect(int peer, const Error& fault) {
  faults_.emplace_back(peer, fault);
  state.has_work = true;
}

void Protocols::on_peer_lost(int peer, const Error& cause) {
  if (!state.peer(peer).loss) {
    state.log.info("rank {}: {}", state.rank, cause.what());
    state.peer(peer).loss = cause.about(lost_peer_of(peer, state.peer(peer).process));
    end_traffic_with(peer);
    if (const wpl_departure how = departure_of(peer, cause); how > worst_loss_.departure) {
      worst_loss_ = {how, peer};
    }
    has_liveness_peer_ = false;
    if (wants_liveness_peer_) {
      listen_to(WPL_ANY_SOURCE);
    }
  }
}

void Protocols::end_traffic_with(int peer) {
  outbox.drop(peer);
  sender.on_peer_lost(peer);
  receiver.on_peer_lost(peer);
  rma_engine.on_peer_lost(peer);
  hooks.for_each([&](ProgressHook& hook) { hook.on_peer_lost(peer); });
  for (const std::unique_ptr<Mover>& mover : state.movers) {
    if (mover) {
      mover->forget(peer);
    }
  }
}

}  // namespace wpl
