// Timeouts, cancelling and abandoning: the buffer is free at once, and no message is lost or torn.
#include <deque>
#include <random>
#include <thread>

#include "harness/gpu.hpp"
#include "harness/routes.hpp"

namespace suite {
namespace {

/// Widely spread, so that attempts end before, during and after a transfer on any machine.
constexpr std::array kDelays{1us, 30us, 100us, 300us, 1000us, 3000us};

constexpr std::size_t kMarkerBytes = 3;

/// Receives message `number` if it comes before the marker, which has the same tag.
bool arrives_before_marker(Rank& self, const Route& route, std::uint64_t number) {
  Payload in = route.destination();
  if (self.comm().recv(in, 0, 0).bytes == kMarkerBytes) {
    return false;
  }
  in.expect(number);
  expect_arrival(self, 0, 0, 0, kMarkerBytes);
  return true;
}

void send_marker(Rank& self) { self.comm().send(Payload::of(0, kMarkerBytes), 1, 0); }

class EndingEarly : public RouteTest {};
SUITE_ON_EVERY_PLATFORM(EndingEarly);

/// Returns whether `in` holds the message. If not, the receive is over and the message kept.
bool receive_or_give_up(Rank& self, Payload& in, std::chrono::microseconds delay, bool abandon) {
  wpl_status status = WPL_OK;
  if (abandon) {
    wpl_request* request = irecv(self, in, 0, 0);
    status = wpl_wait(&request, us(delay), nullptr);
    expect_ok(wpl_abandon(request));
  } else {
    status = recv(self, in, 0, 0, With().timeout(delay));
  }
  if (status != WPL_OK) {
    expect_status(status, WPL_ERR_TIMEOUT);
  }
  return status == WPL_OK;
}

/// In even rounds the sender stays out of the library, so a receive is stuck half way. The message
/// that it gives back must keep its place before the marker.
TEST_P(EndingEarly, AReceiveThatGivesUpLosesNothingAndFreesItsBuffer) {
  on_every_route(
      [](Rank& self, const Route& route) {
        Payload out = route.source(0);
        for (std::size_t round = 0; round < 2 * kDelays.size(); ++round) {
          out.fill(round);
          wpl_request* request = isend(self, out, 1, 0, route.options());
          send_marker(self);
          self.signal(1);
          if (round % 2 == 0) {
            self.await_signal(1);
          }
          expect_ok(await(request));
        }
      },
      [](Rank& self, const Route& route) {
        Payload first = route.destination();
        for (std::size_t round = 0; round < 2 * kDelays.size(); ++round) {
          const Step step(self, fmt::format("round {}", round));
          self.await_signal(0);
          const bool received =
              receive_or_give_up(self, first, kDelays.at(round / 2), round % 4 >= 2);
          if (received) {
            first.expect(round);
          }
          first.blank();
          if (round % 2 == 0) {
            self.signal(0);
          }
          if (!received) {
            expect_arrival(self, 0, 0, round, route.bytes, route.to);
          }
          expect_arrival(self, 0, 0, 0, kMarkerBytes);
          first.expect_blank();
        }
      });
}

/// In the first two rounds the receiver stays out of the library until the sender has given up.
TEST_P(EndingEarly, ASendThatGivesUpArrivesWholeOrNotAtAll) {
  constexpr std::size_t kRounds = 2 * kDelays.size();
  on_every_route(
      [](Rank& self, const Route& route) {
        Payload out = route.source(0);
        for (std::size_t round = 0; round < kRounds; ++round) {
          out.fill(round);
          self.sync();
          const std::chrono::microseconds delay = kDelays.at(round / 2);
          wpl_status status = WPL_OK;
          if (round % 2 == 0) {
            status = send(self, out, 1, 0, route.options().timeout(delay));
          } else {
            wpl_request* request = isend(self, out, 1, 0, route.options());
            status = wpl_wait(&request, us(delay), nullptr);
            expect_ok(wpl_abandon(request));
          }
          out.blank();
          if (status != WPL_OK || (round < 2 && route.needs_receive)) {
            expect_status(status, WPL_ERR_TIMEOUT);
          }
          if (round < 2) {
            self.signal(1);
          }
          send_marker(self);
          bool arrived = false;
          self.comm().recv(std::span(&arrived, 1), 1, 1);
          EXPECT_TRUE(arrived || status != WPL_OK) << "round " << round;
        }
      },
      [](Rank& self, const Route& route) {
        for (std::size_t round = 0; round < kRounds; ++round) {
          const Step step(self, fmt::format("round {}", round));
          self.sync();
          if (round < 2) {
            self.await_signal(0);
          }
          const bool arrived = arrives_before_marker(self, route, round);
          self.comm().send(std::span(&arrived, 1), 0, 1);
        }
      });
}

class Cancelling : public RouteTest {};
SUITE_ON_ALL_BUT_CUDA(Cancelling);

/// In round 0 the receiver posts nothing until the send has ended. After that they race.
TEST_P(Cancelling, ACancelledSendIsDeliveredExactlyIfItEndedWell) {
  on_every_route(
      [](Rank& self, const Route& route) {
        Payload out = route.source(0);
        for (std::size_t round = 0; round < kDelays.size(); ++round) {
          out.fill(round);
          self.sync();
          wpl_request* request = isend(self, out, 1, 0, route.options());
          std::this_thread::sleep_for(kDelays.at(round));
          expect_ok(wpl_cancel(request));
          expect_ok(wpl_cancel(request));
          const wpl_status status = await(request);
          out.blank();
          if (status != WPL_OK || (round == 0 && route.needs_receive)) {
            expect_status(status, WPL_ERR_CANCELLED);
          }
          if (round == 0) {
            self.signal(1);
          }
          send_marker(self);
          bool arrived = false;
          self.comm().recv(std::span(&arrived, 1), 1, 1);
          EXPECT_EQ(arrived, status == WPL_OK) << "round " << round;
        }
      },
      [](Rank& self, const Route& route) {
        for (std::size_t round = 0; round < kDelays.size(); ++round) {
          self.sync();
          if (round == 0) {
            self.progress_until_signal(0);
          }
          const bool arrived = arrives_before_marker(self, route, round);
          self.comm().send(std::span(&arrived, 1), 0, 1);
        }
      });
}

TEST_P(Cancelling, AReceiveCanBeCancelledUntilItIsMatched) {
  on_every_route(
      [](Rank& self, const Route& route) {
        self.await_signal(1);
        expect_ok(send(self, route.source(1), 1, 0, route.options()));
      },
      [](Rank& self, const Route& route) {
        Payload cancelled = route.destination();
        for (const auto& [source, tag] : {std::pair(0, Tag{0}), std::pair(kAnySource, kAnyTag)}) {
          wpl_request* request = irecv(self, cancelled, source, tag);
          expect_ok(wpl_cancel(request));
          Completion completion{};
          expect_status(await(request, &completion), WPL_ERR_CANCELLED);
          EXPECT_EQ(completion.bytes, 0U);
          EXPECT_STREQ(completion.path, "");
        }
        self.signal(0);
        self.comm().probe(0, 0);
        Payload matched = route.destination();
        EXPECT_FALSE(self.comm().irecv(matched, 0, 0).cancel());
        matched.expect(1);
        cancelled.expect_blank();
      });
}

// ---- While the receiver is reading ----

TEST(Withdrawal, VoidsACopyThatIsUnderWayOnTheGpu) {
  run({.gpu = Gpu::kDouble}, [](Rank& self) {
    Payload payload = Payload::of(1, 100 * kKiB, Kind::kDouble);
    if (self.rank() == 0) {
      wpl_request* request = isend(self, payload, 1, 0);
      self.await_signal(1);
      expect_ok(wpl_abandon(request));
      payload.blank();
      self.signal(1);
      self.await_signal(1);
      send_marker(self);
      return;
    }
    wpl_request* request = receive_slowly(self, payload);
    self.signal(0);
    self.await_signal(0);
    gpu().hold_copies(false);
    self.signal(0);
    Completion completion{};
    expect_ok(await(request, &completion));
    expect_message(completion, 0, 0, kMarkerBytes);
  });
}

TEST(Withdrawal, CountsEvenIfTheLinkIsTooFullToSaySo) {
  for (const Kind kind : {Kind::kHost, Kind::kDouble}) {
    run({.gpu = Gpu::kDouble, .settings = "single_copy = on", .deadline = 10s}, [kind](Rank& self) {
      Payload payload = Payload::of(1, 100 * kKiB, kind);
      if (self.rank() == 1) {
        self.comm().probe(0, 0);
        self.sync();
        self.sync();
        wpl_request* request = irecv(self, payload, 0, 0);
        expect_status(wpl_wait(&request, us(20ms), nullptr), WPL_ERR_TIMEOUT);
        self.sync();
        Completion completion{};
        expect_ok(await(request, &completion));
        expect_message(completion, 0, 0, kMarkerBytes);
        return;
      }
      wpl_request* request = isend(self, payload, 1, 0);
      self.sync();
      while (wpl_send(self.handle(), nullptr, 0, 1, 1, With().timeout(1ms)) == WPL_OK) {
      }
      expect_ok(wpl_abandon(request));
      payload.blank();
      self.sync();
      self.sync();
      send_marker(self);
    });
  }
}

// ---- All at once ----

/// Message `i` has tag `i`, and a size that both ranks can work out.
constexpr Tag kChaosMessages = kSanitized ? 200 : 600;

std::size_t chaos_bytes(Tag tag) {
  constexpr std::array<std::size_t, 7> kSizes{8, 3000, 32 * kKiB, 40'000, 0, 300'000, 1'300'000};
  return kSizes.at(tag * tag / 3 % kSizes.size());
}

/// Keeps several sends in flight, and ends each in one of three ways. Returns how each ended,
/// with WPL_PENDING for those that were abandoned.
std::vector<wpl_status> send_chaos(Rank& self, std::mt19937& random) {
  constexpr std::array kProtocols{Protocol::kAuto, Protocol::kAuto, Protocol::kBuffered,
                                  Protocol::kDirect};
  constexpr std::size_t kWindow = 4;
  std::vector<wpl_status> fates;
  std::deque<std::pair<Payload, wpl_request*>> window;
  for (Tag tag = 0; fates.size() < kChaosMessages; ++tag) {
    if (tag < kChaosMessages) {
      Payload out = Payload::of(tag, chaos_bytes(tag), random() % 2 ? Kind::kDouble : Kind::kHost);
      wpl_request* request = isend(self, out, 1, tag, With().protocol(kProtocols.at(random() % 4)));
      window.emplace_back(std::move(out), request);
    }
    if (tag + 1 < kWindow) {
      continue;
    }
    auto& [out, request] = window.front();
    const auto ending = random() % 4;
    if (ending == 0) {
      expect_ok(wpl_abandon(request));
    } else if (ending == 1) {
      expect_ok(wpl_cancel(request));
    }
    fates.push_back(ending == 0 ? WPL_PENDING : await(request));
    out.blank();
    window.pop_front();
  }
  self.comm().send({}, 1, kChaosMessages);
  return fates;
}

/// Receives with short deadlines, into either kind of memory. Returns which messages came.
std::vector<bool> receive_chaos(Rank& self, std::mt19937& random) {
  std::array<Payload, 2> buffers{Payload(1'300'000), Payload(1'300'000, Kind::kDouble)};
  std::vector<bool> came(kChaosMessages + 1);
  // A deadline grows until it is met, so that a slow machine gets there too.
  std::chrono::microseconds patience = 1us;
  for (Tag least = 0; least <= kChaosMessages;) {
    const std::size_t which = random() % 2;
    Payload& in = buffers.at(which);
    Completion got{};
    if (recv(self, in, 0, kAnyTag, With().timeout(patience), &got) == WPL_ERR_TIMEOUT) {
      patience *= 3;
      continue;
    }
    patience = std::chrono::microseconds(1 + random() % 100);
    EXPECT_GE(got.tag, least);
    expect_message(got, 0, got.tag, got.tag < kChaosMessages ? chaos_bytes(got.tag) : 0);
    memory(which == 0 ? Kind::kHost : Kind::kDouble).read(in, [&](std::span<std::byte> image) {
      EXPECT_EQ(match_pattern(image.first(got.bytes), got.tag), got.bytes) << "tag " << got.tag;
    });
    came.at(got.tag) = true;
    least = got.tag + 1;
  }
  return came;
}

TEST(Withdrawal, MixedWithCancelsAndTimeoutsKeepsOrderAndContents) {
  for (const char* settings : {"", "single_copy = on; spin = 0; ipc_cache_entries = 1",
                               "transport = shm; unexpected_limit = 256K; spin = 20us",
                               "transport = tcp; unexpected_limit = 256K; spin = 20us"}) {
    SCOPED_TRACE(settings);
    run({.gpu = Gpu::kDouble, .settings = settings}, [](Rank& self) {
      std::mt19937 random(self.rank());
      if (self.rank() == 0) {
        self.comm().send(send_chaos(self, random), 1);
        return;
      }
      const std::vector<bool> came = receive_chaos(self, random);
      std::vector<wpl_status> fates(kChaosMessages);
      self.comm().recv(fates, 0);
      for (Tag tag = 0; tag < kChaosMessages; ++tag) {
        EXPECT_TRUE(fates[tag] == WPL_PENDING ||
                    fates[tag] == (came[tag] ? WPL_OK : WPL_ERR_CANCELLED))
            << "the send of tag " << tag << " ended with " << wpl_status_name(fates[tag]);
      }
    });
  }
}

}  // namespace
}  // namespace suite
