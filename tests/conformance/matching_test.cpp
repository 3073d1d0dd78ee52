// Which receive gets which message: order, tags, wildcards, probes and sends to oneself.
#include <deque>
#include <list>
#include <map>
#include <random>

#include "harness/routes.hpp"

namespace suite {
namespace {

// ---- Order ----

/// Messages with one tag, whose sizes, protocols and kinds of memory make them take every path.
void exchange_mixture(Rank& self, Kind device, bool late) {
  constexpr std::array<std::size_t, 7> kSizes{300 * kKiB, 8, 20'000, 0, 40 * kKiB, 48, 1000};
  constexpr std::array kProtocols{Protocol::kAuto, Protocol::kDirect, Protocol::kBuffered};
  constexpr std::size_t kCount = 2 * kSizes.size() * kProtocols.size();
  std::vector<Payload> payloads;
  for (std::size_t i = 0; i < kCount; ++i) {
    const std::size_t bytes = kSizes.at(i % kSizes.size());
    payloads.push_back(self.rank() == 0 ? Payload::of(i, bytes, i % 2 == 0 ? device : Kind::kHost)
                                        : Payload(bytes, i % 5 < 2 ? device : Kind::kHost));
  }
  std::vector<Request> requests;
  if (self.rank() == 0) {
    self.await_signal(1);
    for (std::size_t i = 0; i < kCount; ++i) {
      requests.push_back(
          self.comm().isend(payloads[i], 1, 5, {.protocol = kProtocols.at(i % kProtocols.size())}));
    }
    warpline::wait_all(requests);
    return;
  }
  if (late) {
    self.signal(0);
    self.progress_for(20ms);
  }
  for (std::size_t i = 0; i < kCount; ++i) {
    requests.push_back(
        self.comm().irecv(payloads[i], i % 3 == 1 ? kAnySource : 0, i % 4 == 2 ? kAnyTag : 5));
  }
  if (!late) {
    self.signal(0);
  }
  for (std::size_t i = kCount; i-- > 0;) {
    expect_message(requests[i].wait(), 0, 5, payloads[i].size());
    payloads[i].expect(i);
  }
}

class Order : public RouteTest {};
SUITE_ON_EVERY_PLATFORM(Order);

TEST_P(Order, HoldsAcrossProtocolsAndKindsOfMemory) {
  const Platform& platform = GetParam();
  run(platform.job(), [&](Rank& self) {
    for (const Transport& transport : transports(platform.nic())) {
      self.reconnect(transport.settings());
      for (const bool late : {false, true}) {
        const Step step(self, fmt::format("{}, {}", transport.name, late ? "late" : "early"));
        exchange_mixture(self, routes(platform.gpu).front().from, late);
      }
    }
  });
}

// ---- Tags and wildcards ----

TEST(Matching, UsesAll64BitsOfATag) {
  run({}, [](Rank& self) {
    std::vector<Tag> tags{0, kAnyTag - 1, kAnyTag >> 1, 0xffffffff};
    for (int bit = 0; bit < 64; ++bit) {
      tags.push_back(Tag{1} << bit);
    }
    for (const std::size_t bytes : {8, 200}) {
      for (std::size_t i = 0; i < tags.size(); ++i) {
        if (self.rank() == 0) {
          self.comm().send(Payload::of(tags[i], bytes), 1, tags[i]);
        } else {
          const Tag tag = tags[tags.size() - 1 - i];
          expect_arrival(self, 0, tag, tag, bytes);
        }
      }
    }
  });
}

TEST(Matching, KeepsCommsApart) {
  run({}, [](Rank& self) {
    warpline::Comm other = self.make_comm();
    if (self.rank() == 0) {
      self.comm().send(Payload::of(1, 8), 1, 7);
      other.send(Payload::of(2, 8), 1, 7);
      self.await_signal(1);
      return;
    }
    self.comm().probe(0, 7);
    Payload in(8);
    other.recv(in, kAnySource, kAnyTag);
    in.expect(2);
    EXPECT_FALSE(other.try_probe(kAnySource, kAnyTag));
    self.signal(0);
    expect_arrival(self, 0, 7, 1, 8);
  });
}

/// The rules, at their plainest: a message goes to the earliest receive that matches, and a
/// receive takes the earliest message. Operations are known by the step that made them.
class MatchingModel {
 public:
  struct Operation {
    std::size_t step;
    int source;
    Tag tag;
  };

  void arrive(const Operation& message) {
    messages_.push_back(message);
    settle();
  }
  void post(const Operation& receive) {
    receives_.push_back(receive);
    settle();
  }
  [[nodiscard]] const Operation* message_of(std::size_t receive_step) const {
    const auto found = matches_.find(receive_step);
    return found != matches_.end() ? &found->second : nullptr;
  }
  [[nodiscard]] const std::list<Operation>& unmatched_messages() const { return messages_; }

 private:
  void settle() {
    for (auto receive = receives_.begin(); receive != receives_.end(); ++receive) {
      for (auto message = messages_.begin(); message != messages_.end(); ++message) {
        if ((receive->source == kAnySource || receive->source == message->source) &&
            (receive->tag == kAnyTag || receive->tag == message->tag)) {
          matches_.emplace(receive->step, *message);
          receives_.erase(receive);
          messages_.erase(message);
          return;
        }
      }
    }
  }

  std::list<Operation> receives_;
  std::list<Operation> messages_;
  std::map<std::size_t, Operation> matches_;
};

/// Ranks 1 and 2 send and rank 0 receives, in an order that all three draw from one seed.
class MatchingScript {
 public:
  MatchingScript(Rank& self, unsigned seed) : self_(self), random_(seed) {}

  void play() {
    constexpr std::size_t kSteps = 240;
    for (std::size_t step = 0; step < kSteps; ++step) {
      const int source = 1 + static_cast<int>(random_() % 2);
      const Tag tag = random_() % 4;
      // Sends lead at first and receives later, so that both queues get long.
      if (random_() % 4 < (step < kSteps / 3 ? 3U : 1U)) {
        send({step, source, tag});
      } else {
        const int wanted_source = random_() % 4 == 0 ? kAnySource : source;
        post({step, wanted_source, random_() % 4 == 0 ? kAnyTag : tag});
      }
    }
    for (const auto& message : std::list(model_.unmatched_messages())) {
      post({kSteps + message.step, kAnySource, kAnyTag});
    }
    for (Pending& pending : pending_) {
      finish(pending);
    }
    self_.comm().barrier();
  }

 private:
  static constexpr std::array<std::size_t, 3> kSizes{16, 700, 33 * kKiB};

  struct Pending {
    std::size_t step;
    Payload payload;
    Request request;
  };

  /// Rank 0 asks for each message and takes it in, so that their order of arrival is known.
  void send(const MatchingModel::Operation& message) {
    model_.arrive(message);
    if (self_.rank() == 0) {
      self_.signal(message.source);
      self_.await_signal(message.source);
      self_.progress_for(0us);
    } else if (self_.rank() == message.source) {
      self_.await_signal(0);
      Payload out = Payload::of(message.step, kSizes.at(message.step % kSizes.size()));
      Request request = self_.comm().isend(out, 0, message.tag);
      pending_.push_back({message.step, std::move(out), std::move(request)});
      self_.signal(0);
    }
  }

  void post(const MatchingModel::Operation& receive) {
    model_.post(receive);
    if (self_.rank() == 0) {
      Payload in(kSizes.back());
      Request request = self_.comm().irecv(in, receive.source, receive.tag);
      pending_.push_back({receive.step, std::move(in), std::move(request)});
    }
  }

  void finish(Pending& pending) {
    const Step step(self_, fmt::format("step {}", pending.step));
    if (self_.rank() != 0) {
      pending.request.wait();
    } else if (const auto* message = model_.message_of(pending.step)) {
      const std::size_t bytes = kSizes.at(message->step % kSizes.size());
      expect_message(pending.request.wait(), message->source, message->tag, bytes);
      pending.payload.expect_part(message->step, bytes);
    } else {
      EXPECT_TRUE(pending.request.cancel());
    }
  }

  Rank& self_;
  std::mt19937 random_;
  MatchingModel model_;
  std::deque<Pending> pending_;
};

TEST(Matching, WildcardsAgreeWithAModel) {
  run({.ranks = 3}, [](Rank& self) {
    for (unsigned seed = 1; seed <= 6; ++seed) {
      const Step step(self, fmt::format("seed {}", seed));
      MatchingScript(self, seed).play();
    }
  });
}

// ---- Probes ----

class Probe : public RouteTest {};
SUITE_ON_ALL_BUT_CUDA(Probe);

TEST_P(Probe, DescribesTheEarliestMatchAndLeavesIt) {
  on_every_route(
      [](Rank& self, const Route& route) {
        const Payload first = route.source(1);
        wpl_request* request = isend(self, first, 1, 10, route.options());
        self.comm().send(Payload::of(2, 5), 1, 11);
        expect_ok(await(request));
      },
      [](Rank& self, const Route& route) {
        EXPECT_EQ(self.comm().probe(0, 11).message_bytes, 5U);
        for (const Completion& seen :
             {self.comm().probe(0, 10), self.comm().probe(kAnySource, 10),
              self.comm().probe(0, kAnyTag), self.comm().try_probe(kAnySource, kAnyTag).value()}) {
          EXPECT_EQ(std::tuple(seen.peer, seen.tag, seen.message_bytes),
                    std::tuple(0, 10, route.bytes));
        }
        expect_arrival(self, 0, 10, 1, route.bytes, route.to);
        EXPECT_FALSE(self.comm().try_probe(0, 10));
        expect_arrival(self, 0, 11, 2, 5);
      });
}

TEST(Matching, ProbeSeesNothingThatAReceiveHasClaimed) {
  run({}, [](Rank& self) {
    if (self.rank() == 0) {
      self.await_signal(1);
      self.comm().send(Payload::of(1, 8), 1, 1);
      self.comm().send(Payload::of(2, 8), 1, 2);
      return;
    }
    expect_status(wpl_probe(self.handle(), 0, 1, WPL_NO_WAIT, nullptr), WPL_PENDING);
    expect_status(wpl_probe(self.handle(), 0, 1, us(5ms), nullptr), WPL_ERR_TIMEOUT);
    Payload in(8);
    Request receive = self.comm().irecv(in, 0, 1);
    self.signal(0);
    EXPECT_EQ(self.comm().probe(kAnySource, kAnyTag).tag, 2U);
    expect_ok(wpl_probe(self.handle(), 0, 2, WPL_NO_WAIT, nullptr));
    expect_status(wpl_probe(self.handle(), 1, kAnyTag, WPL_NO_WAIT, nullptr), WPL_PENDING);
    receive.wait();
    in.expect(1);
  });
}

// ---- To oneself ----

void send_to_self(Rank& self, const Route& route) {
  const int me = self.rank();
  const Payload out = route.source(1);
  Payload early = route.destination();
  wpl_request* receiving = irecv(self, early, kAnySource, 1);
  expect_ok(send(self, out, me, 1, route.options()));
  Completion completion{};
  expect_ok(await(receiving, &completion));
  expect_message(completion, me, 1, route.bytes);
  early.expect(1);

  wpl_request* sending = isend(self, out, me, 2, route.options());
  expect_arrival(self, me, 2, 1, route.bytes, route.to);
  expect_ok(await(sending));

  // Nobody else could post the receive, so the library has to keep a copy, unless told not to.
  Payload reused = route.source(3);
  if (route.protocol == Protocol::kDirect) {
    expect_invalid(send(self, reused, me, 3, route.options()), {"direct"});
    return;
  }
  expect_ok(send(self, reused, me, 3, route.options()));
  reused.blank();
  expect_arrival(self, me, 3, 3, route.bytes, route.to);
}

class SelfSend : public RouteTest {};
SUITE_ON_EVERY_PLATFORM(SelfSend);

TEST_P(SelfSend, WorksEarlyLateAndBlocking) {
  on_every_route(send_to_self, [](Rank& /*self*/, const Route& /*route*/) {});
}

TEST(Matching, BlockingSelfSendTooLargeToBufferIsRefused) {
  run({.ranks = 1, .settings = "unexpected_limit = 1M"}, [](Rank& self) {
    self.comm().send(Payload::of(1, 500 * kKiB), 0, 1);
    expect_arrival(self, 0, 1, 1, 500 * kKiB);

    const Payload large = Payload::of(2, 513 * kKiB);
    expect_invalid(send(self, large, 0, 2), {"receive"});
    EXPECT_FALSE(self.comm().try_probe(0, kAnyTag));

    Payload in(large.size());
    Request receive = self.comm().irecv(in, 0, 2);
    self.comm().send(large, 0, 2);
    EXPECT_STREQ(receive.wait().path, "shm/direct");
    in.expect(2);
  });
}

TEST(Matching, BlockingSelfSendsPastTheLimitAreRefusedAndTheRestArrive) {
  run({.ranks = 1, .settings = "unexpected_limit = 256K"}, [](Rank& self) {
    constexpr std::size_t kBytes = 10 * kKiB;
    std::size_t sent = 0;
    wpl_status status = WPL_OK;
    while (sent < 100 && (status = send(self, Payload::of(sent, kBytes), 0, 0)) == WPL_OK) {
      ++sent;
    }
    expect_invalid(status, {"receive"});
    EXPECT_GE(sent, 10U);
    for (std::size_t i = 0; i < sent; ++i) {
      expect_arrival(self, 0, 0, i, kBytes);
    }
    EXPECT_FALSE(self.comm().try_probe(0, kAnyTag));
  });
}

TEST(Matching, EmptyMessagesNeedNoBuffer) {
  run({}, [](Rank& self) {
    for (const int other : {self.rank(), self.peer()}) {
      for (const Protocol protocol :
           {Protocol::kAuto, Protocol::kInline, Protocol::kBuffered, Protocol::kDirect}) {
        Request sending = self.comm().isend({nullptr, 0}, other, 4, {.protocol = protocol});
        expect_message(self.comm().recv({nullptr, 0}, other, 4), other, 4, 0);
        sending.wait();
      }
    }
    self.comm().barrier();
    EXPECT_FALSE(self.comm().try_probe(kAnySource, kAnyTag));
  });
}

}  // namespace
}  // namespace suite
