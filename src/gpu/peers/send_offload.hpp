#pragma once

#include "gpu/peers/fifo_pair.hpp"
#include "gpu/peers/gate_keeper.hpp"
#include "gpu/peers/ring_reader.hpp"
#include "gpu/peers/route.hpp"

namespace wpl {

/// The sender's side of the tag offload to one peer. Its members need the comm lock.
///
/// It opens its gate when a matchable send comes to the proxy, if the peer has invited it to. Once
/// the gate has closed, it reads the peer's ring. It forwards the short messages that are left
/// there and starts the sends that have returned, all in the order of their tickets. A program that
/// keeps mixing starters would pay for that each time, so a short offload is followed by a pause.
class SendOffload {
 public:
  SendOffload(PortResources& port, Proxy& proxy, int peer, FifoPair& pair)
      : comm_(port.comm()),
        proxy_(proxy),
        peer_(peer),
        pair_(pair),
        gate_(port, &port.handle().peers[peer].sends, pair.arena()),
        reader_(port.job_queue(), pair.arena()) {}

  [[nodiscard]] GateKeeper& gate() noexcept { return gate_; }
  [[nodiscard]] const GateKeeper& gate() const noexcept { return gate_; }

  /// `bytes` is the length of the run's longest send. The gate stays closed unless `may_open`.
  [[nodiscard]] Route route(std::uint64_t bytes, std::uint64_t detours, bool may_open);

  [[nodiscard]] bool try_take_back() noexcept {
    gate_.close();
    return !is_offloaded_;
  }

  void on_invited() noexcept { is_invited_ = true; }

  /// True if it did anything.
  bool poll();

  [[nodiscard]] bool is_copying() const noexcept {
    return gate_.is_copying() || reader_.is_reading();
  }
  [[nodiscard]] bool is_quiet() noexcept { return gate_.is_quiet() && reader_.is_quiet(); }

 private:
  void finish();
  void forward(const RingReader::Entry& entry);

  Comm& comm_;
  Proxy& proxy_;
  const int peer_;
  const FifoPair& pair_;
  GateKeeper gate_;
  RingReader reader_;
  bool is_invited_ = false;
  bool is_offloaded_ = false;  ///< From kOpened until kClosed.
  std::uint64_t first_ticket_ = 0;
  bool has_carried_any_ = true;  ///< Some send of the last offload did not return.
  Duration pause_{};
  Clock::time_point pause_end_;
};

}  // namespace wpl
