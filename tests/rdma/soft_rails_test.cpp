// The kernel's Soft-RoCE on two rails, each with a cable and a subnet of its own.
#include <fstream>

#include "rdma/cable.hpp"
#include "rdma/rails.hpp"

namespace suite {
namespace {

/// Adds a second rail to the guest: rxe2 on veth2 and rxe3 on veth3. Even devices are on one side.
class SoftRoceRails : public testing::Test {
 protected:
  SoftRoceRails() {
    Cable::change(
        "ip link add veth2 mtu 9000 type veth peer name veth3 mtu 9000 && for i in 2 3; do "
        "ip address add 198.51.100.$i/24 dev veth$i && ip link set veth$i up || exit; done && "
        "for i in 2 3; do rdma link add rxe$i type rxe netdev veth$i || exit; done && "
        "until [ $(rdma link | grep -c 'state ACTIVE') = 4 ]; do sleep 0.1; done");
  }

  static std::string on_rails(const std::vector<std::string>& nics, const std::string& settings,
                              const Body& body) {
    return run(
        {.ranks = static_cast<int>(nics.size()),
         .transport = "tcp, verbs",
         .connected = false,
         .may_print = true},
        [&](Rank& self) {
          if (!is_soft_roce_guest()) {
            GTEST_SKIP() << "needs Soft-RoCE: see make test-rdma";
          }
          self.reconnect(fmt::format("nic = {}; log = warn; {}", nics.at(self.rank()), settings));
          body(self);
        });
  }

  /// What rank 0's end of a rail has sent.
  static std::uint64_t sent_bytes(int rail) {
    std::uint64_t bytes = 0;
    std::ifstream(fmt::format("/sys/class/net/veth{}/statistics/tx_bytes", 2 * rail)) >> bytes;
    return bytes;
  }

  /// Passes long messages until each cable has carried half of one.
  static void await_striping(Rank& self, const std::string& path) {
    Payload payload(kMiddling);
    for (bool is_striped = false; !is_striped && !HasFailure();) {
      const std::array before{sent_bytes(0), sent_bytes(1)};
      pass(self, payload, path);
      const std::uint64_t least = std::min(sent_bytes(0) - before[0], sent_bytes(1) - before[1]);
      is_striped = self.value_of(0, least) >= kMiddling * 2 / 5;
    }
  }

 private:
  const Cable second_rail_{"rdma link delete rxe2; rdma link delete rxe3; ip link delete veth2"};
};

TEST_F(SoftRoceRails, LongMessagesAreStripedOverBothCables) {
  for (const std::string way : {"get", "put"}) {
    EXPECT_EQ(on_rails({"rxe0, rxe2", "rxe1, rxe3"}, "rendezvous = " + way,
                       [&](Rank& self) { await_striping(self, "verbs/" + way); }),
              "");
  }
}

// Rank 0 has both rails, and each of the others has only one.
TEST_F(SoftRoceRails, EachPairTakesTheRailThatItSharesOrElseTcp) {
  const std::string log = on_rails(
      {"rxe0, rxe2", "rxe1", "rxe3"}, "network_timeout = 1s; rendezvous = get", [](Rank& self) {
        for (const auto& [from, to] : {std::pair(0, 1), {0, 2}, {1, 2}}) {
          Payload payload = self.rank() == from ? Payload::of(to, kMiddling) : Payload(kMiddling);
          if (self.rank() == from) {
            self.comm().send(payload, to);
          } else if (self.rank() == to) {
            EXPECT_STREQ(self.comm().recv(payload, from).path,
                         from == 0 ? "verbs/get" : "tcp/stream");
            payload.expect(to);
          }
        }
      });
  if (!IsSkipped()) {
    expect_in(log, "rank 1: to 1 of 2 remote peers the network is TCP, not RDMA");
    expect_in(log, "does not reach");
    EXPECT_EQ(log.find("rank 0: "), std::string::npos) << log;
  }
}

// Whichever rail carries the frames, one of the two breaks meets them.
TEST_F(SoftRoceRails, TrafficGoesOnWhenEitherRailFails) {
  const Cable cable("tc qdisc del dev veth0 root 2>/dev/null; true");
  for (const auto& [way, breaking, mending] :
       {std::tuple("get", "tc qdisc add dev veth0 root netem loss 100%",
                   "tc qdisc del dev veth0 root"),
        std::tuple("put", "ip link set veth3 down", "true")}) {
    const std::string path = fmt::format("verbs/{}", way);
    const char* const command = breaking;
    const std::string log =
        on_rails({"rxe0, rxe2", "rxe1, rxe3"},
                 fmt::format("network_timeout = 2s; rendezvous = {}", way), [&](Rank& self) {
                   await_striping(self, path);
                   exchange_in_order(self, 48, [&](std::uint64_t number) {
                     if (number == 23) {
                       Cable::change(command);
                     }
                   });
                   Payload payload(kMiddling);
                   pass(self, payload, path);
                 });
    Cable::change(mending);
    if (!IsSkipped()) {
      expect_in(log, "is given up, which leaves 1 of 2");
    }
  }
}

}  // namespace
}  // namespace suite
