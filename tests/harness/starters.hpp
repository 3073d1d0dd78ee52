// The ways to start an operation. The matrix runs once for each row.
#pragma once

#include <array>
#include <functional>
#include <memory>

#include "harness/checks.hpp"

namespace suite {

/// Waits for the operation that a starter began. Call it exactly once.
using Finish = std::function<Completion()>;

struct Starter {
  const char* name;
  bool posts_at_once;  ///< False if the library hears of an operation only from its Finish.
  Finish (*send)(Rank& self, const Payload& payload, int dest, Tag tag, Protocol protocol);
  Finish (*recv)(Rank& self, Payload& payload, int source, Tag tag);
};

namespace starters {

inline Finish through_request(wpl_request* request) {
  return [request]() mutable {
    Completion completion{};
    expect_ok(await(request, &completion));
    return completion;
  };
}

inline Finish through_queue(const std::function<void(warpline::Queue&)>& start) {
  auto queue = std::make_shared<warpline::Queue>();
  start(*queue);
  return [queue] {
    std::array<Completion, 1> completion{};
    queue->wait(completion);
    return completion[0];
  };
}

inline constexpr Starter kRequest{
    "request", true,
    [](Rank& self, const Payload& payload, int dest, Tag tag, Protocol protocol) {
      return through_request(isend(self, payload, dest, tag, With().protocol(protocol)));
    },
    [](Rank& self, Payload& payload, int source, Tag tag) {
      return through_request(irecv(self, payload, source, tag));
    }};

inline constexpr Starter kQueue{
    "queue", true,
    [](Rank& self, const Payload& payload, int dest, Tag tag, Protocol protocol) {
      return through_queue([&](warpline::Queue& queue) {
        self.comm().isend(payload, dest, tag, queue, nullptr, {.protocol = protocol});
      });
    },
    [](Rank& self, Payload& payload, int source, Tag tag) {
      return through_queue(
          [&](warpline::Queue& queue) { self.comm().irecv(payload, source, tag, queue, nullptr); });
    }};

inline constexpr Starter kBlocking{
    "blocking", false,
    [](Rank& self, const Payload& payload, int dest, Tag tag, Protocol protocol) -> Finish {
      return [=, &self, &payload] {
        self.comm().send(payload, dest, tag, {.protocol = protocol});
        return Completion{};
      };
    },
    [](Rank& self, Payload& payload, int source, Tag tag) -> Finish {
      return [=, &self, &payload] { return self.comm().recv(payload, source, tag); };
    }};

}  // namespace starters

inline constexpr std::array kStarters{starters::kRequest, starters::kQueue, starters::kBlocking};

}  // namespace suite
