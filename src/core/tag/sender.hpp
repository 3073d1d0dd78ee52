#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/comm_state.hpp"
#include "core/outbox.hpp"
#include "core/tag/rndv_sender.hpp"

namespace wpl {

/// The sending side of tagged messages. Each eager message or RTS spends credit with its peer. A
/// send that lacks credit or room on the link is queued, and later sends do not overtake it.
class Sender {
 public:
  Sender(CommState& state, Outbox& outbox);

  /// Sends an eager message from host memory, if nothing holds it back.
  [[nodiscard]] bool try_send_now(Space space, int dest, std::uint64_t tag, const void* data,
                                  std::size_t bytes) noexcept {
    Peer& peer = state_.peer(dest);
    if (!try_send_uncounted(peer, space, dest, tag, data, bytes)) [[unlikely]] {
      return false;
    }
    peer.counters.count_eager_send(bytes);
    return true;
  }

  /// Starts a send, unless it throws. True if it is a rendezvous and others are in flight.
  [[nodiscard]] bool start(Request& request);

  /// Sends a kOffload frame in its place among the user's messages to `dest`.
  void send_in_order(int dest, OffloadWord word, std::span<const std::byte> payload = {});

  void cancel(Request& request);

  /// Ends a send with `why`, without the peer's help, once no copy is reading its buffer.
  void withdraw(Request& request, const Error& why, Duration patience);

  [[nodiscard]] std::string explain(const Request& request) const;

  bool pump();
  [[nodiscard]] bool has_work() const noexcept {
    return !backlog_.empty() || rndv_sender_.has_work();
  }

  /// Lets each send that lacks credit go on as an unpaid RTS: `at_once`, or else if no credit has
  /// come since the last call. A receiver that is keeping up thus never sees one. True if any may.
  bool note_stalls(bool at_once) noexcept;

  [[nodiscard]] bool is_recalling() const noexcept { return rndv_sender_.is_recalling(); }

  void on_credit(int peer, Space space, std::uint64_t bytes);
  void on_peer_lost(int peer);

  [[nodiscard]] RndvSender& rndv() noexcept { return rndv_sender_; }

 private:
  template <class Send>
  [[nodiscard]] static bool try_spend(const Peer& peer, Flow& flow, std::uint64_t cost,
                                      Send send) noexcept {
    if (flow.credit < cost || peer.has_control_waiting || !send()) [[unlikely]] {
      return false;
    }
    flow.credit -= cost;
    return true;
  }

  [[nodiscard]] static bool try_send_uncounted(Peer& peer, Space space, int dest, std::uint64_t tag,
                                               const void* data, std::size_t bytes) noexcept {
    Flow& flow = peer.flows[space];
    return bytes <= peer.eager_limit_bytes && flow.queued.empty() &&
           try_spend(peer, flow, bytes + kMessageOverheadBytes, [&] {
             return peer.link->try_send(dest, in_space(kMessage, space), tag,
                                        static_cast<const std::byte*>(data),
                                        static_cast<std::uint32_t>(bytes));
           });
  }

  [[nodiscard]] bool try_start_from_gpu(Request& request);
  [[nodiscard]] Flow& flow_of(const Request& request) noexcept {
    return state_.peer(request.peer).flows[request.space];
  }
  void hold_back(Request& request, Flow& flow) noexcept;
  [[nodiscard]] std::uint64_t cost(const Request& request) const;
  [[nodiscard]] bool try_transmit(Request& request, Flow& flow) noexcept;
  [[nodiscard]] bool try_send_unpaid_rts(Request& request, Flow& flow);
  void transmitted(Request& request) noexcept;
  void fail_queued(Request& request, const Error& why) noexcept;
  bool pump(Flow& flow);

  CommState& state_;
  Outbox& outbox_;
  RndvSender rndv_sender_;
  std::vector<Flow*> backlog_;       ///< Flows that have queued sends.
  std::vector<std::byte> gathered_;  ///< A list's pieces, packed for an eager send.
  /// What the CPU has read for eager sends from the GPU, whose regions may go while they wait.
  /// The payloads of queued kOffload frames are here too.
  std::unordered_map<const Request*, std::vector<std::byte>> read_ahead_;
};

}  // namespace wpl
