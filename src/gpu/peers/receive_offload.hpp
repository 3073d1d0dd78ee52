#pragma once

#include "gpu/peers/eviction.hpp"
#include "gpu/peers/gate_keeper.hpp"
#include "gpu/peers/route.hpp"

namespace wpl {

/// The receiver's side of the tag offload from one peer. Its members need the comm lock.
///
/// The GPU may match only while the host has nothing of the peer's that comes earlier: no message,
/// and no receive but those that can go back to the GPU.
class ReceiveOffload {
 public:
  ReceiveOffload(PortResources& port, Proxy& proxy, int peer, const on_gpu::Fifo* fifo,
                 PinnedArena& arena)
      : comm_(port.comm()),
        proxy_(proxy),
        peer_(peer),
        gate_(port, &port.handle().peers[peer].receives, arena),
        eviction_(port, peer, fifo, arena) {}

  [[nodiscard]] GateKeeper& gate() noexcept { return gate_; }
  [[nodiscard]] const GateKeeper& gate() const noexcept { return gate_; }

  [[nodiscard]] Route route() const noexcept;

  /// Call it when the proxy has started a receive that could go to the gate, if the pair is ready.
  void on_started();

  [[nodiscard]] bool try_take_back();

  /// Whether the FIFO may hold messages.
  [[nodiscard]] bool is_offloaded() const noexcept { return state_ > State::kInvited; }

  void on_opened(std::uint64_t first_ticket);

  /// Takes one of the frames that the sender sends once its gate has closed.
  void on_closing_frame(OffloadWord word, std::span<const std::byte> payload);
  void on_rts() noexcept { eviction_.on_rts(); }

  /// True if it did anything. `detours` counts those of wildcard receives too.
  bool poll(std::uint64_t detours);

  /// Stops evicting, since the GPU has failed.
  void give_up() noexcept;

  /// How long poll() may go uncalled.
  [[nodiscard]] Duration longest_sleep() const noexcept;
  [[nodiscard]] bool is_quiet() noexcept {
    return gate_.is_quiet() && eviction_.reader().is_quiet();
  }

 private:
  enum class State {
    kOnHost,
    kInvited,
    kOffered,   ///< The sender's gate is open, and ours is not yet.
    kOnGpu,     ///< Our gate is not closed.
    kEvicting,  ///< Our gate is closed, and the FIFO is being emptied.
  };

  [[nodiscard]] bool has_unexpected();
  void invite_if_clear();
  void close();
  bool open_if_clear(std::uint64_t detours);
  bool evict();
  void start_returned();
  void finish();

  Comm& comm_;
  Proxy& proxy_;
  const int peer_;
  GateKeeper gate_;
  Eviction eviction_;
  State state_ = State::kOnHost;
  std::uint64_t first_ticket_ = 0;
  bool has_opened_ = false;       ///< Our gate has opened in this offload.
  bool has_told_sender_ = false;  ///< The sender knows that this offload is to end.
  bool has_failed_ = false;
  bool must_look_ = false;            ///< While kOffered, the host's receives may have changed.
  std::optional<Deadline> patience_;  ///< For receives that the host has matched and not ended.
};

}  // namespace wpl
