#include "bootstrap/meeting_point.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "sys/connector.hpp"
#include "sys/interfaces.hpp"
#include "sys/socket.hpp"

namespace wpl {
namespace {

using namespace std::chrono_literals;

/// The longest pauses between tries. A try on the network costs other machines something too.
constexpr Duration kLongestLocalPause = 20ms;
constexpr Duration kLongestNetworkPause = 200ms;

/// An attempt that has not connected by then is made afresh, since the kernel's own retries grow
/// far apart. It is more than the 3 s after which the kernel reports a neighbour as unreachable.
constexpr Duration kReconnectPeriod = 4s;

/// How often the root's name is looked up, which spares the name server a large job's every try.
constexpr Duration kLookupPeriod = 500ms;

/// For how long every attempt's proof may be refused before our secret is taken to be wrong. A
/// proxy with nothing behind it asks for no proof, but an earlier job that is about to leave the
/// port does.
constexpr Duration kLongestRefusal = 3s;

/// Pauses between tries that begin short, for ranks that start together, and grow.
class Backoff {
 public:
  explicit Backoff(Duration longest) : longest_(longest) {}

  /// False if the deadline has passed.
  [[nodiscard]] bool try_pause(const Deadline& deadline) {
    poll_for({}, std::min(pause_, deadline.left()));
    pause_ = std::min(pause_ * 5 / 4, longest_);
    return !deadline.passed();
  }

 private:
  Duration pause_ = 50us;
  Duration longest_;
};

/// Errors name whoever listens at a meeting point by one of these.
constexpr const char* kRank0 = "rank 0";
constexpr const char* kRelay = "the process that made the comm id";

Error hang_up_by(const char* host) {
  return {WPL_ERR_PEER_LOST, "{} hung up: it has ended, or our secret is wrong", host};
}

class LocalPoint final : public MeetingPoint {
 public:
  explicit LocalPoint(const CommId& id)
      : MeetingPoint(id.password), name_("warpline-" + id.name.hex()) {}

  Fd listen(const Deadline& /*deadline*/) override {
    Fd listener = try_listen_local(name_);
    if (!listener) {
      throw Error(WPL_ERR_INVALID, "two ranks claim to be rank 0 of this comm id");
    }
    return listener;
  }

  Fd connect(int rank, int size, const Deadline& deadline) override {
    Backoff backoff(kLongestLocalPause);
    do {
      if (Fd socket = try_connect(local_credentials(password, rank, size), deadline)) {
        return socket;
      }
    } while (backoff.try_pause(deadline));
    throw Error(WPL_ERR_TIMEOUT,
                "rank 0 did not appear within {}; it needs the same comm id, machine and network "
                "namespace",
                deadline.describe());
  }

 private:
  [[nodiscard]] Fd try_connect(const Credentials& ours, const Deadline& deadline) const {
    Fd socket = try_connect_local(name_, deadline);
    if (!socket) {
      return {};
    }
    Secret welcome;
    if (write_all(socket, bytes_of(ours), deadline) == Exchange::kClosed ||
        read_all(socket, writable_bytes_of(welcome), deadline) == Exchange::kClosed) {
      throw hang_up_by(kRank0);
    }
    const Secret expected = prove(Prover::kListener, password, ours.greeting, kLocalChallenge);
    return welcome == expected ? std::move(socket) : Fd();
  }

  std::string name_;
};

/// A TCP port. The subclasses say where it is, and what it means to be turned away there.
class NetworkPoint : public MeetingPoint {
 public:
  /// A connection is made afresh if it has no answer within `patience`. That doubles each time, so
  /// that a rank 0 which is merely slow gets to answer.
  NetworkPoint(const Secret& secret, Duration patience, const char* host = kRank0)
      : MeetingPoint(secret), host_(host), patience_(patience) {}

  // A connection from rank 0's own machine says nothing about what other machines can reach.
  void on_admitted(const Fd& socket) final {
    tune_connection(socket, kForever);
    const std::optional<Endpoint> ours = own_end_of(socket);
    const std::optional<Endpoint> theirs = far_end_of(socket);
    if (ours && theirs && ours->address != theirs->address) {
      note_working_address(*ours);
    }
  }

  Fd connect(int rank, int size, const Deadline& deadline) final {
    Backoff backoff(kLongestNetworkPause);
    do {
      if (Fd socket = try_connect({.rank = rank, .size = size}, deadline)) {
        if (const std::optional<Endpoint> ours = own_end_of(socket)) {
          note_working_address(*ours);
        }
        return socket;
      }
    } while (!(refusal_due_ && refusal_due_->passed()) && backoff.try_pause(deadline));
    if (was_proof_refused_) {
      throw Error(WPL_ERR_PEER_LOST,
                  "{} did not admit us: our secret is wrong, or another job has its port; {}",
                  host_, causes());
    }
    throw Error(WPL_ERR_TIMEOUT, "{} did not appear within {}; {}", host_, deadline.describe(),
                causes());
  }

 protected:
  /// Rank 0's addresses as they are now. If there are none, the cause has been noted.
  [[nodiscard]] virtual std::vector<Endpoint> locate() = 0;

  /// Throws if there is no point in trying again, after an attempt that failed at every address.
  virtual void check_failure(const Connector& /*connector*/) const {}

  void note_cause(std::string cause) {
    if (cause != last_cause_) {
      earlier_cause_ = std::exchange(last_cause_, std::move(cause));
    }
  }

  const char* const host_;

 private:
  [[nodiscard]] Fd try_connect(const Greeting& greeting, const Deadline& deadline) {
    const std::vector<Endpoint> endpoints = locate();
    if (endpoints.empty()) {
      refusal_due_.reset();
      return {};
    }
    Connector connector(endpoints, password, greeting, kForever);
    const Deadline no_deadline(kForever);  // It is this loop that gives up on an attempt.
    const Clock::time_point began = Clock::now();
    for (std::vector<pollfd> fds;; fds.clear()) {
      if (Fd socket = connector.advance(no_deadline)) {
        return socket;
      }
      if (connector.has_failed() || deadline.passed() || has_moved_from(endpoints) ||
          Clock::now() - began > (connector.is_connected() ? patience_ : kReconnectPeriod)) {
        break;
      }
      const Duration longest = connector.watch(fds, no_deadline);
      poll_for(fds, std::min({longest, kLookupPeriod, deadline.left()}));
    }
    if (connector.is_connected()) {
      patience_ = std::min(2 * patience_, kForever);
    }
    was_proof_refused_ |= connector.was_proof_refused();
    if (!connector.was_proof_refused()) {
      refusal_due_.reset();
    } else if (!refusal_due_) {
      refusal_due_.emplace(kLongestRefusal);
    }
    note_cause(connector.explain());
    if (connector.has_failed()) {
      check_failure(connector);
    }
    return {};
  }

  /// A name server may give the same addresses in another order each time.
  [[nodiscard]] bool has_moved_from(const std::vector<Endpoint>& endpoints) {
    const std::vector<Endpoint> now = locate();
    return !now.empty() && !std::ranges::is_permutation(now, endpoints);
  }

  /// The deadline may have cut the last attempt short, and then the cause before it says more.
  [[nodiscard]] std::string causes() const {
    return earlier_cause_.empty()
               ? last_cause_
               : fmt::format("{} (before that, {})", last_cause_, earlier_cause_);
  }

  Duration patience_;
  std::string last_cause_;
  std::string earlier_cause_;
  bool was_proof_refused_ = false;
  std::optional<Deadline> refusal_due_;  ///< Set while every attempt has its proof refused.
};

/// The addresses in a network id. Its maker has listened there since it made the id, and it answers
/// only when it joins the comm, which may be much later.
class IdPoint final : public NetworkPoint {
 public:
  IdPoint(const CommId& id, Fd listener, const char* host)
      : NetworkPoint(id.password, kForever, host),
        endpoints_(order_for_connecting(id.endpoints, own_endpoints({}, 0))),
        listener_(std::move(listener)) {
    if (endpoints_.empty()) {  // Rank 0 is on this machine.
      endpoints_ = id.endpoints;
    }
  }

  Fd listen(const Deadline& /*deadline*/) override { return std::move(listener_); }

 private:
  std::vector<Endpoint> locate() override { return endpoints_; }

  void check_failure(const Connector& connector) const override {
    if (connector.was_hung_up_on()) {
      throw hang_up_by(host_);
    }
    if (connector.was_turned_away()) {
      throw Error(WPL_ERR_PEER_LOST,
                  "{} no longer listens, or a firewall refuses us ({}); see WARPLINE_PORT_RANGE",
                  host_, connector.explain());
    }
  }

  std::vector<Endpoint> endpoints_;
  Fd listener_;
};

/// A host and port that the user has named. Rank 0, its name and any proxy before it may all be
/// late. One comm after another can use the port: no rank finishes one before its listener is
/// closed.
class RootPoint final : public NetworkPoint {
 public:
  RootPoint(HostAndPort root, const Secret& secret)
      : NetworkPoint(secret, kReconnectPeriod), root_(std::move(root)) {}

  Fd listen(const Deadline& deadline) override {
    const std::optional<Endpoint> loopback = loopback_if_meant();
    Backoff backoff(kLongestNetworkPause);
    do {
      if (Fd listener = try_listen_tcp(root_.port, loopback ? &*loopback : nullptr)) {
        return listener;
      }
    } while (backoff.try_pause(deadline));
    throw Error(WPL_ERR_TIMEOUT,
                "cannot listen on port {} of WARPLINE_ROOT: it was still in use after {}",
                root_.port, deadline.describe());
  }

  std::string explain_absence() override { return locate().empty() ? "; " + lookup_failure_ : ""; }

 private:
  /// Rank 0 otherwise listens on every address, and so need not wait for its own name to resolve. A
  /// machine's name often resolves to loopback on that machine alone.
  [[nodiscard]] std::optional<Endpoint> loopback_if_meant() {
    if (normalise(root_.host).starts_with("localhost")) {
      const Endpoint first = locate().empty() ? Endpoint::loopback(root_.port) : found_.front();
      return first.is_loopback() ? std::optional(first) : std::nullopt;
    }
    const std::optional<Endpoint> literal =
        Endpoint::from_text(fmt::format("{}:{}", root_.host, root_.port));
    return literal && literal->is_loopback() ? literal : std::nullopt;
  }

  std::vector<Endpoint> locate() override {
    if (next_lookup_.passed()) {
      try {
        found_ = root_.resolve();
      } catch (const Error& error) {
        found_.clear();
        lookup_failure_ = fmt::format("for WARPLINE_ROOT, {}", error.what());
        note_cause(lookup_failure_);
      }
      next_lookup_ = Deadline(kLookupPeriod);
    }
    return found_;
  }

  HostAndPort root_;
  std::vector<Endpoint> found_;
  std::string lookup_failure_;
  Deadline next_lookup_{Duration::zero()};
};

}  // namespace

std::unique_ptr<MeetingPoint> meeting_point_of(const CommId& id, Fd listener) {
  if (id.endpoints.empty()) {
    return std::make_unique<LocalPoint>(id);
  }
  return std::make_unique<IdPoint>(id, std::move(listener), kRank0);
}

std::unique_ptr<MeetingPoint> meeting_point_of_relay(const CommId& relay) {
  return std::make_unique<IdPoint>(relay, Fd(), kRelay);
}

std::unique_ptr<MeetingPoint> meeting_point_at(HostAndPort root, const Secret& password) {
  return std::make_unique<RootPoint>(std::move(root), password);
}

}  // namespace wpl
