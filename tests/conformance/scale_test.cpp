// Many of everything: messages, posted receives and ranks, and the flow control that bounds them.
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "harness/checks.hpp"
#include "harness/job.hpp"
#include "harness/transports.hpp"

namespace suite {
namespace {

constexpr std::size_t kLimit = 256 * kKiB;
constexpr const char* kSmallLimit = "unexpected_limit = 256K";
/// What an unexpected message counts for, beyond its bytes.
constexpr std::size_t kOverheadBytes = 128;

std::vector<Tag> shuffled_tags(std::size_t count) {
  std::vector<Tag> tags(count);
  std::iota(tags.begin(), tags.end(), 0);
  std::shuffle(tags.begin(), tags.end(), std::mt19937(1));
  return tags;
}

TEST(Scale, AHundredThousandPostedReceives) {
  run({}, [](Rank& self) {
    constexpr std::size_t kCount = 100'000;
    if (self.rank() == 0) {
      self.await_signal(1);
      for (const Tag tag : shuffled_tags(kCount)) {
        const Tag value = ~tag;
        self.comm().send(std::span(&value, 1), 1, tag << 20);
      }
      return;
    }
    std::vector<Tag> values(kCount);
    std::vector<Request> requests;
    for (Tag tag = 0; tag < kCount; ++tag) {
      requests.push_back(self.comm().irecv(std::span(&values[tag], 1), 0, tag << 20));
    }
    self.signal(0);
    warpline::wait_all(requests);
    for (Tag tag = 0; tag < kCount; ++tag) {
      ASSERT_EQ(values[tag], ~tag);
    }
  });
}

TEST(Scale, FiftyThousandUnexpectedMessages) {
  run_on_every_link({}, [](Rank& self) {
    constexpr std::size_t kCount = 50'000;
    if (self.rank() == 0) {
      for (Tag tag = 0; tag < kCount; ++tag) {
        self.comm().send(std::span(&tag, 1), 1, tag);
      }
      return;
    }
    self.comm().probe(0, kCount - 1);
    for (const Tag tag : shuffled_tags(kCount)) {
      Tag value = kAnyTag;
      self.comm().recv(std::span(&value, 1), 0, tag);
      ASSERT_EQ(value, tag);
    }
  });
}

/// Each rank sends to every rank, itself included, and takes the messages from any source.
void all_to_all(Rank& self, Tag round, std::size_t bytes) {
  const auto number = [&](int from, int to) { return (round * 100 + from) * 100 + to; };
  std::vector<Payload> sources;
  std::vector<Request> sends;
  for (int step = 0; step < self.size(); ++step) {
    const int to = (self.rank() + step) % self.size();
    sources.push_back(Payload::of(number(self.rank(), to), bytes));
    sends.push_back(self.comm().isend(sources.back(), to, round));
  }
  std::vector<int> heard(self.size());
  for (int step = 0; step < self.size(); ++step) {
    Payload in(bytes);
    const int from = self.comm().recv(in, kAnySource, round).peer;
    in.expect(number(from, self.rank()));
    EXPECT_EQ(++heard.at(from), 1);
  }
  warpline::wait_all(sends);
}

/// Past 16 peers the shared-memory link changes how it polls.
TEST(Scale, AllToAll) {
  for (const auto& [ranks, layout] :
       {std::pair(17, Layout::kProcesses), std::pair(18, Layout::kProcesses),
        std::pair(20, Layout::kThreads), std::pair(40, Layout::kProcesses)}) {
    SCOPED_TRACE(ranks);
    run({.ranks = ranks, .layout = layout}, [](Rank& self) {
      Tag round = 0;
      for (const std::size_t bytes : {8, 1000, 33'000, 48}) {
        all_to_all(self, round++, bytes);
      }
      self.comm().barrier();
    });
  }
}

TEST(Scale, ManySendersKeepTheirOrderAndTakeTurnsAtBeingBusy) {
  run_on_every_link({.ranks = 24, .settings = kSmallLimit}, [](Rank& self) {
    constexpr std::uint64_t kEach = 3000;
    if (self.rank() != 0) {
      for (std::uint64_t i = 0; i < kEach; ++i) {
        self.comm().send(std::span(&i, 1), 0);
      }
      self.comm().recv({}, 0);
      self.comm().send({}, 0);
      return;
    }
    std::vector<std::uint64_t> next(self.size());
    for (std::uint64_t i = 0; i < kEach * (self.size() - 1); ++i) {
      std::uint64_t value = 0;
      const int from = self.comm().recv(std::span(&value, 1), kAnySource).peer;
      ASSERT_EQ(value, next.at(from)++) << "from rank " << from;
    }
    // By now most peers have been quiet for long, and each must still be heard.
    for (int rank = 1; rank < self.size(); ++rank) {
      self.comm().send({}, rank);
      expect_message(self.comm().recv({}, kAnySource), rank, 0, 0);
    }
  });
}

// ---- Flow control ----

/// Sends numbered messages to rank 1, which takes none, until one is held back.
struct Flood {
  Flood(Rank& self, std::size_t bytes, Kind kind = Kind::kHost) : last(bytes, kind) {
    const std::size_t most = kLimit / (bytes + kOverheadBytes) + 1;
    wpl_status status = WPL_OK;
    while (status == WPL_OK && count <= most) {
      last.fill(count++);
      held = isend(self, last, 1, 0);
      // A receiver that was merely off its core must not pass for the limit.
      status = wpl_wait(&held, count < most / 2 ? WPL_DEFAULT_TIMEOUT : us(100ms), nullptr);
    }
    expect_status(status, WPL_ERR_TIMEOUT, {"rank 1"});
    reason = wpl_last_error();
  }

  Payload last;
  std::size_t count = 0;  ///< With the one that is held.
  wpl_request* held = nullptr;
  std::string reason;
};

void flood_and_drain(Rank& self, std::size_t bytes, Kind kind, const char* settings = kSmallLimit) {
  const Step step(self, fmt::format("{} bytes of {} memory", bytes, name(kind)));
  self.reconnect(settings);
  if (self.rank() == 0) {
    Flood flood(self, bytes, kind);
    if (kind == Kind::kHost) {
      EXPECT_NE(flood.reason.find("UNEXPECTED_LIMIT"), std::string::npos) << flood.reason;
    }
    self.signal(1);
    std::ignore = self.value_of(0, flood.count);
    expect_ok(await(flood.held));
  } else {
    self.progress_until_signal(0);
    const std::size_t count = self.value_of(0, std::size_t{0});
    for (std::size_t i = 0; i < count; ++i) {
      expect_arrival(self, 0, 0, i, bytes, kind);
    }
  }
  expect_usable(self);
}

TEST(FlowControl, HoldsTheSenderAtTheLimitAndLosesNothing) {
  run_on_every_link({.gpu = Gpu::kDouble, .connected = false}, [](Rank& self) {
    flood_and_drain(self, 1, Kind::kHost);
    flood_and_drain(self, 5000, Kind::kHost);
    flood_and_drain(self, 30'000, Kind::kDouble);
  });
}

TEST(FlowControl, LeavesCollectivesOtherCommsAndTheOtherDirectionFree) {
  run_on_every_link({.settings = kSmallLimit}, [](Rank& self) {
    warpline::Comm other = self.make_comm();
    std::optional<Flood> flood;
    if (self.rank() == 0) {
      flood.emplace(self, 1000);
      self.signal(1);
      expect_arrival(self, 1, 1, 1, 2 * kMiB);
    } else {
      self.progress_until_signal(0);
      self.comm().send(Payload::of(1, 2 * kMiB), 0, 1);
    }
    self.comm().barrier();
    Payload all(2 * kLimit);
    const Payload mine = Payload::of(self.rank(), kLimit);
    self.comm().run(warpline::allgather(mine, all));
    expect_usable(other, self.peer());
    if (flood) {
      expect_status(wpl_test(&flood->held, nullptr), WPL_PENDING);
      expect_ok(wpl_abandon(flood->held));
    }
    self.sync();
  });
}

TEST(FlowControl, AHeldSendIsCancelledOrTimesOutWithoutThePeer) {
  run_on_every_link({.settings = kSmallLimit}, [](Rank& self) {
    if (self.rank() == 1) {
      self.progress_until_signal(0);
      const std::size_t count = self.value_of(0, std::size_t{0});
      for (std::size_t i = 0; i + 1 < count; ++i) {
        expect_arrival(self, 0, 0, i, 1000);
      }
      expect_arrival(self, 0, 0, 7, 8);
      return;
    }
    Flood flood(self, 1000);
    self.signal(1);
    expect_status(send(self, flood.last, 1, 1, With().timeout(5ms)), WPL_ERR_TIMEOUT,
                  {"UNEXPECTED_LIMIT"});
    const Payload behind = Payload::of(7, 8);
    wpl_request* later = isend(self, behind, 1, 0);
    expect_ok(wpl_cancel(flood.held));
    expect_status(await(flood.held), WPL_ERR_CANCELLED);
    std::ignore = self.value_of(0, flood.count);
    expect_ok(await(later));
  });
}

TEST(FlowControl, QueuedSendsKeepTheirOrder) {
  run_on_every_link({.settings = kSmallLimit}, [](Rank& self) {
    constexpr std::array<std::size_t, 5> kSizes{20'000, 8, 700, 40'000, 0};
    constexpr std::size_t kCount = 1000;
    std::vector<Payload> sources;
    std::vector<Request> sends;
    for (std::size_t i = 0; i < kCount; ++i) {
      sources.push_back(Payload::of(i, kSizes.at(i % kSizes.size())));
      sends.push_back(self.comm().isend(sources.back(), self.peer()));
    }
    for (std::size_t i = 0; i < kCount; ++i) {
      expect_arrival(self, self.peer(), 0, i, sources[i].size());
    }
    warpline::wait_all(sends);
  });
}

TEST(FlowControl, ABufferedMessageMayExceedTheLimit) {
  run_on_every_link({.settings = kSmallLimit}, [](Rank& self) {
    for (const std::size_t bytes : {kLimit / 2, kLimit - kOverheadBytes, kLimit, 20 * kLimit}) {
      const Step step(self, fmt::format("{} bytes", bytes));
      if (self.rank() == 0) {
        self.comm().send(Payload::of(bytes, bytes), 1, 0, {.protocol = Protocol::kBuffered});
      } else {
        self.progress_for(5ms);
        const std::string path = expect_arrival(self, 0, 0, bytes, bytes);
        EXPECT_TRUE(path.ends_with("/buffered") || path.ends_with("/stream")) << path;
      }
    }
  });
}

TEST(FlowControl, RanksMayDifferInTheirSettings) {
  run_on_every_link({.connected = false}, [](Rank& self) {
    flood_and_drain(self, 1000, Kind::kHost,
                    self.rank() == 0
                        ? "single_copy = on"
                        : "unexpected_limit = 256K; eager_limit = 0; single_copy = off");
  });
}

}  // namespace
}  // namespace suite
