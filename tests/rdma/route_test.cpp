// How the verbs link finds the way to a peer, on the test NIC.
#include "rdma/steps.hpp"

namespace suite {
namespace {

void miss_routes(Rank& self, std::size_t count, bool held = false) {
  self.sync();
  if (self.rank() == 0) {
    TestNic::current().miss_routes(count, held);
  }
  self.sync();
}

TEST(VerbsRoute, IsLookedForAgainAfterATimeout) {
  on_test_nic({}, "", [](Rank& self) {
    miss_routes(self, 9);
    Payload payload(kLong);
    pass(self, payload, "verbs/get");
    EXPECT_EQ(counts(self).route_timeouts, 9);
  });
}

TEST(VerbsRoute, OneThatBlocksHoldsUpNoOtherConnection) {
  run({.ranks = 3, .layout = Layout::kThreads, .nic = plain_nic(), .transport = "verbs"},
      [](Rank& self) {
        constexpr std::size_t kPairsOfAConnection = 4;
        miss_routes(self, kPairsOfAConnection, true);
        const Payload late = Payload::of(1, 8);
        wpl_request* request = self.rank() == 0 ? isend(self, late, 1, 7) : nullptr;
        sleep_until([] { return TestNic::current().counts().held_routes == kPairsOfAConnection; });
        self.sync();
        for (const int other : {0, 1}) {
          if (self.rank() == 2 || self.rank() == other) {
            expect_usable(self.comm(), self.rank() == 2 ? other : 2);
          }
        }
        EXPECT_EQ(counts(self).held_routes, kPairsOfAConnection);
        miss_routes(self, 0);
        if (self.rank() == 0) {
          expect_ok(await(request));
        } else if (self.rank() == 1) {
          expect_arrival(self, 0, 7, 1, 8);
        }
      });
}

TEST(VerbsRoute, IsGivenUpAfterTheStartTimeout) {
  on_test_nic({}, "start_timeout = 1s", [](Rank& self) {
    miss_routes(self, SIZE_MAX);
    // Each rank hears it from its own NIC or from its peer, whichever is first.
    const wpl_status status = send(self, Payload(8), self.peer(), 0);
    EXPECT_TRUE(status == WPL_ERR_DEVICE || status == WPL_ERR_PEER_LOST) << status;
    expect_in(wpl_last_error(), "cannot find a route to ::ffff:192.0.2.1 within 1 s");
  });
}

/// Each rank has a context of its own, and rank 1 has other settings. Returns rank 0's warnings.
std::string pass_between(const NicFeatures& features, const std::string& settings_1,
                         const char* path) {
  const Job job{.layout = Layout::kThreads,
                .nic = &features,
                .transport = "tcp, verbs",
                .connected = false,
                .may_print = true};
  return run(job, [&](Rank& self) {
    self.reconnect("network_timeout = 1s; " + (self.rank() == 0 ? "log = warn" : settings_1));
    Payload payload(kMiddling);
    pass(self, payload, path);
  });
}

TEST(VerbsRoute, LiesInAPartitionOfWhichThePortIsAFullMember) {
  const NicFeatures features{.infiniband = true, .pkeys = {0x7fff, 0x8001, 0x8002}};
  EXPECT_EQ(pass_between(features, "", "verbs/stream"), "");
  expect_in(pass_between(features, "pkey = 0x8002", "tcp/stream"),
            "rank 0 is on InfiniBand partition 0x8001 and rank 1 on InfiniBand partition 0x8002");
}

TEST(VerbsRoute, HasTheServiceLevelThatIsSet) {
  on_test_nic({.infiniband = true}, "service_level = 5", [](Rank& self) {
    Payload payload(kLong);
    pass(self, payload, "verbs/get");
    EXPECT_EQ(counts(self).service_levels, 1U << 5);
  });
}

TEST(VerbsRoute, CrossesAnInfinibandRouterByTheFloatingLid) {
  EXPECT_EQ(pass_between({.infiniband = true, .routers = true}, "gid_index = 2", "verbs/stream"),
            "");
}

}  // namespace
}  // namespace suite
