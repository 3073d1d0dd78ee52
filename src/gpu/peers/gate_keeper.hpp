#pragma once

#include <vector>

#include "gpu/peers/urgent_copy.hpp"
#include "gpu/proxy.hpp"

namespace wpl {

/// The host's side of a gate: it opens and closes it, and collects the operations that return.
/// warpline/detail/fifo_gate.hpp has the protocol. Its members need the comm lock.
class GateKeeper final : private Completion {
 public:
  enum class State {
    kClosed,
    kOpening,
    kOpen,
    kShutting,  ///< The open flag is being cleared.
    kDraining,  ///< Operations that were admitted may still be matching.
  };

  GateKeeper(PortResources& port, on_gpu::Gate* gate, PinnedArena& arena);
  GateKeeper(const GateKeeper&) = delete;
  GateKeeper& operator=(const GateKeeper&) = delete;

  [[nodiscard]] State state() const noexcept { return state_; }
  [[nodiscard]] bool admits() const noexcept { return state_ == State::kOpen && !is_to_close_; }
  [[nodiscard]] bool is_copying() const noexcept { return state_ != State::kClosed && !admits(); }

  /// A copy that is left over from closing could close the gate again, unseen.
  [[nodiscard]] bool is_idle() noexcept { return state_ == State::kClosed && copy_.is_idle(); }

  /// How many tickets the gate had given when it last closed.
  [[nodiscard]] std::uint64_t tickets() const noexcept { return tickets_; }

  /// These need is_idle(). `detours` is how many the host has seen.
  void open_for_sends(std::uint64_t detours);
  void open_for_receives(std::uint64_t detours, std::uint64_t first_message);

  void close() noexcept { is_to_close_ = state_ != State::kClosed; }

  /// Keeps a command that has returned with a ticket, and closes the gate.
  void keep_returned(const Proxy::Taken& taken);

  /// True if the state has changed. Throws Error if the GPU has failed.
  bool poll();

  /// Treats the gate as closed, since its GPU has failed.
  void give_up() noexcept { state_ = State::kClosed; }

  /// For a gate that has closed. They are in the order of their tickets.
  [[nodiscard]] std::vector<Proxy::Taken> take_returned();

  /// Whether no copy can still touch the gate or the pinned memory.
  [[nodiscard]] bool is_quiet() noexcept { return copy_.is_idle(); }

 private:
  void open(std::uint64_t detours, on_gpu::Word cursor);
  [[nodiscard]] on_gpu::Word with_next_epoch(std::uint64_t ticket) const noexcept;
  void complete(const Error* failure) override;
  void read_counts() noexcept;

  PortResources& port_;
  on_gpu::Gate* const gate_;
  on_gpu::Word* const opening_words_;  ///< The new `detours_seen` and `cursor`, in pinned memory.
  UrgentCopy copy_;
  State state_ = State::kClosed;
  bool is_to_close_ = false;
  on_gpu::Word epoch_ = 0;
  std::uint64_t tickets_ = 0;
  std::uint64_t returns_ = 0;  ///< How many tickets have ever returned.
  std::vector<Proxy::Taken> returned_;
  std::optional<Error> failure_;
};

}  // namespace wpl
