#include "core/tag/receiver.hpp"

#include <algorithm>
#include <utility>

#include "base/bytes.hpp"
#include "core/tag/route.hpp"

namespace wpl {

Receiver::Receiver(CommState& state, Outbox& outbox)
    : state_(state), outbox_(outbox), rndv_receiver_(state, outbox, *this) {}

// ---- Credit ------------------------------------------------------------------------------------

// The dearest message is a full RTS frame that may be prefetched, or the longest eager message.
std::uint64_t Receiver::largest_cost(int peer) const noexcept {
  const std::uint64_t limit = state_.settings.unexpected_limit_bytes;
  return kMessageOverheadBytes + sizeof(Rts) +
         std::max(2 * std::uint64_t{kFrameBytes},
                  longest_eager_bytes(*state_.peer(peer).link, limit));
}

// Credit goes back a quarter of the limit at a time, and sooner when so much is held that the
// sender may need the rest.
void Receiver::return_credit_if_due(int peer, Space space) {
  Flow& flow = state_.peer(peer).flows[space];
  const std::uint64_t limit = state_.settings.unexpected_limit_bytes;
  const std::uint64_t needed =
      flow.held + (peer == state_.rank ? limit / 2 : 0) + largest_cost(peer);
  flow.owed_limit = std::clamp<std::uint64_t>(limit - std::min(limit, needed), 1, limit / 4);
  if (flow.owed >= flow.owed_limit) {
    outbox_.send(peer, in_space(kCredit, space), flow.owed);
    flow.owed = 0;
  }
}

void Receiver::owe(int peer, Space space, std::uint64_t cost) {
  state_.peer(peer).flows[space].owed += cost;
  return_credit_if_due(peer, space);
}

void Receiver::hold(IncomingMessage& incoming, std::uint64_t cost) {
  Flow& flow = state_.peer(incoming.source).flows[incoming.space];
  if (cost > state_.settings.unexpected_limit_bytes - flow.held) {
    throw Error(WPL_ERR_PROTOCOL, "more messages than it had credit for");
  }
  incoming.cost = cost;
  flow.held += cost;
  return_credit_if_due(incoming.source, incoming.space);
}

// An RTS that has been matched meanwhile needs no credit, so its payment goes straight back.
void Receiver::on_payment(int source, std::uint64_t id, const Payment& payment) {
  if (payment.space >= kCollectiveSpace || payment.cost > state_.settings.unexpected_limit_bytes) {
    throw Error(WPL_ERR_PROTOCOL, "an impossible payment");
  }
  const auto space = static_cast<Space>(payment.space);
  IncomingMessage* const incoming = unexpected_.find_rts(source, id);
  if (incoming == nullptr || incoming->prefetch != 0) {
    owe(source, space, payment.cost);
    return;
  }
  if (incoming->rts->unpaid == 0 || incoming->space != space ||
      payment.cost != incoming->rts->cost(incoming->payload.size())) {
    throw Error(WPL_ERR_PROTOCOL, "a payment that does not fit its rendezvous");
  }
  hold(*incoming, payment.cost);
  incoming->rts->unpaid = 0;
  --state_.peer(source).flows[space].unpaid_held;
  allow_prefetch(*incoming);
}

void Receiver::on_rts_gone(const IncomingMessage& incoming) noexcept {
  state_.peer(incoming.source).flows[incoming.space].unpaid_held -=
      incoming.rts->unpaid != 0 ? 1 : 0;
  state_.progress_flags.count_prefetchable(incoming.rts->may_prefetch != 0 ? -1 : 0);
}

void Receiver::consume(std::unique_ptr<IncomingMessage> incoming) {
  state_.peer(incoming->source).flows[incoming->space].held -= incoming->cost;
  if (incoming->rts) {
    on_rts_gone(*incoming);
  }
  owe(incoming->source, incoming->space, incoming->cost);
  unexpected_.recycle(std::move(incoming));
}

void Receiver::consume_void(std::unique_ptr<IncomingMessage> rts) {
  if (state_.peer(rts->source).loss && !state_.aborted()) {
    tombstones_.add(*rts);
  }
  consume(std::move(rts));
}

// ---- Matching ----------------------------------------------------------------------------------

std::unique_ptr<IncomingMessage> Receiver::admit(int source, Space space, std::uint64_t tag,
                                                 std::span<const std::byte> payload) {
  std::unique_ptr<IncomingMessage> incoming = unexpected_.create();
  incoming->source = source;
  incoming->space = space;
  incoming->tag = tag;
  incoming->payload.assign(payload.begin(), payload.end());
  return incoming;
}

void Receiver::on_message(int source, Space space, std::uint64_t tag,
                          std::span<const std::byte> payload) {
  const std::uint64_t cost = payload.size() + kMessageOverheadBytes;
  Request* request = posted_.take(space, source, tag);
  if (request != nullptr) {
    request->place = unexpected_.take_number();
    note_seen(source, space, request->place);
  }
  if (request != nullptr && request->buffer.device == kHost) {
    const Peer& peer = state_.peer(source);
    copy_to_host(*request, source, tag, payload, peer.eager_path(payload.size()), peer.link);
    owe(source, space, cost);
    return;
  }
  if (request != nullptr &&
      try_write_to_gpu(*request, source, tag, payload, StagingKind::kGdrcopy)) {
    owe(source, space, cost);
    return;
  }
  std::unique_ptr<IncomingMessage> incoming;
  try {
    incoming = admit(source, space, tag, payload);
    hold(*incoming, cost);
  } catch (...) {
    if (request != nullptr) {
      posted_.restore(*request);
    }
    throw;
  }
  if (request != nullptr) {
    rndv_receiver_.start(*request, std::move(incoming));
  } else {
    keep_or_drop(std::move(incoming));
  }
}

void Receiver::on_rts(int source, Space space, std::uint64_t tag,
                      std::span<const std::byte> payload) {
  std::unique_ptr<IncomingMessage> incoming = admit(source, space, tag, payload);
  const Rts& rts = incoming->rts.emplace(read_body<Rts>(incoming->payload));
  if (rts.bytes > std::uint64_t{1} << 62) {
    throw Error(WPL_ERR_PROTOCOL, "a rendezvous of an impossible length");
  }
  incoming->was_on_gpu = rts.on_gpu != 0;
  // The limit is twice the sender's, which may no longer count an RTS that we have yet to free.
  if (rts.unpaid == 0) {
    hold(*incoming, rts.cost(payload.size()));
  } else if (++state_.peer(source).flows[space].unpaid_held > 2 * kMostWaitingSends) {
    throw Error(WPL_ERR_PROTOCOL, "more unpaid rendezvous requests than it may");
  } else if (is_collective(space) || payload.size() > kLongestUnpaidFrameBytes) {
    throw Error(WPL_ERR_PROTOCOL, "a rendezvous that must be paid for");
  }
  if (rts.may_prefetch != 0) {
    state_.progress_flags.count_prefetchable(1);
    state_.progress_flags.watch();
  }
  match_or_keep(std::move(incoming));
}

void Receiver::on_evicted(int source, std::uint64_t place, std::uint64_t tag,
                          std::span<const std::byte> message) {
  std::unique_ptr<IncomingMessage> incoming = admit(source, kUserSpace, tag, message);
  incoming->number = place;
  incoming->was_on_gpu = true;
  match_or_keep(std::move(incoming));
}

// As with an RTS whose sender is lost, a receive from any source passes it by.
void Receiver::on_evicted_void(int source, std::uint64_t place, std::uint64_t tag) {
  Request* first = nullptr;
  state_.requests.for_each_in_flight([&](Request& request) {
    if (request.stage() == Stage::kPosted && request.space == kUserSpace &&
        request.peer == source && (request.tag == tag || request.tag == WPL_ANY_TAG) &&
        (first == nullptr || request.number < first->number)) {
      first = &request;
    }
  });
  if (first != nullptr) {
    withdraw(*first, *state_.peer(source).loss);
  } else {
    std::unique_ptr<IncomingMessage> incoming = admit(source, kUserSpace, tag, {});
    incoming->number = place;
    consume_void(std::move(incoming));
  }
}

void Receiver::match_or_keep(std::unique_ptr<IncomingMessage> incoming) {
  if (Request* request = posted_.take(incoming->space, incoming->source, incoming->tag)) {
    receive(*request, std::move(incoming));
  } else {
    keep_or_drop(std::move(incoming));
  }
}

void Receiver::keep_or_drop(std::unique_ptr<IncomingMessage> incoming) {
  if (is_unwanted(*incoming)) {
    drop_with_fin(std::move(incoming), WPL_ERR_TIMEOUT);
    return;
  }
  IncomingMessage& kept = *incoming;
  unexpected_.add(std::move(incoming));
  if (!kept.rts || kept.prefetch != 0) {
    return;
  }
  if (!kept.is_polled_for() || kept.rts->refused != 0) {
    allow_prefetch(kept);
    return;
  }
  try {
    start_prefetch(kept);
  } catch (const std::bad_alloc&) {
    if (kept.prefetch != 0) {  // Otherwise the message did not fit, and its RTS still stands.
      throw;
    }
  }
}

// A receive is faster than a prefetch and replaces it, unless receives keep being withdrawn.
std::unique_ptr<IncomingMessage> Receiver::take(IncomingMessage& incoming) {
  if (incoming.prefetch != 0 && !incoming.is_polled_for()) {
    rndv_receiver_.stop_prefetch(incoming);
  }
  if (std::exchange(incoming.awaits_prefetch, false)) {
    prefetchable_.remove(incoming);
  }
  if (favoured_ == &incoming) {
    favoured_ = nullptr;
    is_turn_promised_ = false;
  }
  return unexpected_.remove(incoming);
}

// The turn goes round the sources that have a matching message. While there is any such beside the
// first in the queue, every second receive is a turn.
void Receiver::give_turn(std::uint64_t tag) {
  receives_until_turn_ = kReceivesPerTurn;
  if (is_turn_promised_) {
    return;
  }
  favoured_ = nullptr;
  const IncomingMessage* const first = unexpected_.find(kUserSpace, WPL_ANY_SOURCE, tag);
  if (first == nullptr || !may_pass(*first)) {
    return;
  }
  IncomingMessage* unpassable = nullptr;
  for (int distance = 1; distance <= state_.size; ++distance) {
    const int source = (last_favoured_ + distance) % state_.size;
    IncomingMessage* const own =
        source != first->source ? unexpected_.find(kUserSpace, source, tag) : nullptr;
    favoured_ = favoured_ != nullptr ? favoured_ : own;
    if (own != nullptr && !may_pass(*own) &&
        (unpassable == nullptr || own->number < unpassable->number)) {
      unpassable = own;
    }
  }
  if (favoured_ != nullptr) {
    favoured_ =
        unpassable != nullptr && unpassable->number < favoured_->number ? unpassable : favoured_;
    last_favoured_ = favoured_->source;
    receives_until_turn_ = 2;
  }
}

std::unique_ptr<IncomingMessage> Receiver::take_to_drop(IncomingMessage& incoming) {
  if (incoming.prefetch != 0) {
    rndv_receiver_.stop_prefetch(incoming);
  }
  return take(incoming);
}

void Receiver::put_back(const Request& request, MessageBytes message) {
  std::unique_ptr<IncomingMessage> incoming =
      admit(request.result.peer, request.space,
            request.tag != WPL_ANY_TAG ? request.tag : request.result.tag, {});
  incoming->number = request.place;
  incoming->fetched = std::move(message);
  match_or_keep(std::move(incoming));
}

void Receiver::post(Request& request, IncomingMessage* unexpected) {
  posted_.add(request);  // This numbers it, in case it has to be reposted.
  if (unexpected != nullptr) {
    posted_.remove(request);
    last_taken_ = {request.buffer.data, unexpected->number};
    receive(request, take(*unexpected));
    return;
  }
  receives_until_turn_ = request.peer == WPL_ANY_SOURCE ? kReceivesPerTurn : receives_until_turn_;
  if (posted_.has_backlog()) {
    posted_.hash_all();
  }
}

void Receiver::repost(Request& request) {
  request.transfer = 0;
  const bool has_lost_source = request.peer != WPL_ANY_SOURCE && state_.peer(request.peer).loss;
  if (IncomingMessage* unexpected =
          has_lost_source ? nullptr : find(request.space, request.peer, request.tag)) {
    receive(request, take(*unexpected));
  } else if (const std::optional<Error> loss = why_hopeless(request.peer)) {
    state_.requests.fail(request, *loss);
  } else {
    posted_.restore(request);
  }
}

void Receiver::receive(Request& request, std::unique_ptr<IncomingMessage> incoming) {
  request.place = incoming->number;
  note_seen(incoming->source, incoming->space, incoming->number);
  if (incoming->rts || request.buffer.device != kHost) {
    if (!incoming->rts &&
        try_write_to_gpu(request, incoming->source, incoming->tag, incoming->message(),
                         incoming->was_on_gpu ? StagingKind::kStaged : StagingKind::kGdrcopy)) {
      consume(std::move(incoming));
    } else {
      rndv_receiver_.start(request, std::move(incoming));
    }
    return;
  }
  const Peer& peer = state_.peer(incoming->source);
  copy_to_host(request, incoming->source, incoming->tag, incoming->message(),
               incoming->was_on_gpu ? peer.link->traits.staged_path
                                    : peer.eager_path(incoming->message_bytes()),
               nullptr);
  consume(std::move(incoming));
}

void Receiver::copy_to_host(Request& request, int source, std::uint64_t tag,
                            std::span<const std::byte> message, const char* path,
                            const Link* holder) noexcept {
  const Buffer& buffer = request.buffer;
  const std::span<const std::byte> fitting = message.first(std::min(message.size(), buffer.bytes));
  if (is_collective(request.space) &&
      state_.collective_order(request.space).runner->try_take(request, message)) {
    // The collective has used the message where it lay.
  } else if (holder != nullptr && buffer.plain() && !fitting.empty()) {
    holder->copy_payload(buffer.data, fitting);
  } else {
    buffer.copy_in(0, fitting);
  }
  set_receive_result(state_.requests, request, source, tag, message.size(), path);
  state_.requests.finish(request);
}

bool Receiver::try_write_to_gpu(Request& request, int source, std::uint64_t tag,
                                std::span<const std::byte> message,
                                StagingKind staging_kind) noexcept {
  const Buffer& buffer = request.buffer;
  if (!state_.gdrcopy.try_write(buffer, 0, message.first(std::min(message.size(), buffer.bytes)))) {
    return false;
  }
  set_receive_result(state_.requests, request, source, tag, message.size(),
                     stream_path(*state_.peer(source).link, staging_kind));
  state_.requests.finish(request);
  return true;
}

// ---- Prefetching -------------------------------------------------------------------------------

void Receiver::allow_prefetch(IncomingMessage& incoming) noexcept {
  if (incoming.rts->may_prefetch != 0 && incoming.rts->unpaid == 0) {
    latest_prefetchable_ = std::max(latest_prefetchable_, incoming.number + 1);
    incoming.awaits_prefetch = true;
    prefetchable_.push_back(incoming);
    state_.has_work = true;
  }
}

void Receiver::start_prefetch(IncomingMessage& incoming) {
  if (std::exchange(incoming.awaits_prefetch, false)) {
    prefetchable_.remove(incoming);
  }
  rndv_receiver_.start_prefetch(incoming);
}

void Receiver::on_prefetched(IncomingMessage& incoming, MessageBytes message) noexcept {
  unexpected_.forget_rts(incoming);
  on_rts_gone(incoming);
  incoming.fetched = std::move(message);
  incoming.rts.reset();
  incoming.prefetch = 0;
}

bool Receiver::start_prefetches(bool only_our_own, std::uint64_t before_number) {
  bool started = false;
  prefetchable_.for_each([&](IncomingMessage& incoming) {
    if (incoming.number < before_number && (!only_our_own || incoming.source == state_.rank)) {
      start_prefetch(incoming);
      started = true;
    }
  });
  return started;
}

bool Receiver::start_overdue_prefetches() {
  constexpr std::uint32_t kPollsForEachClockRead = 32;
  if (++prefetch_checks_ % kPollsForEachClockRead != 0 || !prefetches_due_.passed()) {
    return false;
  }
  prefetches_due_ = Deadline(std::chrono::milliseconds(1));
  return start_prefetches(false, std::exchange(overdue_prefetchable_, latest_prefetchable_));
}

// ---- Ending early ------------------------------------------------------------------------------

void Receiver::drop_with_fin(std::unique_ptr<IncomingMessage> incoming, wpl_status why) {
  if (incoming->rts) {
    outbox_.send(incoming->source, kFin, incoming->rts->id,
                 bytes_of(Fin{why, MoverId::kNone, {}, 0}));
  }
  consume(std::move(incoming));
}

void Receiver::drop_unwanted() {
  unexpected_.all().for_each([&](IncomingMessage& incoming) {
    if (is_unwanted(incoming)) {
      drop_with_fin(take_to_drop(incoming), WPL_ERR_TIMEOUT);
    }
  });
}

void Receiver::on_cancel(int source, std::uint64_t id) {
  if (IncomingMessage* incoming = unexpected_.find_rts(source, id)) {
    drop_with_fin(take_to_drop(*incoming), WPL_ERR_CANCELLED);
  }
}

void Receiver::on_withdraw(int source, std::uint64_t id, bool wants_fin) {
  ++state_.peer(source).withdrawals_heard;
  if (IncomingMessage* incoming = unexpected_.find_rts(source, id)) {
    consume(take_to_drop(*incoming));
  } else {
    rndv_receiver_.void_rts(source, id);
  }
  if (wants_fin) {  // If the message was delivered, that kFin has gone before this one.
    outbox_.send(source, kFin, id, bytes_of(Fin{WPL_ERR_CANCELLED, MoverId::kNone, {}, 0}));
  }
}

std::optional<Error> Receiver::why_hopeless(int source) const {
  if (source != WPL_ANY_SOURCE) {
    return state_.peer(source).loss;
  }
  if (const std::optional<Error>& aborted = state_.aborted()) {
    return aborted;
  }
  if (lost_peers_ == 0 || lost_peers_ < state_.size - 1) {
    return std::nullopt;
  }
  const Error& loss = *state_.peer(state_.rank == 0 ? 1 : 0).loss;
  return Error(WPL_ERR_PEER_LOST, "no sender remains; {}", loss.what()).about(loss.lost_peer());
}

// Messages that arrived whole can still be received.
void Receiver::on_peer_lost(int peer) {
  ++lost_peers_;
  unexpected_.all().for_each([&](IncomingMessage& incoming) {
    if (incoming.source == peer && incoming.rts) {
      consume_void(take_to_drop(incoming));
    }
  });
  rndv_receiver_.on_peer_lost(peer);
  fail_hopeless();
}

void Receiver::fail_hopeless() {
  const std::optional<Error> no_sender = why_hopeless(WPL_ANY_SOURCE);
  state_.requests.for_each_in_flight([&](Request& request) {
    if (request.stage() != Stage::kPosted) {
      return;
    }
    const std::optional<Error>& why =
        request.peer == WPL_ANY_SOURCE ? no_sender : state_.peer(request.peer).loss;
    if (why && !(request.space == kUserSpace && state_.offload != nullptr &&
                 state_.offload->may_evict(request.peer))) {
      withdraw(request, *why);
    }
  });
}

void Receiver::cancel(Request& request) {
  if (request.stage() == Stage::kPosted) {
    withdraw(request, Error(WPL_ERR_CANCELLED, "it was cancelled"));
  }
}

void Receiver::withdraw(Request& request, const Error& why) {
  if (request.stage() == Stage::kPosted) {
    posted_.remove(request);
    state_.requests.fail(request, why);
  } else if (request.stage() == Stage::kReceiving) {
    rndv_receiver_.withdraw(request, why);
  } else {
    outbox_.finish_now(request);
  }
}

std::string Receiver::explain(const Request& request) const {
  if (request.stage() == Stage::kReceiving) {
    return rndv_receiver_.explain(request);
  }
  if (request.stage() == Stage::kSendingFin) {
    return explain_full_link(request.result.peer);
  }
  return explain_absence(request.space, request.peer);
}

std::string Receiver::explain_absence(Space space, int source) const {
  const IncomingMessage* first = nullptr;
  std::size_t others = 0;
  std::optional<int> held_back;
  const std::uint64_t limit = state_.settings.unexpected_limit_bytes;
  unexpected_.all().for_each([&](const IncomingMessage& incoming) {
    if (incoming.space == space && (source == WPL_ANY_SOURCE || incoming.source == source)) {
      first = others++ == 0 ? &incoming : first;
      if (state_.peer(incoming.source).flows[space].held + largest_cost(incoming.source) > limit) {
        held_back = incoming.source;
      }
    }
  });
  std::string text = "no matching message has arrived";
  if (first != nullptr && space == kUserSpace) {
    text += fmt::format("; {} with other tags {} waiting, the first from rank {} with tag {}",
                        others, others == 1 ? "is" : "are", first->source, first->tag);
  }
  if (source != WPL_ANY_SOURCE && !state_.peer(source).link->is_connected(source)) {
    text += fmt::format("; the connection to rank {} is still being made", source);
  }
  if (held_back) {
    text += fmt::format(
        "; flow control may be holding rank {} back, since its unreceived messages fill the "
        "WARPLINE_UNEXPECTED_LIMIT of {}",
        *held_back, format_bytes(limit));
  }
  return text;
}

}  // namespace wpl
