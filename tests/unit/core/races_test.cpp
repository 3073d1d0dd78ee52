// Threads that do everything that may be done at once. They check their bytes in any build, and
// under ThreadSanitizer they are short enough to run on every change.
#include <gtest/gtest.h>
#include <poll.h>

#include <latch>
#include <thread>
#include <warpline/stream.hpp>

#include "doubles/test_accelerator.hpp"
#include "harness/checks.hpp"
#include "harness/transports.hpp"

#ifdef __SANITIZE_THREAD__
/// Copies of an exception share their text, by a count in the standard library that it cannot see.
/// Only they use the old kind of string, which alone has this name.
extern "C" const char* __tsan_default_suppressions() {  // NOLINT
  return "race:std::runtime_error::~runtime_error\nrace:^std::string::assign\n";
}
#endif

namespace suite {
namespace {

constexpr int kRaceRounds = 12;
constexpr std::array<std::size_t, 4> kRaceBytes{8, 3000, 40 * kKiB, 260 * kKiB};

/// Runs each on a thread of its own, from the same moment.
void at_once(std::initializer_list<std::function<void()>> works) {
  std::latch ready(std::ssize(works));
  std::vector<std::jthread> threads;
  for (const std::function<void()>& work : works) {
    threads.emplace_back([&] {
      ready.arrive_and_wait();
      try {
        work();
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
    });
  }
}

void race_on_every_link(bool thread_safe, const Body& body) {
  run_on_every_link({.layout = Layout::kThreads,
                     .gpu = Gpu::kDouble,
                     .settings = "spin = 50us; timeout = 40s",
                     .thread_safe = thread_safe},
                    body);
}

void swap_messages(warpline::Comm& comm, Tag tag, Kind kind) {
  const int peer = 1 - comm.rank();
  for (int round = 0; round < kRaceRounds; ++round) {
    const std::size_t bytes = kRaceBytes.at(round % kRaceBytes.size());
    const Payload out = Payload::of(tag + round, bytes, kind);
    Payload in(bytes, kind);
    Request sending = comm.isend(out, peer, tag);
    if (round % 3 == 0) {
      EXPECT_EQ(comm.probe(peer, tag).message_bytes, bytes);
    }
    comm.recv(in, round % 2 == 0 ? peer : kAnySource, tag);
    sending.wait();
    in.expect(tag + round);
  }
}

void ask_and_cancel(Rank& self) {
  Payload never(40 * kKiB);
  for (int round = 0; round < kRaceRounds; ++round) {
    const warpline::Region region(never, {.context = self.context()});
    EXPECT_TRUE(self.comm().irecv(never, kAnySource, 900).cancel());
    EXPECT_TRUE(self.comm().isend(never, self.peer(), 901, {Protocol::kDirect}).cancel());
    EXPECT_FALSE(self.comm().query_path(never, self.peer()).path.empty());
    EXPECT_LT(self.comm().counters().size(), 100U);
  }
}

void reduce_in_turn(warpline::Comm& comm) {
  for (int round = 0; round < kRaceRounds; ++round) {
    std::vector<int> values(round % 2 == 0 ? 3 : 20'000, round + comm.rank());
    comm.run(warpline::allreduce(values));
    EXPECT_EQ(values.back(), 2 * round + 1);
  }
}

/// Each rank exposes a region, and works on the other's.
void access_peer(Rank& self, Tag tag, Kind kind) {
  constexpr std::size_t kBytes = 40 * kKiB;
  warpline::Comm& comm = self.comm();
  const Payload exposed(kBytes + 8, kind);
  const warpline::Region region(exposed, {.context = self.context()});
  std::array keys{comm.key_of(region), warpline::RegionKey{}};
  comm.send(keys[0].bytes, self.peer(), tag);
  comm.recv(keys[1].bytes, self.peer(), tag);
  warpline::Window window = warpline::Window::from_key(comm, keys[1]);
  window.swap(0, self.peer(), kBytes);
  for (int round = 0; round < kRaceRounds / 2; ++round) {
    const Payload out = Payload::of(round, kBytes, kind);
    Payload in(kBytes, kind);
    window.post_put(out, self.peer(), 0, {.signal = warpline::Signal{kBytes}});
    window.flush();
    window.iget(in, self.peer(), 0).wait();
    in.expect(round);
    EXPECT_EQ(window.fetch_add(1, self.peer(), kBytes), 2U * round + 1);
  }
  comm.send({}, self.peer(), tag);
  comm.recv({}, self.peer(), tag);
}

void swap_on_a_stream(Rank& self, Tag tag) {
  TestStreams& streams = TestAccelerator::current().streams();
  const wpl_stream handle = streams.create(true);
  warpline::Stream stream(self.comm(), handle);
  for (const std::size_t bytes : kRaceBytes) {
    Payload buffer = Payload::of(bytes + self.rank(), bytes, Kind::kDouble);
    Payload in(bytes, Kind::kDouble);
    for (const int sender : {0, 1}) {
      sender == self.rank() ? stream.send(buffer, self.peer(), tag) : stream.recv(in, sender, tag);
    }
    streams.synchronize(handle);
    in.expect(bytes + self.peer());
  }
  streams.destroy(handle);
  self.comm().check_port();
}

TEST(Races, MessagesCollectivesAndQueriesShareAThreadSafeComm) {
  race_on_every_link(true, [](Rank& self) {
    at_once({[&] { swap_messages(self.comm(), 100, Kind::kHost); },
             [&] { swap_messages(self.comm(), 200, Kind::kDouble); },
             [&] { reduce_in_turn(self.comm()); }, [&] { ask_and_cancel(self); }});
  });
}

TEST(Races, WindowsComeAndGoBesideMessages) {
  race_on_every_link(true, [](Rank& self) {
    at_once({[&] { access_peer(self, 1, Kind::kHost); },
             [&] { access_peer(self, 2, Kind::kDouble); },
             [&] { swap_messages(self.comm(), 100, Kind::kHost); }});
  });
}

TEST(Races, StreamsShareACommWithTheHost) {
  race_on_every_link(true, [](Rank& self) {
    at_once({[&] { swap_on_a_stream(self, 1); }, [&] { swap_on_a_stream(self, 2); },
             [&] { swap_messages(self.comm(), 100, Kind::kHost); }});
  });
}

TEST(Races, TheProgressThreadSharesAPlainCommWithItsOwner) {
  race_on_every_link(false, [](Rank& self) {
    access_peer(self, 1, Kind::kHost);
    swap_on_a_stream(self, 2);
    swap_messages(self.comm(), 100, Kind::kDouble);
  });
}

TEST(Races, CommsOfOneContextComeAndGo) {
  race_on_every_link(false, [](Rank& self) {
    const auto use = [&](const std::string& id) {
      warpline::Comm comm = warpline::Comm::from_id(id, self.rank(), 2, {self.context()});
      warpline::Comm part = comm.split(0).value();
      reduce_in_turn(part);
    };
    const std::array ids{self.agree_on_id(), self.agree_on_id()};
    at_once({[&] { use(ids[0]); }, [&] { use(ids[1]); },
             [&] { swap_messages(self.comm(), 100, Kind::kDouble); }});
  });
}

TEST(Races, AQueueIsFilledAndEmptiedByOtherThreads) {
  race_on_every_link(true, [](Rank& self) {
    warpline::Queue queue;
    const int fd = queue.fd();
    std::vector<std::array<int, 1>> values(2 * kRaceRounds, {self.rank()});
    std::atomic<int> ended = 0;
    const auto post = [&] {
      for (int round = 0; round < kRaceRounds; ++round) {
        self.comm().irecv(values.at(2 * round), self.peer(), round, queue, &values.at(2 * round));
        self.comm().isend(values.at(2 * round + 1), self.peer(), round, queue, nullptr);
      }
    };
    const auto take = [&] {
      for (std::array<Completion, 2> room{}; ended != std::ssize(values);) {
        pollfd entry{fd, POLLIN, 0};
        poll(&entry, 1, 1);
        for (const Completion& each : queue.wait(room, 0us)) {
          const auto* const received = static_cast<const int*>(each.cookie);
          EXPECT_TRUE(each.status == WPL_OK && (received == nullptr || *received == self.peer()));
          ++ended;
        }
      }
    };
    at_once({post, take, take});
  });
}

TEST(Races, AnAbortMeetsWorkAtAnyPoint) {
  for (const bool thread_safe : {false, true}) {
    race_on_every_link(thread_safe, [&](Rank& self) {
      for (int round = 0; round < 4; ++round) {
        warpline::Comm comm = self.make_comm(thread_safe);
        const auto work = [&] {
          try {
            for (;;) {
              swap_messages(comm, 100, round % 2 == 0 ? Kind::kHost : Kind::kDouble);
            }
          } catch (const warpline::Error& error) {
            EXPECT_TRUE(error.status() == WPL_ERR_ABORTED || error.status() == WPL_ERR_PEER_LOST)
                << error.what();
          }
        };
        const auto abort = [&] {
          std::this_thread::sleep_for(round * 3ms);
          comm.abort("enough");
        };
        at_once({work, abort, abort});
      }
    });
  }
}

}  // namespace
}  // namespace suite
