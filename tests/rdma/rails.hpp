// What the tests of several ports share.
#pragma once

#include <deque>
#include <vector>

#include "rdma/steps.hpp"

namespace suite {

/// Each rank has a context of its own, on the devices that `nics` names for it.
inline std::string on_devices(const NicFeatures& features, const std::vector<std::string>& nics,
                              const std::string& settings, const Body& body, Gpu gpu = Gpu::kNone) {
  return run({.ranks = static_cast<int>(nics.size()),
              .layout = Layout::kThreads,
              .gpu = gpu,
              .nic = &features,
              .transport = "tcp, verbs",
              .connected = false,
              .may_print = settings.find("log") != std::string::npos},
             [&](Rank& self) {
               self.reconnect(fmt::format("nic = {}; {}", nics.at(self.rank()), settings));
               body(self);
             });
}

/// Two ranks have the devices 0 and 1, and 2 and 3. The even ones are one network, and the odd
/// ones another.
inline constexpr NicFeatures kTwoRails{.device_count = 4, .devices = {{{0}, {1}, {0}, {1}}}};
inline std::vector<std::string> two_ports_each() { return {"test_nic[01]", "test_nic[23]"}; }

/// The bytes that the reads and writes on one of kTwoRails have moved.
inline std::uint64_t bytes_on_rail(const TestNic::Counts& counts, std::size_t rail) {
  return counts.transferred_bytes.at(rail)[0] + counts.transferred_bytes.at(rail + 2)[0];
}

/// Passes long messages until `has_settled` holds for the counts before and after one. A path's QP
/// may be ready later than the others.
template <class Test>
void pass_until(Rank& self, Payload& payload, const std::string& path, Test has_settled) {
  for (bool is_done = false; !is_done && !testing::Test::HasFailure();) {
    const TestNic::Counts before = counts(self);
    pass(self, payload, path);
    is_done = has_settled(before, counts(self));
  }
}

/// Passes long messages until one is spread over both of kTwoRails.
inline void await_both_rails(Rank& self, Payload& payload, const std::string& path) {
  pass_until(self, payload, path, [](const TestNic::Counts& before, const TestNic::Counts& after) {
    return bytes_on_rail(after, 0) != bytes_on_rail(before, 0) &&
           bytes_on_rail(after, 1) != bytes_on_rail(before, 1);
  });
}

/// Both ranks send `count` messages of all sizes on one tag, and check that each arrives once and
/// in order. Rank 0 calls `meanwhile` with each message's number, while earlier ones are in flight.
template <class Meanwhile>
void exchange_in_order(Rank& self, std::uint64_t count, Meanwhile meanwhile) {
  constexpr std::array<std::size_t, 8> kSizes{8, 100, 8, 5000, 30 * kKiB, 8, kMiddling, 200};
  constexpr std::uint64_t kWindow = 16;
  for (std::uint64_t first = 0; first < count; first += kWindow) {
    std::deque<Payload> ins;
    std::deque<Payload> outs;
    std::vector<Request> requests;
    for (std::uint64_t number = first; number < first + kWindow; ++number) {
      const std::size_t bytes = kSizes[number % kSizes.size()];
      requests.push_back(self.comm().irecv(ins.emplace_back(bytes), self.peer(), 9));
      requests.push_back(
          self.comm().isend(outs.emplace_back(Payload::of(number, bytes)), self.peer(), 9));
      if (self.rank() == 0) {
        meanwhile(number);
      }
    }
    warpline::wait_all(requests);
    for (std::uint64_t number = first; const Payload& in : ins) {
      in.expect(number++);
    }
  }
  // A message that was repeated would be taken for this one.
  self.comm().send(Payload::of(count, 24), self.peer(), 9);
  expect_arrival(self, self.peer(), 9, count, 24);
}

}  // namespace suite
