#include "core/sender.hpp"

#include <algorithm>

namespace wpl {

Sender::Sender(Parts& parts, Outbox& outbox) : parts_(parts), offers_(parts, outbox) {
  backlog_.reserve(parts.peers.size() * kSpaces);
}

bool Sender::start(Request& request) {
  const Outgoing message{request.peer, request.buffer, request.protocol};
  bool joins_others = false;
  if (is_eager(parts_, message)) {
    if (!request.buffer.plain()) {
      gathered_.resize(std::max(gathered_.size(), request.buffer.bytes));
    }
  } else if (is_eager_from_gpu(parts_, message) && try_start_from_gpu(request)) {
    return false;
  } else {
    joins_others = offers_.any();
    offers_.prepare(request);
  }
  Flow& flow = flow_of(request);
  if (flow.queued.empty() && try_transmit(request, flow)) {
    transmitted(request);
  } else {
    hold_back(request, flow);
  }
  return joins_others;
}

bool Sender::try_start_from_gpu(Request& request) {
  const std::uint64_t bytes = request.buffer.bytes;
  gathered_.resize(std::max(gathered_.size(), bytes));
  if (!parts_.gdrcopy.try_read(gathered_.data(), request.buffer)) {
    return false;
  }
  if (try_send_uncounted(parts_.peer(request.peer), request.space, request.peer, request.tag,
                         gathered_.data(), bytes)) {
    transmitted(request);
    return true;
  }
  read_ahead_.try_emplace(&request, gathered_.data(), gathered_.data() + bytes);
  hold_back(request, flow_of(request));
  return true;
}

void Sender::hold_back(Request& request, Flow& flow) noexcept {
  if (flow.queued.empty() && std::find(backlog_.begin(), backlog_.end(), &flow) == backlog_.end()) {
    backlog_.push_back(&flow);
  }
  request.set_stage(Stage::kQueued);
  flow.queued.push_back(request);
  parts_.has_work = true;
}

std::uint64_t Sender::cost(const Request& request) const {
  return request.transfer != 0 ? offers_.cost(request)
                               : request.buffer.bytes + kMessageOverheadBytes;
}

bool Sender::try_transmit(Request& request, Flow& flow) noexcept {
  return try_spend(parts_.peer(request.peer), flow, cost(request), [&] {
    const Buffer& buffer = request.buffer;
    std::span<const std::byte> payload(buffer.data, buffer.plain() ? buffer.bytes : 0);
    if (request.transfer != 0) {
      payload = offers_.frame(request);
    } else if (buffer.device != kHost) {
      payload = read_ahead_.find(&request)->second;
    } else if (!buffer.plain()) {
      buffer.copy_out(0, std::span(gathered_).first(buffer.bytes));
      payload = std::span(gathered_).first(buffer.bytes);
    }
    return parts_.peer(request.peer)
        .link->try_send(request.peer,
                        in_space(request.transfer != 0 ? kOffer : kMessage, request.space),
                        request.tag, payload.data(), static_cast<std::uint32_t>(payload.size()));
  });
}

void Sender::transmitted(Request& request) noexcept {
  if (request.transfer != 0) {
    request.set_stage(Stage::kOffered);
    return;
  }
  const std::uint64_t bytes = request.buffer.bytes;
  const Peer& peer = parts_.peer(request.peer);
  const char* path = peer.eager_path(bytes);
  if (request.buffer.device != kHost) {
    path = peer.link->traits.gdrcopy_path;
    read_ahead_.erase(&request);
  }
  request.set_result(bytes, path);
  parts_.requests.finish(request);
}

bool Sender::pump(Flow& flow) noexcept {
  bool active = false;
  while (!flow.queued.empty() && try_transmit(*flow.queued.front(), flow)) {
    transmitted(*flow.queued.pop_front());
    active = true;
  }
  return active;
}

bool Sender::pump() {
  bool active = false;
  std::erase_if(backlog_, [&](Flow* flow) {
    active |= pump(*flow);
    return flow->queued.empty();
  });
  return offers_.pump() || active;
}

void Sender::on_credit(int peer, Space space, std::uint64_t bytes) {
  Peer& from = parts_.peer(peer);
  Flow& flow = from.flows[space];
  if (bytes > from.unexpected_limit_bytes - flow.credit) {
    throw Error(WPL_ERR_PROTOCOL, "more credit than we had spent");
  }
  flow.credit += bytes;
}

void Sender::fail_queued(Request& request, const Error& why) noexcept {
  flow_of(request).queued.remove(request);
  read_ahead_.erase(&request);
  offers_.discard(request);
  parts_.requests.fail(request, why);
}

void Sender::cancel(Request& request) {
  if (request.stage() == Stage::kQueued) {
    fail_queued(request, Error(WPL_ERR_CANCELLED, "it was cancelled"));
  } else {
    offers_.cancel(request);
  }
}

void Sender::withdraw(Request& request, const Error& why) {
  if (request.stage() == Stage::kQueued) {
    fail_queued(request, why);
  } else {
    offers_.withdraw(request, why);
  }
}

void Sender::on_peer_lost(int peer) {
  Peer& lost = parts_.peer(peer);
  for (Flow& flow : lost.flows) {
    flow.credit = 0;
    flow.queued.for_each([&](Request& request) { fail_queued(request, *lost.loss); });
  }
  offers_.on_peer_lost(peer);
}

std::string Sender::explain(const Request& request) const {
  if (request.stage() != Stage::kQueued) {
    return offers_.explain(request);
  }
  const Peer& peer = parts_.peer(request.peer);
  const Flow& flow = peer.flows[request.space];
  if (flow.credit < cost(*flow.queued.front())) {
    return fmt::format(
        "flow control holds it back, because rank {} has yet to receive earlier messages that fill "
        "its WARPLINE_UNEXPECTED_LIMIT of {}",
        request.peer, format_bytes(peer.unexpected_limit_bytes));
  }
  return peer.explain_unsent(request.peer);
}

}  // namespace wpl
