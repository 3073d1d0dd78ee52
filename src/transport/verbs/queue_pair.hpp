#pragma once

#include <cstdint>

#include "base/settings.hpp"
#include "transport/verbs/domain.hpp"
#include "transport/verbs/wire.hpp"

namespace wpl::verbs {

/// The contents of a wr_id. It says what a CQE is for, since little else is valid in an error CQE.
struct WrId {
  enum class Kind : std::uint8_t { kReceive, kSend, kRma };

  Kind kind;
  int peer;
  std::uint32_t value;  ///< A receive buffer's index, a send's number or an RMA QP's serial.

  [[nodiscard]] std::uint64_t pack() const noexcept {
    return std::uint64_t{value} << 32 | static_cast<std::uint64_t>(peer) << 2 |
           static_cast<std::uint64_t>(kind);
  }
  [[nodiscard]] static WrId unpack(std::uint64_t id) noexcept {
    return {static_cast<Kind>(id & 3), static_cast<int>(static_cast<std::uint32_t>(id) >> 2),
            static_cast<std::uint32_t>(id >> 32)};
  }
};

/// An RC QP. Members that are not noexcept throw Error.
class QueuePair {
 public:
  struct Shape {
    ibv_cq* cq;
    ibv_srq* srq;  ///< With an SRQ the QP carries only sends, and without one only RMA.
    std::uint32_t depth;
    std::uint32_t inline_bytes;
    std::uint32_t max_sges = 1;  ///< The most SGEs in one WR.
    ibv_pd* parent = nullptr;    ///< A parent domain to make it in.
    bool serves_atomics = false;
  };

  QueuePair(const Domain& domain, const Shape& shape);

  /// The most inline data, up to `shape.inline_bytes`, that the device grants. No query tells, so
  /// it is found by trial.
  [[nodiscard]] static std::uint32_t find_inline_bytes(const Domain& domain, Shape shape);

  [[nodiscard]] const QpAddress& address() const noexcept { return address_; }
  [[nodiscard]] ibv_qp* get() const noexcept { return qp_.get(); }
  [[nodiscard]] bool is_connected() const noexcept { return max_message_bytes_ != 0; }

  /// The most that both ends take in one WR. It is 0 before connect().
  [[nodiscard]] std::uint32_t max_message_bytes() const noexcept { return max_message_bytes_; }

  /// The pause between two calls of try_connect().
  static constexpr Duration kConnectPause = std::chrono::milliseconds(20);

  /// Takes the QP to RTS, which on RoCE can block for a second. If the peer's MAC address was not
  /// resolved in that time, it returns false, or throws once `give_up` has passed.
  [[nodiscard]] bool try_connect(const QpAddress& peer, const Settings& settings,
                                 const Deadline& give_up);

  /// Repeats try_connect() until it succeeds or throws.
  void connect(const QpAddress& peer, const Settings& settings, const Deadline& give_up);

  /// Resets the QP for another peer, and keeps its address. The QP must have carried nothing.
  void disconnect();

  /// Moves the QP to the error state, which flushes its WRs and refuses the peer's.
  void halt() noexcept;

 private:
  void prepare() const;
  void start_sending(const QpAddress& peer, const Settings& settings);
  void modify(ibv_qp_attr& attributes, int mask, const char* action) const;
  [[nodiscard]] ibv_ah_attr route_to(const QpAddress& peer, const Settings& settings) const;

  const Domain& domain_;
  const bool serves_atomics_;
  Owned<ibv_qp> qp_;
  QpAddress address_{};
  std::uint32_t max_message_bytes_ = 0;
};

}  // namespace wpl::verbs
