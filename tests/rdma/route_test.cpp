// How the verbs link finds the way to a peer, and what a comm does where there is none.
#include "base/bytes.hpp"
#include "core/wireup/reachability.hpp"
#include "rdma/steps.hpp"
#include "transport/verbs/linked_qp.hpp"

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

// The connector may destroy a QP that it has, and the device may then give its number to another.
TEST(VerbsRoute, AQpDoesNotClaimItsNumberWhileTheConnectorHasIt) {
  struct IdleRunner final : wpl::AsyncTaskRunner {
    void add(wpl::AsyncTask& /*task*/) override {}
    void remove(wpl::AsyncTask& /*task*/) noexcept override {}
    void nudge() noexcept override {}
  };
  run({.ranks = 1, .layout = Layout::kThreads, .nic = plain_nic(), .connected = false}, [](Rank&) {
    namespace verbs = wpl::verbs;
    const wpl::Settings settings = wpl::read_settings(nullptr, "");
    const auto ports = verbs::open_ports(settings, "");
    const verbs::Domain domain(ports.front(), 0);
    verbs::Queues queues(domain, settings, 1);
    IdleRunner runner;
    verbs::QpConnector connector(settings, runner);
    wpl::SideChannel channel(1);
    const verbs::PathTable table{
        1, settings, connector, {{&queues, queues.cq.take_share()}}, &channel};
    verbs::LinkedQp qp(table, queues.rma_shape(4), 1, {0, 0});
    EXPECT_TRUE(qp.has_tag(qp.tag()));
    const verbs::QpOffer offer{{0, 0}, verbs::QueuePair(domain, queues.rma_shape(4)).address()};
    qp.on_control({verbs::kAddress, 1, wpl::bytes_of(offer)});
    qp.halt();
    EXPECT_FALSE(qp.has_tag(qp.tag()));
  });
}

TEST(Reachability, ALongNetworkTimeoutLengthensTheWaitWhileTheCommHasTime) {
  EXPECT_EQ(wpl::probe_patience(100ms, 300s), 1s);
  EXPECT_EQ(wpl::probe_patience(60s, 300s), 5s);
  EXPECT_EQ(wpl::probe_patience(240s, 300s), 20s);
  EXPECT_EQ(wpl::probe_patience(240s, 40s), 10s);
}

constexpr const char* kShortProbe = "network_timeout = 1s; ";

TEST(VerbsRoute, LiesInAPartitionOfWhichThePortIsAFullMember) {
  const NicFeatures features{.infiniband = true, .pkeys = {0x7fff, 0x8001, 0x8002}};
  EXPECT_EQ(pass_between(features, "", "verbs/stream", kShortProbe), "");
  expect_in(pass_between(features, "pkey = 0x8002", "tcp/stream", kShortProbe),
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
  EXPECT_EQ(pass_between({.infiniband = true, .routers = true}, "gid_index = 2", "verbs/stream",
                         kShortProbe),
            "");
}

// The test NIC's link-local and IPv4 addresses are on separate networks.
TEST(Reachability, PortsThatGetNoAnswerTakeTcpAndSayWhy) {
  expect_in(pass_between({}, "gid_index = 1", "tcp/stream", kShortProbe),
            "not RDMA: rank 0's port test_nic0:1 at ::ffff:192.0.2.1 does not reach rank 1's port "
            "test_nic0:1 at fe80::2:c903:0:1: no answer came");
}

TEST(Reachability, ASubnetWithoutAFloatingLidTakesTcp) {
  expect_in(pass_between({.infiniband = true, .routers = true}, "gid_index = 3", "tcp/stream",
                         kShortProbe),
            "no answer came");
}

TEST(Reachability, WithoutTcpEveryRankLearnsWhichPairFailed) {
  const NicFeatures features{.infiniband = true, .routers = true};
  run({.ranks = 5,
       .layout = Layout::kThreads,
       .nic = &features,
       .transport = "verbs",
       .connected = false},
      [](Rank& self) {
        expect_refusal([&] { self.reconnect(self.rank() == 4 ? "gid_index = 3" : ""); },
                       WPL_ERR_UNSUPPORTED,
                       {"rank 3's port", "does not reach rank 4's port", "does not allow tcp"});
      });
}

}  // namespace
}  // namespace suite
