#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/comm_state.hpp"
#include "core/outbox.hpp"
#include "core/progress/progress_hook.hpp"
#include "core/rma/engine.hpp"
#include "core/rma/soft_target.hpp"
#include "core/tag/receiver.hpp"
#include "core/tag/sender.hpp"

namespace wpl {

/// A comm's protocol engines and the state that they share. It hands each frame from a link, each
/// request and each loss of a peer to the engine concerned. Every member needs the comm lock, and
/// an exception from one must abort the comm.
class Protocols final : public Link::Listener {
 public:
  Protocols(Comm& owner, ProgressFlags& progress_flags, int rank, int size)
      : state(owner, progress_flags, rank, size) {}

  /// Does the work that frames and calls have left pending. True if it did anything.
  bool progress_transfers();

  [[nodiscard]] bool has_work() noexcept;

  // ProgressEngine and Comm explain their members of the same names.
  void cancel(Request& request);
  void withdraw(Request& request, const Error& why, Duration patience);
  [[nodiscard]] std::string explain(const Request& request) const;
  void listen_to(int source);
  [[nodiscard]] bool is_listening_to(int source) const noexcept {
    return !state.has_network ||
           (source == WPL_ANY_SOURCE ? has_liveness_peer_ : state.peer(source).contacted);
  }
  void disconnect(int peer, const Error& fault);

  /// Ends every operation with a peer whose `loss` has been set.
  void end_traffic_with(int peer);

  /// The first of the peers that have gone in the worst way, unless all departures were orderly.
  struct WorstLoss {
    wpl_departure departure = WPL_DEPARTURE_ORDERLY;
    int peer = 0;
  };
  [[nodiscard]] WorstLoss worst_loss() const noexcept { return worst_loss_; }

  /// Once this request has ended, a poll leaves the peer's other frames on the link.
  const Request* awaited = nullptr;

  CommState state;
  Outbox outbox{state};
  Sender sender{state, outbox};
  Receiver receiver{state, outbox};
  RmaEngine rma_engine{state, outbox};
  SoftRmaTarget rma_target{state, outbox};
  ProgressHooks hooks;

 private:
  Link::FrameResult on_frame(int peer, std::uint8_t kind, std::uint64_t word,
                             const std::byte* payload, std::uint32_t bytes) override;
  [[nodiscard]] std::span<std::byte> landing(int peer, std::uint64_t word) override;
  void on_peer_lost(int peer, const Error& cause) override;
  Link::FrameResult on_usual_frame(int peer, std::uint8_t kind, std::uint64_t word,
                                   const std::byte* payload, std::uint32_t bytes);
  Link::FrameResult on_other_frame(int peer, std::uint8_t kind, std::uint64_t word,
                                   const std::byte* payload, std::uint32_t bytes);
  [[nodiscard]] bool try_dispatch(int peer, std::uint8_t kind, std::uint64_t word,
                                  std::span<const std::byte> payload);

  bool wants_liveness_peer_ = false;  ///< A receive from any source has been posted.
  bool has_liveness_peer_ = false;    ///< We have a connection to some peer that is not yet lost.
  std::vector<std::pair<int, Error>> faults_;  ///< Peers that broke the protocol in this poll.
  WorstLoss worst_loss_;
};

}  // namespace wpl
