// Splitting a comm.
#include <thread>

#include "collective/trial.hpp"
#include "harness/hosts.hpp"
#include "harness/routes.hpp"

namespace suite {
namespace {

/// The ranks that the part's ranks have in the whole.
std::vector<int> members_of(warpline::Comm& part, const Rank& self) {
  std::vector<int> members(part.size());
  members.at(part.rank()) = self.rank();
  part.run(warpline::allgather(members));
  return members;
}

TEST(CollectiveSplit, OrdersEachColorByKeyAndOutlivesTheWhole) {
  run_on_every_link({.ranks = 6}, [](Rank& self) {
    const int color = std::array{7, 0, 7, warpline::kNoColor, 7, 2'000'000'000}.at(self.rank());
    std::optional<warpline::Comm> part = self.comm().split(color, self.rank() == 4 ? -1 : 0);
    std::optional<warpline::Comm> all = self.comm().split(0, -self.rank());
    self.close();
    EXPECT_EQ(members_of(all.value(), self), (std::vector{5, 4, 3, 2, 1, 0}));
    ASSERT_EQ(part.has_value(), self.rank() != 3);
    if (part) {
      EXPECT_EQ(members_of(*part, self),
                (color == 7 ? std::vector{4, 0, 2} : std::vector{self.rank()}));
      EXPECT_EQ(part->split(part->rank() / 2)->size(), color == 7 && self.rank() != 2 ? 2 : 1);
    }
    self.sync();
  });
}

TEST(NetworkCollectives, SplitIntoPartsWithAndWithoutANetwork) {
  run_on_cabled_hosts({0, 0, 1, 0}, {}, [](Rank& self) {
    warpline::Comm part = self.comm().split(self.rank() / 2).value();
    expect_usable(part, 1 - part.rank());
    const Payload word(8);
    EXPECT_EQ(part.query_path(word, 1 - part.rank()).path,
              self.rank() < 2 ? "shm/inline" : "tcp/inline");
    self.sync();
  });
}

TEST(CollectiveSplit, OneThatTimesOutLeavesTheRanksInStep) {
  run_on_every_link({}, [](Rank& self) {
    self.comm().barrier();
    if (self.rank() == 1) {
      self.await_signal(0);
    }
    expect_refusal([&] { std::ignore = self.comm().split(0, 0, self.rank() == 0 ? 5ms : 10s); },
                   WPL_ERR_TIMEOUT, {"timed out"});
    self.signal(1);
    for (int round = 1; round < 5; ++round) {
      std::array sum{round};
      self.comm().run(warpline::allreduce(sum));
      EXPECT_EQ(sum[0], 2 * round);
    }
    EXPECT_EQ(self.comm().split(0)->size(), 2);
  });
}

TEST(CollectiveSplit, SaysWhatIsWrong) {
  run({.ranks = 3, .victims = {2}}, [](Rank& self) {
    wpl_comm* part = nullptr;
    expect_invalid(wpl_comm_split(self.handle(), -2, 0, WPL_DEFAULT_TIMEOUT, &part),
                   {"color is -2"});
    expect_invalid(wpl_comm_split(self.handle(), 0, 0, WPL_DEFAULT_TIMEOUT, nullptr), {"`part`"});
    expect_invalid(self.rank() == 0
                       ? wpl_barrier(self.handle(), WPL_DEFAULT_TIMEOUT)
                       : wpl_comm_split(self.handle(), 0, 0, WPL_DEFAULT_TIMEOUT, &part),
                   {"disagree", "barrier", "split"});
    try_out(self, {});
    self.sync();
    if (self.rank() == 2) {
      die();
    }
    expect_status(wpl_comm_split(self.handle(), 0, 0, WPL_DEFAULT_TIMEOUT, &part),
                  WPL_ERR_PEER_LOST, {"split", "rank 2"});
    EXPECT_EQ(part, nullptr);
  });
}

}  // namespace
}  // namespace suite
