// The counters agree with what the completions say, on every route.
#include <gtest/gtest.h>

#include <array>
#include <cstring>

#include "harness/routes.hpp"

namespace suite {
namespace {

/// Sends, their bytes, receives and theirs.
using Counts = std::array<std::uint64_t, 4>;

Counts counts_of(Rank& self, int peer, std::string_view path) {
  for (const warpline::Counter& each : self.comm().counters()) {
    if (each.peer == peer && each.path == path) {
      return {each.sends, each.sent_bytes, each.receives, each.received_bytes};
    }
  }
  return {};
}

class Counters : public RouteTest {};
SUITE_ON_ALL_BUT_CUDA(Counters);

TEST_P(Counters, CountAMessageOnceOnThePathOfItsCompletion) {
  on_every_route(
      [](Rank& self, const Route& route) {
        const Payload out = route.source(1);
        Completion completion{};
        int cookie = 0;  // With one, even a send that ends at once has a completion.
        wpl_request* request = isend(self, out, 1, 7, route.options().queue(nullptr, &cookie));
        expect_ok(await(request, &completion));
        EXPECT_EQ(counts_of(self, 1, completion.path), (Counts{1, route.bytes, 0, 0}));
        EXPECT_EQ(self.comm().counters().size(), 1U);
      },
      [](Rank& self, const Route& route) {
        Payload in = route.destination();
        const Completion completion = self.comm().recv(in, kAnySource, 7);
        EXPECT_EQ(counts_of(self, 0, completion.path), (Counts{0, 0, 1, route.bytes}));
        EXPECT_EQ(self.comm().counters().size(), 1U);
      });
}

TEST(UnitCounters, AddUpTheFastPathsAndTheGeneralOnesForEachPeer) {
  run({.ranks = 3, .transport = "shm"}, [](Rank& self) {
    const int next = (self.rank() + 1) % 3;
    const int previous = (self.rank() + 2) % 3;
    Payload in(100);
    for (const std::size_t bytes : {0, 48, 49}) {
      for (const Protocol protocol : {Protocol::kAuto, Protocol::kBuffered}) {
        Request early = self.comm().irecv(in, previous, 1);
        self.sync();
        self.comm().send(Payload(bytes), next, 1, {protocol});
        early.wait();
        self.comm().send(Payload(bytes), next, 2, {protocol});
        self.comm().probe(previous, 2);
        self.comm().recv(in, previous, 2);
      }
    }
    EXPECT_EQ(counts_of(self, next, "shm/inline"), (Counts{8, 192, 0, 0}));
    EXPECT_EQ(counts_of(self, next, "shm/buffered"), (Counts{4, 196, 0, 0}));
    EXPECT_EQ(counts_of(self, previous, "shm/inline"), (Counts{0, 0, 8, 192}));
    EXPECT_EQ(counts_of(self, previous, "shm/buffered"), (Counts{0, 0, 4, 196}));
    const std::vector<warpline::Counter> all = self.comm().counters();
    EXPECT_EQ(all.size(), 4U);
    EXPECT_TRUE(std::is_sorted(all.begin(), all.end(), [](const auto& a, const auto& b) {
      return a.peer != b.peer ? a.peer < b.peer : std::strcmp(a.path, b.path) < 0;
    }));
  });
}

TEST(UnitCounters, CountAccessesOnTheRankThatStartsThem) {
  run_on_every_link({}, [](Rank& self) {
    const auto region = warpline::Region::allocate(kKiB, {self.context()});
    warpline::Window window(self.comm(), &region);
    Payload buffer(100);
    const warpline::Region registered(buffer, {self.context()});
    const std::string put_path = window.query_put(buffer, self.peer(), 0).path;
    const std::string get_path = window.query_get(buffer, self.peer(), 0).path;
    const Counts before = counts_of(self, self.peer(), put_path);
    self.sync();
    if (self.rank() == 0) {
      window.post_put(buffer, 1, 0);
      window.iput(buffer, 1, 100, {.memory = warpline::Memory::kHost}).wait();
      window.flush();
      EXPECT_EQ(counts_of(self, 1, put_path),
                (Counts{before[0] + 2, before[1] + 200, before[2], before[3]}));
      window.post_get(buffer, 1, 0);
      window.flush();
      EXPECT_EQ(counts_of(self, 1, get_path)[3], before[3] + 100);
      self.signal(1);
    } else {
      self.progress_until_signal(0);
      EXPECT_EQ(counts_of(self, 0, put_path), before);
    }
  });
}

TEST(UnitCounters, LeaveOutFailuresAndCheckTheirArguments) {
  run({.ranks = 1, .transport = "shm"}, [](Rank& self) {
    Payload in(4);
    expect_status(recv(self, in, 0, 1, With().timeout(1ms)), WPL_ERR_TIMEOUT);
    self.comm().send(Payload(8), 0, 1);
    self.comm().send(Payload(80), 0, 2);
    expect_status(recv(self, in, 0, 1), WPL_ERR_TRUNCATED);
    self.comm().abort();
    EXPECT_EQ(counts_of(self, 0, "shm/inline"), (Counts{1, 8, 0, 0}));

    std::array<wpl_counter, 2> room{};
    std::size_t count = 0;
    expect_ok(wpl_counters_query(self.handle(), room.data(), 1, &count));
    EXPECT_EQ(count, 2U);
    EXPECT_STREQ(room[0].path, "shm/buffered");
    EXPECT_EQ(room[1].path, nullptr);
    expect_invalid(wpl_counters_query(nullptr, nullptr, 0, &count), {"`comm` is NULL"});
    expect_invalid(wpl_counters_query(self.handle(), nullptr, 1, &count), {"`counters` is NULL"});
    expect_invalid(wpl_counters_query(self.handle(), nullptr, 0, nullptr), {"`count` is NULL"});
  });
}

TEST(UnitSettingsQuery, GivesTheContextsOwnValues) {
  const std::string long_list(1000, 'x');
  const std::vector<warpline::Setting> all =
      warpline::Context("Eager-Limit = 8k; spin = ; interface = " + long_list).settings();
  const auto value_of = [&](std::string_view name) {
    const auto found =
        std::find_if(all.begin(), all.end(), [&](const auto& each) { return each.name == name; });
    return std::string(found != all.end() ? found->value : "missing");
  };
  EXPECT_EQ(value_of("WARPLINE_EAGER_LIMIT"), "8k");
  EXPECT_EQ(value_of("WARPLINE_SPIN"), "1 ms");
  EXPECT_EQ(value_of("WARPLINE_INTERFACE"), long_list.substr(0, 255));
  std::size_t count = 0;
  expect_ok(wpl_settings_query(nullptr, nullptr, 0, &count));
  EXPECT_EQ(count, all.size());
  expect_invalid(wpl_settings_query(nullptr, nullptr, 1, &count), {"`settings` is NULL"});
}

}  // namespace
}  // namespace suite
