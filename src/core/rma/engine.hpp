#pragma once

#include <list>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/rma/choice.hpp"
#include "core/rma/soft_origin.hpp"

namespace wpl {

/// Owns a comm's windows, and starts and ends the one-sided operations that this rank originates.
class RmaEngine final : private SoftRmaOrigin::Listener {
 public:
  RmaEngine(CommState& state, Outbox& outbox) : state_(state), soft_origin_(state, outbox, *this) {}

  Window& add(std::unique_ptr<Window> window);

  [[nodiscard]] bool has_windows() const noexcept { return !windows_.empty(); }

  /// Withdraws the operations that involve the window, and destroys it if they have all ended.
  [[nodiscard]] bool try_remove(Window& window) noexcept;

  /// Chooses the route, and does what the CPU can do at once. Unless that was all, start() must
  /// come next. If this throws, nothing was touched.
  [[nodiscard]] RmaRoute try_now(RmaParams& params);

  [[nodiscard]] PathQuery query_path(const RmaParams& params);

  /// The request may have ended, and been released, on return.
  void start(RmaParams& params, RmaRoute route, Request& request);

  /// Ends the request with `why` as soon as no copy on the GPU uses its buffer.
  void withdraw(const Request& request, const Error& why) noexcept;
  void on_peer_lost(int peer) noexcept;

  [[nodiscard]] std::string explain(const Request& request) const;
  [[nodiscard]] std::string explain(const Target& target) const;

  [[nodiscard]] SoftRmaOrigin& soft_origin() noexcept { return soft_origin_; }

 private:
  friend struct RmaOp;

  void advance(RmaOp& op) override;
  void fail(RmaOp& op, const Error& why) noexcept override;
  void start_rdma(RmaOp& op);
  void start_software(RmaOp& op);
  [[nodiscard]] static bool may_start_atomic(const RmaOp& op) noexcept;
  void end(RmaOp& op) noexcept;
  [[nodiscard]] static std::string explain(const RmaOp& op);

  CommState& state_;
  const Error window_destroyed_{WPL_ERR_CANCELLED, "its window was destroyed"};
  std::unordered_map<const Window*, std::unique_ptr<Window>> windows_;
  SoftRmaOrigin soft_origin_;
  std::list<RmaOp> in_flight_;
  std::vector<Copy> copies_;
  std::vector<Move> moves_;
};

}  // namespace wpl
