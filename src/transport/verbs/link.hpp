#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "transport/connection_life_cycle.hpp"
#include "transport/nic.hpp"
#include "transport/verbs/connection.hpp"
#include "transport/verbs/domains.hpp"

namespace wpl::verbs {

/// Frames as sends on one RC QP for each peer, made at first use. Each port that has a path has
/// one SRQ and one CQ for all its peers.
///
/// Only the comm's thread polls the CQs, and it sends on an open connection without a lock. The
/// async task sets connections up and hears of their end. It records each change under `mutex_`,
/// puts the connection in `changed_`, and sets `has_changes_`. Until the comm's thread has taken
/// the changes, its sends take the lock, so that they do not go to a QP that is known to have
/// failed.
class VerbsLink final : public NicLink,
                        private NicLifeCycle<Connection>,
                        private Domain::Subscriber,
                        private RmaDriver {
 public:
  VerbsLink(Domains& domains, RegistrationCache& mr_cache, const Settings& settings, int rank,
            int size, AsyncTaskRunner& async_tasks, Link::Listener& listener);
  ~VerbsLink() override;

  [[nodiscard]] std::string fabric() const override;
  [[nodiscard]] std::vector<PortInfo> ports() const override;
  [[nodiscard]] std::unique_ptr<PortProbe> make_probe(Duration patience) override;
  void set_paths(const std::vector<PortPairs>& by_rank, std::size_t most_ports) override;
  void start(NetworkPort port, std::vector<NetworkAddress> addresses,
             const std::vector<bool>& served) override;
  [[nodiscard]] std::vector<std::unique_ptr<Mover>> make_movers() override;

  [[nodiscard]] bool try_send(int peer, std::uint8_t kind, std::uint64_t word,
                              const std::byte* payload, std::uint32_t bytes) noexcept override;
  [[nodiscard]] bool try_stream(int peer, std::uint8_t kind, std::uint64_t word,
                                const std::byte* payload, std::uint32_t bytes) noexcept override;
  void contact(int peer) override;
  [[nodiscard]] bool is_connected(int peer) const noexcept override;
  bool poll() override;
  void set_armed(bool armed) noexcept override;
  [[nodiscard]] int fd() const noexcept override { return epoll_.get(); }
  void disconnect(int peer) noexcept override;
  std::optional<Error> close(std::string_view why, Leaving leaving) noexcept override;

 private:
  static constexpr int kPollBatch = 16;

  /// Whether a send can skip the lock. A pending change may be that the connection has ended.
  [[nodiscard]] bool is_surely_open(const Connection* to) const noexcept {
    return to != nullptr && to->frames.open_qp != nullptr &&
           !has_changes_.load(std::memory_order_relaxed);
  }
  [[nodiscard]] bool try_send_buffered(int peer, const SendHeader& header,
                                       std::span<const std::byte> payload) noexcept;
  [[nodiscard]] bool on_post_refused(Connection& to, int code) noexcept;
  void open_queues(std::size_t port, int paths);

  int poll_cqs();
  void drain_cqs();
  void on_cqes(Queues& queues, const ibv_wc* cqes, int count);
  void on_receive(Queues& queues, const ibv_wc& cqe, std::uint32_t buffer);
  void on_other_cqe(const Domain& domain, const ibv_wc& cqe, WrId id);
  [[nodiscard]] Connection* identify(const Domain& domain, const ibv_wc& cqe, std::uint32_t rank);
  [[nodiscard]] bool try_deliver(Connection& from, Connection::Received received);
  [[nodiscard]] bool try_deliver_part(Connection& from, const SendHeader& header,
                                      std::span<const std::byte> payload);
  bool deliver_backlog();
  bool poll_slow_path();
  void take_changes();
  void take_changes(Connection& connection, std::unique_lock<std::mutex>& lock);
  void reopen(Connection& connection, std::unique_lock<std::mutex>& lock);
  void reopen_all();
  void report_loss(Connection& lost);
  bool progress_while_lingering() override;

  [[nodiscard]] PortSet ports_for(int peer) const noexcept override;
  void bind_memory(const Registration& memory, PortSet ports) override;
  [[nodiscard]] std::uint32_t current_epoch(int peer) override;
  void end_epoch(int peer, std::uint32_t epoch) noexcept override;
  void write_key(const Registration& memory, std::uint32_t epoch, std::byte* key) override;
  [[nodiscard]] Key read_key(int peer, const std::byte* key) const noexcept override;
  void start_transfer(NicTransfer& transfer) override;
  void stop_transfer(NicTransfer& transfer) noexcept override;

  // The caller holds the lock.
  /// Like or_fail(), and then tells the comm's thread of whatever it must act on.
  template <class Work>
  void update(Connection& with, Work work) noexcept {
    or_fail(with, work);
    announce_news(with);
  }
  void announce_news(Connection& connection) noexcept;
  void on_frames_failed(Connection& with, const Domain& domain, const ibv_wc& cqe) noexcept;
  void take_connected_qps();
  void refuse_malformed(Connection& from) noexcept;
  void announce(Connection& connection) noexcept;
  void reset_rma(Connection& with) noexcept;
  void on_control(Connection& from, const ControlMessage& message) override {
    from.on_control(message);
  }
  void on_failed(Connection& failed) noexcept override { announce(failed); }
  [[nodiscard]] std::unique_ptr<Connection> make_connection(int peer) override;
  [[nodiscard]] bool awaits_delivery(Connection& to) override;
  [[nodiscard]] bool has_lost_frames(const Connection& to) const override;
  void on_readable(std::uint32_t peer) override;

  Duration run(bool events, std::vector<pollfd>& fds) override;
  void on_event(const Domain::Event& event) override;

  Domains& domains_;
  const std::vector<std::size_t> nearest_;
  RegistrationCache& mr_cache_;

  // These do not change once the link has started.
  std::vector<PortPairs> paths_;  ///< The index is a rank.
  std::size_t key_bytes_ = 0;
  std::array<std::unique_ptr<Queues>, kMostPorts> queues_;  ///< The index is a port's.
  std::vector<Queues*> polled_;                             ///< These are the ones that exist.

  QpConnector connector_{settings_, async_tasks_};  ///< The QPs that it holds go before the queues.
  Bell change_bell_;
  Fd epoll_ = make_epoll({change_bell_.fd()});
  std::atomic<bool> has_changes_{false};
  CacheWatch cache_watch_{mr_cache_, async_tasks_};

  mutable std::mutex mutex_;
  /// Those that are ready, have moved or have failed since the comm's thread last looked.
  std::vector<Connection*> changed_;
  /// Transfers whose Completion has yet to be told.
  TransferList ended_;
  bool bell_is_ringing_ = false;

  // Only the comm's thread uses these.
  /// By rank: a copy of `connections_` that needs no lock, and may lag.
  std::vector<Connection*> known_;
  std::vector<Connection*> with_backlog_;
  bool armed_ = false;
  bool is_resending_ = false;  ///< Some connection may be FrameQp::is_resending().
};

}  // namespace wpl::verbs
