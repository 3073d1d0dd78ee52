#pragma once

#include <deque>
#include <map>

#include "gpu/peers/fifo_pair.hpp"
#include "gpu/peers/receive_offload.hpp"
#include "gpu/peers/send_offload.hpp"

namespace wpl {

/// The host's side of a port's peer table. Every tagged message of the proxy's or the host's passes
/// here, and it decides who has the matching of each direction of each local pair. Its members need
/// the comm lock, unless they say otherwise.
class PeerTable final : public TagOffload, public Proxy::Router {
 public:
  PeerTable(PortResources& port, Proxy& proxy);
  PeerTable(const PeerTable&) = delete;
  PeerTable& operator=(const PeerTable&) = delete;
  ~PeerTable();

  /// Whether a FIFO could ever carry the messages with this rank. Needs no comm lock.
  [[nodiscard]] bool may_reach(int peer) const noexcept;

  /// Whether a matchable message would now go without the proxy. Needs no comm lock.
  [[nodiscard]] bool is_open(bool is_send, int peer) const noexcept {
    return (open_gates_[static_cast<std::size_t>(peer)].load(std::memory_order_relaxed) &
            (is_send ? 2 : 1)) != 0;
  }

  /// Both return whether they did anything. tend() is the slow poll.
  bool poll();
  bool tend();

  [[nodiscard]] Duration longest_sleep() const noexcept;

  /// Waits until no copy can touch the table. The caller holds no comm lock.
  void await_copies() noexcept;

  /// Whether the gate for the sends to some peer has yet to close.
  [[nodiscard]] bool has_sends_on_gpu() noexcept;

  [[nodiscard]] bool try_take_back(bool is_send, int peer) override;
  [[nodiscard]] bool try_stop() override;
  [[nodiscard]] bool may_evict(int source) const noexcept override;
  void take_frame(int peer, OffloadWord word, std::span<const std::byte> payload) override;
  void on_rts(int peer) noexcept override;
  void route(std::span<const Proxy::Taken> run) override;

 private:
  struct Neighbour {
    Neighbour(PortResources& port, int peer) : pair(port, peer) {}

    FifoPair pair;
    // These two are made together, once the pair has its memory.
    std::optional<SendOffload> sends;
    std::optional<ReceiveOffload> receives;
  };

  struct Detours {
    std::uint64_t sends = 0;
    std::uint64_t receives = 0;
  };

  [[nodiscard]] Neighbour& neighbour(int peer);
  [[nodiscard]] Detours& detours(int peer) noexcept {
    return detours_[static_cast<std::size_t>(peer) + 1];
  }
  [[nodiscard]] bool is_on_host(bool is_send, int peer);
  [[nodiscard]] bool try_dispatch(std::span<const Proxy::Taken> run);
  [[nodiscard]] bool try_dispatch_matchable(std::span<const Proxy::Taken> run);
  bool poll(int peer, Neighbour& other);
  void give_up(int peer, Neighbour& other, const Error& why);

  PortResources& port_;
  Proxy& proxy_;
  Comm& comm_;
  std::map<int, Neighbour> neighbours_;
  std::vector<Detours> detours_;  ///< Those seen: for any source, and then for each rank.
  std::vector<std::atomic<std::uint8_t>> open_gates_;
  /// The runs that wait for a gate to open or close, and all that have come after them.
  std::deque<std::vector<Proxy::Taken>> held_;
  bool is_stopped_ = false;
};

}  // namespace wpl
