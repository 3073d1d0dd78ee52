#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/small_copy.hpp"
#include "core/comm_state.hpp"
#include "core/outbox.hpp"
#include "core/tag/posted.hpp"
#include "core/tag/rndv_receiver.hpp"
#include "core/tag/tombstones.hpp"
#include "core/tag/unexpected_queue.hpp"

namespace wpl {

/// The receiving side of tagged messages. It matches each eager message or RTS with the posted
/// receives, and keeps the rest in the unexpected queue. A message holds the credit that it spent
/// until it is received. RndvReceiver takes over where one host copy will not do.
class Receiver final : private RndvReceiver::Matcher {
 public:
  Receiver(CommState& state, Outbox& outbox);

  /// True if a new receive has nothing to look for, so that post_now() will do.
  [[nodiscard]] bool is_clear() const noexcept {
    return unexpected_.all().empty() && lost_peers_ == 0 && !posted_.has_backlog();
  }
  void post_now(Request& request) noexcept { posted_.add(request); }

  /// Posts a receive, which at once takes `unexpected`, the result of find(), unless that is null.
  void post(Request& request, IncomingMessage* unexpected);

  [[nodiscard]] IncomingMessage* find(Space space, int source, std::uint64_t tag) {
    IncomingMessage* const found = unexpected_.find(space, source, tag);
    if (source == WPL_ANY_SOURCE && favoured_ != nullptr && found != nullptr &&
        (is_turn_promised_ || may_pass(*found)) &&
        unexpected_.find(space, favoured_->source, tag) == favoured_) {
      return favoured_;
    }
    const bool is_hidden = !tombstones_.empty() && found != nullptr && source != WPL_ANY_SOURCE &&
                           tombstones_.precede(*found, tag);
    return is_hidden ? nullptr : found;
  }

  // Fairness for WPL_ANY_SOURCE. A busy peer can put thousands of messages ahead of another's,
  // above all while the progress thread drains the links. So wildcard receives that keep finding a
  // message waiting give the other peers turns. A turn never passes a message that the application
  // can know to have arrived, so no order that it could rely on is changed.

  /// Counts a wildcard receive. If it returns true, poll the links and then call give_turn().
  [[nodiscard]] bool is_turn_due() noexcept { return --receives_until_turn_ == 0; }
  void give_turn(std::uint64_t tag);

  /// A wildcard probe has described this message, so it keeps its turn if it has one.
  void promise_turn(const IncomingMessage& incoming) noexcept {
    is_turn_promised_ |= &incoming == favoured_;
  }

  /// These record that the application knows of a message, or after a collective of all so far.
  void note_seen(int source, Space space, std::uint64_t number) noexcept {
    std::uint64_t& seen = state_.peer(source).flows[space].seen;
    seen = std::max(seen, number + 1);
  }
  void note_all_seen() noexcept { all_seen_ = unexpected_.next_number(); }

  /// Removes the tombstone, if any, of a receive that has failed because its source is lost.
  void pass_tombstone(Space space, int source, std::uint64_t tag) noexcept {
    tombstones_.pass(space, source, tag);
  }

  /// Whether the latest receive to match an unexpected message has overwritten the buffer of
  /// `ended`. That happens when a program starts a receive again before it gives up the last try.
  [[nodiscard]] bool has_overwritten(const Request& ended) const noexcept {
    return ended.result.bytes != 0 && last_taken_.buffer == ended.buffer.data &&
           last_taken_.place > ended.place;
  }

  [[nodiscard]] bool has_lost_any() const noexcept { return lost_peers_ != 0; }

  /// Says why no more messages can come from `source`, or returns nothing if they can.
  [[nodiscard]] std::optional<Error> why_hopeless(int source) const;

  /// The fast path of on_message(), for when the oldest posted receive matches and has a plain host
  /// buffer. Returns that receive, or null. `kIsInline` says that the payload fits copy_small().
  template <bool kIsInline>
  [[nodiscard, gnu::always_inline]] Request* try_receive_now(int source, std::uint64_t tag,
                                                             const std::byte* payload,
                                                             std::uint32_t bytes) noexcept {
    Request* request = posted_.peek_next(kUserSpace, source, tag);
    Peer& peer = state_.peer(source);
    Flow& flow = peer.flows[kUserSpace];
    const std::uint64_t owed = flow.owed + bytes + kMessageOverheadBytes;
    if (request == nullptr || !request->simple || bytes > request->buffer.bytes ||
        owed >= flow.owed_limit) [[unlikely]] {
      return nullptr;
    }
    flow.owed = owed;
    peer.counters.count_eager_receive(kIsInline, bytes);
    posted_.pop_next();
    request->place = unexpected_.take_number();
    flow.seen = request->place + 1;
    wpl_completion& result = request->result;  // A simple request's other fields are zero.
    result.peer = source;
    result.tag = tag;
    result.bytes = result.message_bytes = bytes;
    if constexpr (kIsInline) {
      result.path = peer.link->traits.inline_path;
      copy_small(request->buffer.data, payload, bytes);
    } else {
      result.path = peer.link->traits.buffered_path;
      peer.link->copy_payload(request->buffer.data, {payload, bytes});
    }
    state_.requests.finish_simple(*request);
    return request;
  }

  void on_message(int source, Space space, std::uint64_t tag, std::span<const std::byte> payload);
  void on_rts(int source, Space space, std::uint64_t tag, std::span<const std::byte> payload);
  void on_cancel(int source, std::uint64_t id);
  void on_withdraw(int source, std::uint64_t id, bool wants_fin);
  void on_payment(int source, std::uint64_t id, const Payment& payment);
  void on_peer_lost(int peer);

  /// Returns the next place in the order of arrival, for on_evicted().
  [[nodiscard]] std::uint64_t reserve_place() noexcept { return unexpected_.take_number(); }

  /// Takes a message that was evicted from a FIFO on the GPU. It has spent no credit. No receive
  /// from its source may have taken a message since its place was reserved.
  void on_evicted(int source, std::uint64_t place, std::uint64_t tag,
                  std::span<const std::byte> message);

  /// The same for a message whose bytes were lost with its sender. Its receive fails.
  void on_evicted_void(int source, std::uint64_t place, std::uint64_t tag);

  /// Fails the posted receives for which no message can come, not even out of a FIFO.
  void fail_hopeless();

  /// Prefetches the unexpected rendezvous whose senders allow it, so that two ranks that both send
  /// a small GPU buffer first do not wait for each other. True if it started any.
  bool start_prefetches(bool only_our_own, std::uint64_t before_number = UINT64_MAX);

  /// Prefetches those that have waited a millisecond, for a rank that is never idle.
  bool start_overdue_prefetches();
  [[nodiscard]] bool has_prefetchable() const noexcept { return !prefetchable_.empty(); }

  /// Drops the messages of collectives that have ended, and so frees their credit. Those that come
  /// later are dropped then.
  void drop_unwanted();

  void cancel(Request& request);

  /// Ends a receive with `why` once no copy is writing to its buffer. Its message is kept.
  void withdraw(Request& request, const Error& why);

  /// Gives the `message` that an ended receive had taken to the next receive that matches it.
  void put_back(const Request& request, MessageBytes message);

  /// These say why a receive, or a probe, has not ended.
  [[nodiscard]] std::string explain(const Request& request) const;
  [[nodiscard]] std::string explain_absence(Space space, int source) const;

  [[nodiscard]] RndvReceiver& rndv() noexcept { return rndv_receiver_; }

 private:
  static constexpr int kReceivesPerTurn = 16;

  void receive(Request& request, std::unique_ptr<IncomingMessage> incoming) override;
  void consume(std::unique_ptr<IncomingMessage> incoming) override;
  void consume_void(std::unique_ptr<IncomingMessage> rts) override;
  void match_or_keep(std::unique_ptr<IncomingMessage> incoming) override;
  void repost(Request& request) override;
  void on_prefetched(IncomingMessage& incoming, MessageBytes message) noexcept override;

  [[nodiscard]] std::unique_ptr<IncomingMessage> admit(int source, Space space, std::uint64_t tag,
                                                       std::span<const std::byte> payload);
  [[nodiscard]] std::uint64_t largest_cost(int peer) const noexcept;
  void hold(IncomingMessage& incoming, std::uint64_t cost);
  void owe(int peer, Space space, std::uint64_t cost);
  void return_credit_if_due(int peer, Space space);
  [[nodiscard]] std::unique_ptr<IncomingMessage> take(IncomingMessage& incoming);
  [[nodiscard]] std::unique_ptr<IncomingMessage> take_to_drop(IncomingMessage& incoming);
  [[nodiscard]] bool may_pass(const IncomingMessage& incoming) const noexcept {
    return incoming.number >= all_seen_ &&
           incoming.number >= state_.peer(incoming.source).flows[incoming.space].seen;
  }
  void on_rts_gone(const IncomingMessage& incoming) noexcept;
  void allow_prefetch(IncomingMessage& incoming) noexcept;
  void start_prefetch(IncomingMessage& incoming);
  [[nodiscard]] bool is_unwanted(const IncomingMessage& incoming) const noexcept {
    return is_collective(incoming.space) &&
           incoming.tag < state_.collective_order(incoming.space).current();
  }
  void drop_with_fin(std::unique_ptr<IncomingMessage> incoming, wpl_status why);
  void keep_or_drop(std::unique_ptr<IncomingMessage> incoming);
  /// `holder` is the link in whose frame the message still lies, or null.
  void copy_to_host(Request& request, int source, std::uint64_t tag,
                    std::span<const std::byte> message, const char* path,
                    const Link* holder) noexcept;
  /// Ends a receive into GPU memory at once, if GDRCopy can write the message there.
  [[nodiscard]] bool try_write_to_gpu(Request& request, int source, std::uint64_t tag,
                                      std::span<const std::byte> message,
                                      StagingKind staging_kind) noexcept;

  CommState& state_;
  PostedReceives posted_;
  int lost_peers_ = 0;
  UnexpectedQueue unexpected_;
  Tombstones tombstones_;
  Outbox& outbox_;
  RndvReceiver rndv_receiver_;
  List<IncomingMessage, &IncomingMessage::prefetchable> prefetchable_;
  IncomingMessage* favoured_ = nullptr;  ///< This message has the next turn.
  bool is_turn_promised_ = false;
  int last_favoured_ = 0;
  int receives_until_turn_ = kReceivesPerTurn;
  std::uint64_t all_seen_ = 0;
  struct {
    const std::byte* buffer = nullptr;
    std::uint64_t place = 0;
  } last_taken_;
  std::uint32_t prefetch_checks_ = 0;
  std::uint64_t latest_prefetchable_ = 0;   ///< One past the newest such message's number.
  std::uint64_t overdue_prefetchable_ = 0;  ///< Its value when `prefetches_due_` was set.
  Deadline prefetches_due_{Duration::zero()};
};

}  // namespace wpl
