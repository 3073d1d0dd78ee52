#pragma once

#include <list>
#include <string>
#include <vector>

#include "core/window/relay.hpp"

namespace wpl {

/// A one-sided operation, as the caller described it.
struct AccessOrder {
  Verb verb = Verb::kPut;
  Window* window = nullptr;
  int peer = 0;
  std::uint64_t offset = 0;
  Buffer buffer;
  const wpl_layout* local_layout = nullptr;
  const wpl_layout* remote_layout = nullptr;
  std::optional<WordChange> change;
};

/// Starts this rank's one-sided operations on the fastest route that each allows, and ends them:
///
///   a region that we have mapped    the CPU or our GPU copies
///   a region that a NIC has         a mover does, and if that fails, the Relay
///   any other                       the Relay
class Accesses {
 public:
  Accesses(Parts& parts, Outbox& outbox) : parts_(parts), relay_(parts, outbox) {}

  /// How an operation is to go. Unless it is done, it must be passed to start() at once.
  struct Route {
    enum class Kind { kDone, kOnGpu, kByMover, kRelayed };

    Kind kind = Kind::kRelayed;
    Target* target = nullptr;
    const char* path = "";
    std::uint64_t bytes = 0;
    std::optional<WordUpdate> gpu_signal;
    std::unique_ptr<Claim> claim;
  };

  /// Checks the operation, and does all of it if the CPU can. If this throws, nothing was touched.
  [[nodiscard]] Route try_now(AccessOrder& order);

  /// The request may have ended, and been released, on return.
  void start(AccessOrder& order, Route route, Request& request);

  /// Ends it with `why` as soon as no copy on the GPU uses its buffer.
  void withdraw(const Request& request, const Error& why) noexcept;
  void on_peer_lost(int peer) noexcept;

  /// Withdraws the operations that involve the window. False while some have yet to end.
  [[nodiscard]] bool try_clear(Window& window, const Error& why) noexcept;

  [[nodiscard]] std::string explain(const Request& request) const;
  [[nodiscard]] std::string explain(const Target& target) const;

  // For the Relay. Either may end the operation.
  void advance(RemoteAccess& access);
  void fail(RemoteAccess& access, const Error& why) noexcept;

  [[nodiscard]] Relay& relay() noexcept { return relay_; }

 private:
  friend struct RemoteAccess;

  void plan(const AccessOrder& order, Route& route, std::uint64_t remote_base);
  void choose_for_gpu(AccessOrder& order, Route& route);
  void choose_for_network(const AccessOrder& order, Route& route);
  [[nodiscard]] Mover* mover_for(bool is_put, int peer) const noexcept;
  void start_transfer(RemoteAccess& access);
  void start_relay(RemoteAccess& access);
  [[nodiscard]] static bool may_start_change(const RemoteAccess& access) noexcept;
  void end(RemoteAccess& access) noexcept;
  [[nodiscard]] static std::string explain(const RemoteAccess& access);

  Parts& parts_;
  Relay relay_;
  std::list<RemoteAccess> in_flight_;
  std::vector<Copy> copies_;
  std::vector<Move> moves_;
};

}  // namespace wpl
