#include "core/tag/sender.hpp"

#include <algorithm>

#include "base/bytes.hpp"

namespace wpl {

Sender::Sender(CommState& state, Outbox& outbox)
    : state_(state), outbox_(outbox), rndv_sender_(state, outbox) {
  backlog_.reserve(state.peers.size() * kSpaces);
}

bool Sender::start(Request& request) {
  const Outgoing message{request.peer, request.buffer, request.protocol};
  Flow& flow = flow_of(request);
  if (flow.waiting_sends >= kMostWaitingSends) {
    throw Error(WPL_ERR_RESOURCE,
                "{} earlier sends are waiting for rank {} to receive, which is the limit",
                flow.waiting_sends, request.peer);
  }
  bool joins_others = false;
  if (is_eager(state_, message)) {
    if (!request.buffer.plain()) {
      gathered_.resize(std::max(gathered_.size(), request.buffer.bytes));
    }
  } else if (is_eager_from_gpu(state_, message) && try_start_from_gpu(request)) {
    return false;
  } else {
    joins_others = rndv_sender_.any();
    rndv_sender_.prepare(request);
  }
  if (flow.queued.empty() && try_transmit(request, flow)) {
    transmitted(request);
  } else {
    hold_back(request, flow);
  }
  return joins_others;
}

// A frame that has to wait is queued as a send with the one tag that no message can have.
void Sender::send_in_order(int dest, OffloadWord word, std::span<const std::byte> payload) {
  Flow& flow = state_.peer(dest).flows[kUserSpace];
  if (flow.queued.empty()) {
    outbox_.send(dest, kOffload, word.pack(), payload);
    return;
  }
  Request& frame = state_.requests.create(true, kUserSpace, dest, WPL_ANY_TAG);
  frame.simple = false;
  frame.detached = true;
  frame.place = word.pack();
  hold_back(frame, flow);
  read_ahead_.try_emplace(&frame, payload.begin(), payload.end());
}

bool Sender::try_start_from_gpu(Request& request) {
  const std::uint64_t bytes = request.buffer.bytes;
  gathered_.resize(std::max(gathered_.size(), bytes));
  if (!state_.gdrcopy.try_read(gathered_.data(), request.buffer)) {
    return false;
  }
  if (try_send_uncounted(state_.peer(request.peer), request.space, request.peer, request.tag,
                         gathered_.data(), bytes)) {
    transmitted(request);
    return true;
  }
  read_ahead_.try_emplace(&request, gathered_.data(), gathered_.data() + bytes);
  hold_back(request, flow_of(request));
  return true;
}

void Sender::hold_back(Request& request, Flow& flow) noexcept {
  if (flow.queued.empty() && std::ranges::find(backlog_, &flow) == backlog_.end()) {
    backlog_.push_back(&flow);
  }
  request.set_stage(Stage::kQueued);
  flow.queued.push_back(request);
  ++flow.waiting_sends;
  state_.has_work = true;
}

std::uint64_t Sender::cost(const Request& request) const {
  return request.transfer != 0 ? rndv_sender_.cost(request)
                               : request.buffer.bytes + kMessageOverheadBytes;
}

bool Sender::try_transmit(Request& request, Flow& flow) noexcept {
  return try_spend(state_.peer(request.peer), flow, cost(request), [&] {
    const Buffer& buffer = request.buffer;
    std::span<const std::byte> payload(buffer.data, buffer.plain() ? buffer.bytes : 0);
    if (request.transfer != 0) {
      payload = rndv_sender_.frame(request);
    } else if (buffer.device != kHost) {
      payload = read_ahead_.find(&request)->second;
    } else if (!buffer.plain()) {
      buffer.copy_out(0, std::span(gathered_).first(buffer.bytes));
      payload = std::span(gathered_).first(buffer.bytes);
    }
    return state_.peer(request.peer)
        .link->try_send(request.peer,
                        in_space(request.transfer != 0 ? kRts : kMessage, request.space),
                        request.tag, payload.data(), static_cast<std::uint32_t>(payload.size()));
  });
}

void Sender::transmitted(Request& request) noexcept {
  if (request.transfer != 0) {
    request.set_stage(Stage::kRtsSent);
    return;
  }
  const std::uint64_t bytes = request.buffer.bytes;
  const Peer& peer = state_.peer(request.peer);
  const char* path = peer.eager_path(bytes);
  if (request.buffer.device != kHost) {
    path = peer.link->traits.gdrcopy_path;
    read_ahead_.erase(&request);
  }
  request.set_result(bytes, path);
  state_.requests.finish(request);
}

bool Sender::try_send_unpaid_rts(Request& request, Flow& flow) {
  const Peer& peer = state_.peer(request.peer);
  if (flow.shortage != Flow::Shortage::kStalled || flow.credit >= cost(request) ||
      peer.has_control_waiting) {
    return false;
  }
  if (request.transfer == 0) {
    rndv_sender_.prepare_in_place_of_eager(request);
    read_ahead_.erase(&request);
  }
  return rndv_sender_.try_send_unpaid(request);
}

bool Sender::pump(Flow& flow) {
  bool active = false;
  for (; !flow.queued.empty(); active = true) {
    Request& request = *flow.queued.front();
    if (request.tag == WPL_ANY_TAG && request.space == kUserSpace) [[unlikely]] {
      outbox_.send(request.peer, kOffload, request.place, read_ahead_.at(&request));
      read_ahead_.erase(&request);
      --flow.waiting_sends;
      state_.requests.discard(*flow.queued.pop_front());
    } else if (try_transmit(request, flow)) {
      --flow.waiting_sends;
      transmitted(*flow.queued.pop_front());
    } else if (try_send_unpaid_rts(request, flow)) {
      rndv_sender_.mark_unpaid(*flow.queued.pop_front());
    } else {
      return active;
    }
  }
  flow.shortage = Flow::Shortage::kNone;
  return active;
}

// A collective receives its messages in the order of their sending, so it can wait for credit.
bool Sender::note_stalls(bool at_once) noexcept {
  bool any = false;
  for (Flow* const flow : backlog_) {
    const Request* const first = flow->queued.front();
    if (first != nullptr && !is_collective(first->space) && flow->credit < cost(*first) &&
        flow->shortage != Flow::Shortage::kStalled) {
      const bool is_stalled = at_once || flow->shortage == Flow::Shortage::kSeen;
      flow->shortage = is_stalled ? Flow::Shortage::kStalled : Flow::Shortage::kSeen;
      any |= is_stalled;
    }
  }
  return any;
}

bool Sender::pump() {
  bool active = false;
  std::erase_if(backlog_, [&](Flow* flow) {
    active |= pump(*flow);
    return flow->queued.empty();
  });
  return rndv_sender_.pump() || active;
}

void Sender::on_credit(int peer, Space space, std::uint64_t bytes) {
  Peer& from = state_.peer(peer);
  Flow& flow = from.flows[space];
  if (bytes > from.unexpected_limit_bytes - flow.credit) {
    throw Error(WPL_ERR_PROTOCOL, "more credit than we had spent");
  }
  flow.credit += bytes;
  flow.shortage = Flow::Shortage::kNone;
  while (Request* const request = flow.payable.front()) {
    const Payment payment{rndv_sender_.cost(*request), space};
    if (payment.cost > flow.credit) {
      break;
    }
    outbox_.send(peer, kPay, request->transfer, bytes_of(payment));
    flow.credit -= payment.cost;
    rndv_sender_.clear_unpaid(*request);
  }
}

void Sender::fail_queued(Request& request, const Error& why) noexcept {
  flow_of(request).queued.remove(request);
  --flow_of(request).waiting_sends;
  read_ahead_.erase(&request);
  rndv_sender_.discard(request);
  state_.requests.fail(request, why);
}

void Sender::cancel(Request& request) {
  if (request.stage() == Stage::kQueued) {
    fail_queued(request, Error(WPL_ERR_CANCELLED, "it was cancelled"));
  } else {
    rndv_sender_.cancel(request);
  }
}

void Sender::withdraw(Request& request, const Error& why, Duration patience) {
  if (request.stage() == Stage::kQueued) {
    fail_queued(request, why);
  } else {
    rndv_sender_.withdraw(request, why, patience);
  }
}

void Sender::on_peer_lost(int peer) {
  Peer& lost = state_.peer(peer);
  for (Flow& flow : lost.flows) {
    flow.credit = 0;
    flow.queued.for_each([&](Request& request) { fail_queued(request, *lost.loss); });
  }
  rndv_sender_.on_peer_lost(peer);
}

std::string Sender::explain(const Request& request) const {
  if (request.stage() != Stage::kQueued) {
    return rndv_sender_.explain(request);
  }
  const Peer& peer = state_.peer(request.peer);
  const Flow& flow = peer.flows[request.space];
  const bool lacks_credit =
      flow.credit < cost(*flow.queued.front()) && flow.shortage != Flow::Shortage::kStalled;
  return lacks_credit ? peer.explain_lack_of_credit(request.peer)
                      : peer.explain_unsent(request.peer);
}

}  // namespace wpl
