#pragma once

#include <future>
#include <optional>

#include "gpu/peers/urgent_copy.hpp"
#include "gpu/port_resources.hpp"

namespace wpl {

/// Makes this rank's Fifo for a local peer, maps the peer's, and enters both in the peer table. The
/// driver calls run on the mapper thread, and meanwhile messages go through the proxy. Its members
/// need the comm lock.
///
/// Each rank tells the other when it first sends, or receives, on the GPU. Once one knows of both a
/// send and a receive in one direction, it allocates and makes an offer, which the other answers
/// with its own. So a pair costs memory only if it will use it.
class FifoPair final : private Completion {
 public:
  /// What a kOffer carries. kWireVersion covers it.
  struct Offer {
    SharedRange range;
    std::uint64_t pipes;
  };

  FifoPair(PortResources& port, int peer) : port_(port), comm_(port.comm()), peer_(peer) {}
  FifoPair(const FifoPair&) = delete;
  FifoPair& operator=(const FifoPair&) = delete;

  /// Notes that a matchable send, or receive, has come to this rank's proxy or to the peer's.
  void note_own_use(bool is_send);
  void note_peers_use(bool is_send);

  void on_offer(const Offer& offer);

  /// True if it did anything.
  bool poll();

  /// These two are valid once own() is not null.
  [[nodiscard]] on_gpu::Fifo* own() const noexcept;
  [[nodiscard]] PinnedArena& arena() noexcept { return *arena_; }

  [[nodiscard]] bool receives_on_gpu() const noexcept { return own_uses_[0]; }
  [[nodiscard]] bool is_ready() const noexcept { return state_ == State::kReady; }
  [[nodiscard]] bool is_setting_up() const noexcept {
    return state_ == State::kAllocating || state_ == State::kMapping;
  }

 private:
  enum class State { kUnused, kAllocating, kOffered, kMapping, kEntering, kReady, kRefused };

  struct Memory {
    std::shared_ptr<KeptAllocation> fifo;
    SharedRange range;
    Pool::Lease pinned;
  };

  [[nodiscard]] std::uint64_t allocation_bytes() const noexcept;
  [[nodiscard]] std::uint64_t pipes() const noexcept;
  void allocate();
  void send_offer();
  void start_mapping();
  [[nodiscard]] bool try_enter();
  void complete(const Error* failure) override;
  void refuse(const Error& why);

  PortResources& port_;
  Comm& comm_;
  const int peer_;
  State state_ = State::kUnused;
  std::array<bool, 2> own_uses_{};  ///< For receives, and for sends.
  std::array<bool, 2> peers_uses_{};
  std::shared_future<std::shared_ptr<Memory>> allocating_;
  std::shared_ptr<Memory> memory_;
  std::optional<PinnedArena> arena_;
  std::optional<Offer> peers_offer_;
  std::shared_ptr<KeptAllocation> borrowed_;  ///< The Fifo of a peer in this process.
  std::optional<PeerMapping> mapping_;
};

}  // namespace wpl
