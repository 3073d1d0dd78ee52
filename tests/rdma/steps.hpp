// What the tests of RDMA share.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "doubles/test_accelerator.hpp"
#include "doubles/test_nic.hpp"
#include "harness/checks.hpp"
#include "harness/job.hpp"

namespace suite {

/// Too long to be eager, and too short to be worth a registration of its own.
inline constexpr std::size_t kMiddling = 300 * kKiB + 3;
inline constexpr std::size_t kLong = 2 * kMiB + 3;

/// Two threads that share a context on the test NIC. Returns what they printed.
inline std::string on_test_nic(const NicFeatures& features, const std::string& settings,
                               const Body& body, Gpu gpu = Gpu::kDouble) {
  return run({.layout = Layout::kThreads,
              .gpu = gpu,
              .nic = &features,
              .transport = "verbs",
              .settings = settings,
              .may_print = settings.find("log") != std::string::npos},
             body);
}

/// Rank r is on the device rxe<r % 2>, so that its packets cross the guest's cable.
inline std::string on_soft_roce(Job job, const Body& body) {
  job.connected = false;
  job.transport = "verbs";
  return run(job, [&](Rank& self) {
    if (!is_soft_roce_guest()) {
      GTEST_SKIP() << "needs Soft-RoCE: see make test-rdma";
    }
    self.reconnect(fmt::format("nic = rxe{}; {}", self.rank() % 2, job.settings));
    body(self);
  });
}

/// Rank 0 sends its payload to rank 1's, and both check the path.
inline void pass(Rank& self, Payload& payload, const std::string& path,
                 Protocol protocol = Protocol::kAuto, Where where = {}) {
  thread_local std::uint64_t number = 0;
  ++number;
  Completion completion{};
  if (self.rank() == 0) {
    payload.fill(number);
    wpl_request* request = isend(self, payload, 1, 0, With().protocol(protocol));
    expect_ok(await(request, &completion), where);
  } else {
    expect_ok(recv(self, payload, 0, 0, nullptr, &completion), where);
    payload.expect(number, where);
  }
  if (completion.path != path) {
    where.fail(fmt::format("the path was {}, not {}", completion.path, path));
  }
  self.sync();
}

/// Each rank has a context of its own, whose settings begin with `common`, and rank 1 has others
/// after those. Returns rank 0's warnings.
inline std::string pass_between(const NicFeatures& features, const std::string& settings_1,
                                const char* path, const std::string& common = "") {
  const Job job{.layout = Layout::kThreads,
                .nic = &features,
                .transport = "tcp, verbs",
                .connected = false,
                .may_print = true};
  return run(job, [&](Rank& self) {
    self.reconnect(common + (self.rank() == 0 ? "log = warn" : settings_1));
    Payload payload(kMiddling);
    pass(self, payload, path);
  });
}

/// The counts at a moment when neither rank is at work.
inline TestNic::Counts counts(Rank& self) {
  self.sync();
  const TestNic::Counts now = TestNic::current().counts();
  self.sync();
  return now;
}

inline warpline::Region region_of(Rank& self, warpline::ConstBuffer memory,
                                  warpline::RegionOptions options = {}) {
  options.context = self.context();
  return warpline::Region(memory, options);
}

inline void expect_in(const std::string& text, const std::string& part, Where where = {}) {
  if (text.find(part) == std::string::npos) {
    where.fail(fmt::format("\"{}\" is not in \"{}\"", part, text));
  }
}

}  // namespace suite
