// Ids with WPL_ID_RELAYED, whose maker need not hold rank 0.
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "base/error.hpp"
#include "bootstrap/relayed_id.hpp"
#include "harness/checks.hpp"
#include "harness/hosts.hpp"

namespace suite {
namespace {

std::string relayed_id_of(Rank& self, int maker, const warpline::Context& context) {
  wpl_comm_id id{};
  if (self.rank() == maker) {
    expect_ok(wpl_comm_id_create(context.handle(), WPL_ID_RELAYED, &id));
  }
  return self.value_of(maker, id).text;
}

TEST(NetworkRelays, JoinRanksOfOtherMachinesThanTheMakersOnce) {
  run_on_cabled_hosts({0, 0, 1}, {.connected = false}, [](Rank& self) {
    const warpline::Context context("start_timeout = 20 s");
    const std::string id = relayed_id_of(self, 2, context);
    const auto join = [&] { return warpline::Comm::from_id(id, self.rank(), 2, {&context}); };
    if (self.rank() != 2) {
      warpline::Comm comm = join();
      expect_usable(comm, self.peer());
    } else {
      sleep_until([] { return tcp_listeners().empty(); });
    }
    self.sync();
    if (self.rank() == 1) {
      expect_refusal(join, WPL_ERR_PEER_LOST, {"the process that made the comm id", "one comm"});
    }
  });
}

TEST(NetworkRelays, ListenOnlyOnLoopbackIfThatIsTheInterfaceAndNameMissingRanks) {
  run_on_cabled_hosts({0}, {.connected = false}, [](Rank& self) {
    const warpline::Context context("interface = lo; start_timeout = 200 ms");
    const std::string id = relayed_id_of(self, 0, context);
    ASSERT_EQ(tcp_listeners().size(), 1);
    EXPECT_TRUE(tcp_listeners().front().on_loopback);
    const auto join_as = [&](int rank) {
      return [&, rank] { static_cast<void>(warpline::Comm::from_id(id, rank, 3, {&context})); };
    };
    expect_refusal(join_as(1), WPL_ERR_TIMEOUT, {"rank 0 did not appear"});
    expect_refusal(join_as(0), WPL_ERR_TIMEOUT, {"ranks 1, 2 did not join"});
    expect_refusal(join_as(0), WPL_ERR_INVALID, {"two ranks claim to be rank 0"});
  });
}

TEST(NetworkRelays, OutlastMoreSilentConnectionsThanTheMakerHasDescriptors) {
  run_on_cabled_hosts({0, 0}, {.connected = false}, [](Rank& self) {
    constexpr rlim_t kDescriptors = 256;
    if (const rlimit limit{kDescriptors, kDescriptors}; self.rank() == 0) {
      ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    }
    const warpline::Context context("start_timeout = 20 s");
    const std::string id = relayed_id_of(self, 0, context);
    std::vector<Descriptor> strangers;
    if (self.rank() == 1) {
      const std::uint16_t port = tcp_listeners().at(0).port;
      while (strangers.size() < kDescriptors) {
        strangers.push_back(dial(kHost0, port));
      }
      char byte = 0;
      EXPECT_LE(::recv(strangers.front().get(), &byte, 1, 0), 0);  // The oldest is dropped.
    }
    self.sync();
    warpline::Comm comm = warpline::Comm::from_id(id, self.rank(), 2, {&context});
    expect_usable(comm, self.peer());
  });
}

TEST(NetworkRelays, HaveIdsThatFitAndAreRefusedUnlessWhole) {
  for (const auto& [address, fitting] :
       {std::pair("192.0.2.{}:7000", 8), {"[2001:db8::{}]:1", 4}}) {
    wpl::CommId relay = wpl::CommId::create();
    for (std::size_t i = 1; i <= wpl::kMostEndpoints; ++i) {
      relay.endpoints.push_back(*wpl::Endpoint::from_text(fmt::format(fmt::runtime(address), i)));
    }
    const std::string text = wpl::relayed_id_text(relay);
    EXPECT_LT(text.size(), WPL_RELAYED_ID_BYTES);
    const wpl::CommId read = wpl::parse_relayed_id(text);
    relay.endpoints.resize(fitting);
    EXPECT_TRUE(read.password == relay.password && read.endpoints == relay.endpoints);
    for (std::size_t length = text.find('-') + 1; length < text.size(); ++length) {
      EXPECT_THROW(static_cast<void>(wpl::parse_relayed_id(text.substr(0, length))), wpl::Error);
    }
    EXPECT_THROW(static_cast<void>(wpl::parse_relayed_id(text + "!")), wpl::Error);
  }
}

}  // namespace
}  // namespace suite
