// The two ways into a link's gate.
#pragma once

#include "sys/gate.hpp"

namespace wpl::ofi {

/// For whoever holds the comm. It takes no lock while there is no Visit.
class Turn {
 public:
  /// Gives the turn up for a while, as for calling the link's listener, who may call the link.
  class Pause {
   public:
    explicit Pause(Turn& turn) noexcept : turn_(turn) { turn_.leave(); }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() { turn_.enter(); }

   private:
    Turn& turn_;
  };

  explicit Turn(Gate& gate) noexcept : gate_(gate) { enter(); }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { leave(); }

 private:
  void enter() noexcept {
    has_slipped_in_ = gate_.try_slip_in();
    if (!has_slipped_in_) [[unlikely]] {
      gate_.lock();
    }
  }
  void leave() noexcept { has_slipped_in_ ? gate_.slip_out() : gate_.unlock(); }

  Gate& gate_;
  bool has_slipped_in_ = false;
};

/// For any thread that is outside. It costs a system call.
class Visit {
 public:
  explicit Visit(Gate& gate) noexcept : gate_(gate) { enter(gate_); }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() { leave(gate_); }

  static void enter(Gate& gate) noexcept {
    gate.admit_guest();
    gate.lock();
  }
  static void leave(Gate& gate) noexcept {
    gate.unlock();
    gate.dismiss_guest();
  }

 private:
  Gate& gate_;
};

}  // namespace wpl::ofi
