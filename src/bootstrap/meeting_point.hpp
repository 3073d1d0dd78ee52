#pragma once

#include <memory>
#include <string>

#include "bootstrap/bootstrap.hpp"

namespace wpl {

/// Where rank 0 listens for the other ranks of a new comm, and how they get there. Both sides try
/// again until the deadline after anything that may pass, and then throw with the last cause.
class MeetingPoint {
 public:
  explicit MeetingPoint(const Secret& secret) : password(secret) {}
  virtual ~MeetingPoint() = default;

  /// Rank 0 calls this once.
  [[nodiscard]] virtual Fd listen(const Deadline& deadline) = 0;

  virtual void on_admitted(const Fd& /*socket*/) {}

  /// What rank 0 can add to an error about missing ranks: nothing, or a text that begins with "; ".
  [[nodiscard]] virtual std::string explain_absence() { return {}; }

  /// Returns another rank's connection to rank 0, on which both have proved the password.
  [[nodiscard]] virtual Fd connect(int rank, int size, const Deadline& deadline) = 0;

  const Secret password;
};

/// The place that an id names. If the id has endpoints, rank 0 gives its listener.
[[nodiscard]] std::unique_ptr<MeetingPoint> meeting_point_of(const CommId& id, Fd listener);

/// The place where a relay listens instead of rank 0. Every rank connects to it.
[[nodiscard]] std::unique_ptr<MeetingPoint> meeting_point_of_relay(const CommId& relay);

/// The place that WARPLINE_ROOT names.
[[nodiscard]] std::unique_ptr<MeetingPoint> meeting_point_at(HostAndPort root,
                                                             const Secret& password);

}  // namespace wpl
