#pragma once

#include <deque>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "registrations.hpp"
#include "step.hpp"

namespace mp {

/// What an operation is to do.
struct Work {
  wpl_verb verb = WPL_VERB_SEND;
  int peer = 0;
  uint32_t key = 0;
  wpl_piece buffer{};
  std::vector<wpl_piece> pieces{};  ///< In place of the buffer.
  std::vector<char> inlined{};      ///< Likewise.
  wpl_window* window = nullptr;
  uint64_t offset = 0;
  mp_send_info_t choice{};  ///< As the GPU addresses it.
};

/// An operation has failed.
struct Failure {
  std::string cause;
};

/// A send queue and a receive queue for each peer, which keep the order of a reliable connection.
/// The GPU starts an operation by ringing its bell, and waits for one by watching a count of the
/// queue's operations that have ended. So a request is only a queue and a number.
class Queues {
 public:
  static constexpr size_t kMostPeers = 32768;

  /// For the GPU's sends that have not started, and its waits that have not been signalled.
  static constexpr size_t kBells = 16384;

  [[nodiscard]] static size_t bytes_to_share(size_t peers);

  /// `shared` is so many zeroed bytes, which the GPU can reach if there is one.
  Queues(wpl_comm* comm, wpl_queue* completions, std::span<const int> peers, void* shared,
         const Registrations& registrations);

  /// One that is only prepared is for arm().
  [[nodiscard]] mp_request_t add(Work work, bool is_prepared);

  /// Takes back the latest request, which is only prepared.
  void retract(mp_request_t request);

  /// Makes the GPU's steps for all of the orders, or refuses all.
  [[nodiscard]] std::vector<Step> arm(std::span<const Order> orders,
                                      const warpline::device::Port* port);

  /// Starts what is due and takes completions. Returns whether there was any. Throws Failure.
  bool advance();

  /// Throws Failure if a wait on the GPU has failed.
  void check_port() const;

  /// A word of `shared` that must come to a value.
  struct Awaited {
    const uint64_t* word;
    uint64_t value;

    [[nodiscard]] bool has_come() const;
  };

  /// The request's end, and then the signal of each of the GPU's waits for it, until all have come.
  [[nodiscard]] std::optional<Awaited> next_awaited(mp_request_t request);

  /// Refuses a request that cannot end unless the application posts something.
  void check_can_end(mp_request_t request);

  /// For each peer, the last request that uses the window and has not ended.
  [[nodiscard]] std::vector<mp_request_t> users_of(const wpl_window* window) const;

  [[nodiscard]] int peer_of(mp_request_t request) const;
  [[nodiscard]] bool is_receive(mp_request_t request) const;

  /// Its name, and what it is waiting for.
  [[nodiscard]] std::string describe(mp_request_t request) const;

 private:
  enum class Stage { kPrepared, kArmed, kDue, kStarted, kEnded };

  struct Ticket {
    detail::Bell* bell = nullptr;
    uint64_t number = 0;

    [[nodiscard]] Awaited awaited() const { return {&bell->ticket, number}; }
  };

  struct Queue;
  struct Operation {
    Work work;
    Stage stage;
    Queue* queue;
    Ticket ticket{};
  };

  struct Queue {
    int peer;
    bool receives;
    uint64_t* ended;
    std::deque<Operation> operations{};  ///< The first has the number `*ended + 1`.
    size_t started = 0;                  ///< Of those.
    uint64_t posted = 0;                 ///< None up to this number is only prepared.
  };

  struct Place {
    size_t queue;
    uint64_t number;
  };

  [[nodiscard]] static mp_request_t handle_of(Place place);
  [[nodiscard]] Place place_of(mp_request_t request) const;
  [[nodiscard]] Awaited end_of(mp_request_t request) const;

  /// Null if it has ended.
  [[nodiscard]] const Operation* find(mp_request_t request) const;
  [[nodiscard]] bool is_prepared(mp_request_t request) const;

  void check_orders(std::span<const Order> orders);
  void reserve_bells(size_t count);
  [[nodiscard]] Ticket take_ticket();
  [[nodiscard]] mlx5::send_desc_t arm_send(mp_request_t request);
  [[nodiscard]] mlx5::wait_desc_t arm_wait(mp_request_t request,
                                           const warpline::device::Port* port);

  bool start_due(Queue& queue);
  void answer_bell(Operation& operation);
  void start(Operation& operation);
  bool take_completions();

  wpl_comm* const comm_;
  wpl_queue* const completions_;
  const Registrations& registrations_;
  std::vector<Queue> queues_;
  std::unordered_map<int, size_t> send_queue_of_;  ///< The peer's receive queue is the next.
  std::deque<detail::Bell*> free_bells_;
  std::unordered_multimap<mp_request_t, Ticket> signals_;
  uint64_t last_ticket_ = 0;
};

}  // namespace mp
