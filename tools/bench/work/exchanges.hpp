// The measured loops of the latency and bandwidth tests.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "bench/work/plan.hpp"
#include "bench/work/team.hpp"

namespace warpline::bench {

/// Numbers a pair's messages, and handles each before it is sent and after it has arrived.
template <class Arena, Handling kHandling>
class Payloads {
 public:
  static constexpr bool kHandled = kHandling != Handling::kUntouched;

  Payloads(Arena& arena, int pair) : arena_(arena), number_(first_number_of(pair)) {}

  [[nodiscard]] std::byte* memory() const { return arena_.data(); }

  void prepare([[maybe_unused]] std::byte* data, [[maybe_unused]] std::size_t bytes) {
    if constexpr (kHandling == Handling::kTouched) {
      arena_.produce({data, bytes}, ++number_);
    } else if constexpr (kHandling == Handling::kValidated) {
      arena_.write({data, bytes}, ++number_);
    }
  }

  void accept([[maybe_unused]] const std::byte* data, [[maybe_unused]] std::size_t bytes) {
    if constexpr (kHandling == Handling::kTouched) {
      arena_.consume({data, bytes}, ++number_);
    } else if constexpr (kHandling == Handling::kValidated) {
      arena_.check({data, bytes}, ++number_);
    }
  }

 private:
  Arena& arena_;
  std::uint64_t number_;
};

/// A step is a round trip of blocking calls.
template <Messenger M, class P>
class PingPong {
 public:
  PingPong(const Team<M>& team, P& payloads, std::size_t bytes)
      : messenger_(team.messenger()),
        payloads_(payloads),
        partner_(team.partner()),
        leads_(team.leads()),
        bytes_(bytes),
        outbox_(payloads.memory()),
        inbox_(outbox_ + inbox_offset(bytes)) {}

  [[nodiscard]] std::size_t window() const { return 1; }
  [[nodiscard]] std::size_t messages_per_step() const { return 2; }

  void step() {
    if (leads_) {
      send();
      receive();
    } else {
      receive();
      send();
    }
  }

 private:
  void send() {
    payloads_.prepare(outbox_, bytes_);
    messenger_.send(outbox_, bytes_, partner_, kDataTag);
  }

  void receive() {
    messenger_.recv(inbox_, bytes_, partner_, kDataTag);
    payloads_.accept(inbox_, bytes_);
  }

  M& messenger_;
  P& payloads_;
  int partner_;
  bool leads_;
  std::size_t bytes_;
  std::byte* outbox_;
  std::byte* inbox_;
};

/// A step is a window of non-blocking messages from the leader, and an empty reply.
template <Messenger M, class P>
class Stream {
 public:
  Stream(const Team<M>& team, P& payloads, const Plan& plan, std::size_t bytes)
      : messenger_(team.messenger()),
        payloads_(payloads),
        partner_(team.partner()),
        leads_(team.leads()),
        bytes_(bytes),
        window_(window_for(plan, bytes)),
        stride_(stride_for(plan, bytes)),
        memory_(payloads.memory()) {}

  [[nodiscard]] std::size_t window() const { return window_; }
  [[nodiscard]] std::size_t messages_per_step() const { return window_; }

  void step() {
    if (leads_) {
      send_window();
      messenger_.hear(nullptr, 0, partner_, kReplyTag);
    } else {
      receive_window();
      messenger_.tell(nullptr, 0, partner_, kReplyTag);
    }
  }

 private:
  [[nodiscard]] std::byte* buffer(std::size_t slot) const {
    return P::kHandled ? memory_ + slot * stride_ : memory_;
  }

  void send_window() {
    for (std::size_t slot = 0; slot < window_; ++slot) {
      payloads_.prepare(buffer(slot), bytes_);
      messenger_.isend(buffer(slot), bytes_, partner_, kDataTag, &requests_[slot]);
    }
    messenger_.wait_all(requests_.data(), window_);
  }

  void receive_window() {
    for (std::size_t slot = 0; slot < window_; ++slot) {
      messenger_.irecv(buffer(slot), bytes_, partner_, kDataTag, &requests_[slot]);
    }
    if constexpr (P::kHandled) {
      // Each message is read as it lands, while the next ones travel.
      for (std::size_t slot = 0; slot < window_; ++slot) {
        messenger_.wait(&requests_[slot]);
        payloads_.accept(buffer(slot), bytes_);
      }
    } else {
      messenger_.wait_all(requests_.data(), window_);
    }
  }

  M& messenger_;
  P& payloads_;
  int partner_;
  bool leads_;
  std::size_t bytes_;
  std::size_t window_;
  std::size_t stride_;
  std::byte* memory_;
  std::array<typename M::Request, kFullWindow> requests_{};
};

}  // namespace warpline::bench
