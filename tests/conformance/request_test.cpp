// Learning that an operation has ended: tests, waits and their deadlines.
#include <gtest/gtest.h>

#include <thread>

#include "harness/checks.hpp"
#include "harness/job.hpp"

namespace suite {
namespace {

using Clock = std::chrono::steady_clock;

TEST(Waiting, TestReportsPendingAndThenEndsTheRequest) {
  run({}, [](Rank& self) {
    if (self.rank() == 0) {
      const Payload out = Payload::of(1, 8);
      self.await_signal(1);
      EXPECT_EQ(isend(self, out, 1, 6), nullptr) << "a send that fits needs no request";
      return;
    }
    Payload in(8);
    wpl_request* request = irecv(self, in, 0, 6);
    expect_status(wpl_test(&request, nullptr), WPL_PENDING);
    const Clock::time_point start = Clock::now();
    expect_status(wpl_wait(&request, us(20ms), nullptr), WPL_ERR_TIMEOUT, {"rank 0", "6"});
    EXPECT_TRUE(Clock::now() - start >= 20ms);
    ASSERT_NE(request, nullptr);
    self.signal(0);
    Completion completion{};
    sleep_until([&] { return wpl_test(&request, &completion) != WPL_PENDING; });
    EXPECT_EQ(request, nullptr);
    expect_message(completion, 0, 6, 8);
    in.expect(1);
  });
}

TEST(Waiting, ANullHandleHasEndedWell) {
  run({.ranks = 1}, [](Rank& /*self*/) {
    std::array<wpl_request*, 2> none{};
    std::array<Completion, 2> completions{};
    completions[0].status = completions[1].status = WPL_PENDING;
    expect_ok(wpl_test(none.data(), nullptr));
    expect_ok(wpl_wait(none.data(), 0, nullptr));
    expect_ok(wpl_wait_all(none.data(), 2, 0, completions.data()));
    expect_ok(completions[1].status);
    EXPECT_STREQ(completions[1].path, "");
    expect_ok(wpl_wait_all(nullptr, 0, WPL_DEFAULT_TIMEOUT, nullptr));
    std::size_t index = 0;
    expect_ok(wpl_wait_any(none.data(), 2, WPL_DEFAULT_TIMEOUT, &index, nullptr));
    EXPECT_EQ(index, 2U);
    expect_ok(wpl_cancel(nullptr));
    expect_ok(wpl_abandon(nullptr));
  });
}

/// Three comms in two contexts. Rank 1 has a receive posted on each, for message and tag `i`.
class ThreeComms {
 public:
  explicit ThreeComms(Rank& self)
      : second_(self.make_comm()),
        third_(warpline::Comm::from_id(self.agree_on_id(), self.rank(), 2, {.context = &context_})),
        comms_{&self.comm(), &second_, &third_} {
    for (std::size_t i = 0; self.rank() == 1 && i < comms_.size(); ++i) {
      const Payload& in = payloads.emplace_back(kBytes);
      expect_ok(
          wpl_irecv(comms_.at(i)->handle(), in.data(), kBytes, 0, i, nullptr, &handles.at(i)));
    }
  }

  /// After a pause, in which the receiver falls asleep.
  void send(std::size_t i, std::size_t bytes = kBytes) {
    std::this_thread::sleep_for(5ms);
    comms_.at(i)->send(Payload::of(i, bytes), 1, i);
  }

  static constexpr std::size_t kBytes = 100 * kKiB;
  std::vector<Payload> payloads;
  std::array<wpl_request*, 3> handles{};

 private:
  warpline::Context context_;
  warpline::Comm second_;
  warpline::Comm third_;
  std::array<warpline::Comm*, 3> comms_;
};

TEST(Waiting, AnyEndsOneRequestAtATimeAcrossComms) {
  run({}, [](Rank& self) {
    ThreeComms comms(self);
    std::size_t index = 0;
    for (const std::size_t next : {2, 0, 1}) {
      if (self.rank() == 0) {
        self.await_signal(1);
        comms.send(next);
        continue;
      }
      expect_status(wpl_wait_any(comms.handles.data(), 3, us(3ms), &index, nullptr),
                    WPL_ERR_TIMEOUT);
      EXPECT_EQ(index, 3U);
      self.signal(0);
      Completion completion{};
      expect_ok(wpl_wait_any(comms.handles.data(), 3, WPL_DEFAULT_TIMEOUT, &index, &completion));
      EXPECT_EQ(index, next);
      EXPECT_EQ(comms.handles.at(next), nullptr);
      expect_message(completion, 0, next, ThreeComms::kBytes);
      comms.payloads[next].expect(next);
    }
    self.sync();
  });
}

TEST(Waiting, AllStopsAtAFailureOrTheDeadlineAndLeavesTheRestInFlight) {
  run({}, [](Rank& self) {
    ThreeComms comms(self);
    if (self.rank() == 0) {
      comms.send(2);
      comms.send(1, ThreeComms::kBytes + 1);
      self.await_signal(1);
      comms.send(0);
      self.sync();
      return;
    }
    std::array<Completion, 3> ended{};
    const auto wait_all = [&](std::int64_t timeout_us) {
      return wpl_wait_all(comms.handles.data(), 3, timeout_us, ended.data());
    };
    expect_status(wait_all(WPL_DEFAULT_TIMEOUT), WPL_ERR_TRUNCATED);
    EXPECT_EQ(std::tuple(ended[0].status, ended[1].status, ended[2].status),
              std::tuple(WPL_PENDING, WPL_ERR_TRUNCATED, WPL_OK));
    EXPECT_TRUE(comms.handles[0] && !comms.handles[1] && !comms.handles[2]);
    expect_status(wait_all(us(3ms)), WPL_ERR_TIMEOUT);
    expect_status(ended[0].status, WPL_PENDING);
    self.signal(0);
    expect_ok(wait_all(WPL_DEFAULT_TIMEOUT));
    expect_message(ended[0], 0, 0, ThreeComms::kBytes);
    for (std::size_t i = 0; i < 3; ++i) {
      comms.payloads[i].expect(i);
    }
    self.sync();
  });
}

TEST(Waiting, TheTimeoutSettingBoundsEveryWait) {
  run({.settings = "timeout = 20 ms"}, [](Rank& self) {
    if (self.rank() == 1) {
      return;
    }
    Payload buffer(100 * kKiB);
    const Words receive{"receive from rank 1 with tag 7", "no matching message"};
    expect_status(send(self, buffer, 1, 7), WPL_ERR_TIMEOUT, {"send to rank 1 with tag 7"});
    expect_status(recv(self, buffer, 1, 7), WPL_ERR_TIMEOUT, receive);
    expect_status(wpl_probe(self.handle(), 1, 7, WPL_DEFAULT_TIMEOUT, nullptr), WPL_ERR_TIMEOUT,
                  receive);
    std::size_t count = 0;
    const warpline::Queue queue;
    wpl_request* request = irecv(self, buffer, 1, 7, With().queue(queue.handle()));
    Completion completion{};
    expect_status(await(request), WPL_ERR_TIMEOUT, receive);
    expect_status(wpl_wait_any(&request, 1, WPL_DEFAULT_TIMEOUT, &count, nullptr), WPL_ERR_TIMEOUT,
                  receive);
    expect_status(wpl_wait_all(&request, 1, WPL_DEFAULT_TIMEOUT, nullptr), WPL_ERR_TIMEOUT,
                  receive);
    expect_status(wpl_queue_wait(queue.handle(), &completion, 1, WPL_DEFAULT_TIMEOUT, &count),
                  WPL_ERR_TIMEOUT, receive);
    expect_ok(wpl_abandon(request));
    expect_status(wpl_barrier(self.handle(), WPL_DEFAULT_TIMEOUT), WPL_ERR_TIMEOUT,
                  {"barrier", "rank 1"});
  });
}

TEST(Waiting, ForeverOutlastsTheTimeoutSetting) {
  run({.settings = "timeout = 1 ms"}, [](Rank& self) {
    Payload buffer(8);
    self.sync();
    if (self.rank() == 0) {
      self.comm().probe(1, 0, warpline::kForever);
      self.comm().recv(buffer, 1);
      self.comm().recv(buffer, 1, 0, {.timeout = warpline::kForever});
      buffer.expect(1);
    }
    for (std::uint64_t number = 0; self.rank() == 1 && number < 2; ++number) {
      std::this_thread::sleep_for(30ms);
      self.comm().send(Payload::of(number, 8), 0);
    }
  });
}

TEST(Waiting, NoTimeLeftIsATimeoutEverywhereAndOnlyALookIsPending) {
  run({.ranks = 1}, [](Rank& self) {
    Payload buffer(8);
    const warpline::Queue queue;
    wpl_request* request = irecv(self, buffer, 0, 7, With().queue(queue.handle()));
    const std::uint64_t word = 0;
    Completion completion{};
    std::size_t count = 0;
    for (const std::int64_t timeout_us : {INT64_C(0), WPL_NO_WAIT}) {
      const wpl_status wanted = timeout_us == 0 ? WPL_ERR_TIMEOUT : WPL_PENDING;
      expect_status(wpl_probe(self.handle(), 0, 7, timeout_us, nullptr), wanted);
      expect_status(wpl_queue_wait(queue.handle(), &completion, 1, timeout_us, &count), wanted);
      expect_status(wpl_wait_word(self.handle(), &word, 1, 0, WPL_WORD_EQUAL, timeout_us, nullptr),
                    wanted);
    }
    expect_status(wpl_wait(&request, 0, nullptr), WPL_ERR_TIMEOUT);
    expect_invalid(wpl_wait(&request, WPL_NO_WAIT, nullptr), {"does not take", "WPL_NO_WAIT"});
    expect_ok(wpl_abandon(request));
  });
}

// What would send the wrong length, or dangle, does not compile.
static_assert(!std::constructible_from<warpline::ConstBuffer, float*, std::size_t>);
static_assert(std::constructible_from<warpline::ConstBuffer, char*, std::size_t>);
static_assert(!std::constructible_from<warpline::ConstBuffer, std::vector<float>>);
static_assert(!std::constructible_from<warpline::ConstElements, std::vector<float>>);

TEST(Waiting, TheCxxLayersErrorDescribesATruncatedMessage) {
  run({}, [](Rank& self) {
    if (self.rank() == 1) {
      return self.comm().send(std::vector<float>(10), 0, 7);
    }
    std::array<float, 2> room{};
    try {
      self.comm().recv(room, kAnySource, kAnyTag);
      ADD_FAILURE() << "it was not truncated";
    } catch (const warpline::Error& error) {
      const Completion ended = error.completion().value_or(Completion{});
      EXPECT_EQ(std::tuple(ended.peer, ended.tag, ended.message_bytes), std::tuple(1, 7U, 40U));
    }
  });
}

TEST(Waiting, TheCxxLayerThrowsAndAbandonsWhileUnwinding) {
  run({}, [](Rank& self) {
    if (self.rank() == 0) {
      self.await_signal(1);
      self.comm().send(Payload::of(1, 8), 1);
      return;
    }
    Payload given_up(8);
    try {
      self.comm().irecv(given_up, 0).wait(1ms);
      ADD_FAILURE() << "nothing was sent yet";
    } catch (const warpline::Error& error) {
      EXPECT_EQ(error.status(), WPL_ERR_TIMEOUT);
      EXPECT_STREQ(error.what(), wpl_last_error());
    }
    self.signal(0);
    expect_arrival(self, 0, 0, 1, 8);
    given_up.expect_blank();
  });
}

}  // namespace
}  // namespace suite
