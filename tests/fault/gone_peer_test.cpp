// A rank that has gone fails what is sent to it, however little else the sender does. What it had
// sent itself is not lost with it.
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "harness/checks.hpp"
#include "harness/system.hpp"
#include "harness/transports.hpp"

namespace suite {
namespace {

/// Far longer than the library needs, so that a busy machine does not fail the tests.
constexpr auto kTimeForNews = 300ms;

enum class Departure { kDeath, kClose, kAbort };

Job job_with(Departure departure) {
  return {.victims = departure == Departure::kDeath ? std::vector{1} : std::vector<int>{}};
}

/// Rank 1 goes. Rank 0 returns true once it has, and makes no call meanwhile.
bool outlive_rank_1(Rank& self, Departure departure) {
  self.sync();
  if (self.rank() == 0) {
    departure == Departure::kDeath ? self.await_death(1) : self.await_signal(1);
    return true;
  }
  if (departure == Departure::kDeath) {
    die();
  }
  departure == Departure::kClose ? self.close() : self.comm().abort("enough");
  self.signal(0);
  return false;
}

TEST(FaultGonePeer, FailsTheFirstSendOfARankThatOnlySends) {
  for (const Departure departure : {Departure::kDeath, Departure::kClose, Departure::kAbort}) {
    for (const bool has_talked : {true, false}) {
      SCOPED_TRACE(fmt::format("departure {}, talked {}", static_cast<int>(departure), has_talked));
      run_on_every_link(job_with(departure), [&](Rank& self) {
        if (has_talked) {
          expect_usable(self);
        }
        if (outlive_rank_1(self, departure)) {
          std::this_thread::sleep_for(kTimeForNews);
          expect_status(send(self, Payload::of(1, 8), 1, 0), WPL_ERR_PEER_LOST, {"rank 1"});
        }
      });
    }
  }
}

TEST(FaultGonePeer, FailsMappedAccessesAtOnce) {
  for (const Departure departure : {Departure::kDeath, Departure::kClose, Departure::kAbort}) {
    Job job = job_with(departure);
    job.transport = "shm";
    run(job, [&](Rank& self) {
      const auto region = warpline::Region::allocate(4096, {.context = self.context()});
      wpl_region_key key{};
      if (self.rank() == 1) {
        expect_ok(wpl_region_key_create(region.handle(), self.handle(), &key));
      }
      key = self.value_of(1, key);
      wpl_window* window = nullptr;
      std::uint64_t word = 0;
      if (self.rank() == 0) {
        expect_ok(wpl_window_from_key(self.handle(), &key, &window));
        expect_ok(wpl_iput(window, &word, 8, 1, 0, nullptr, nullptr));
      }
      if (!outlive_rank_1(self, departure)) {
        self.await_signal(0);  // Its region lives on.
        return;
      }
      const std::array reasons{"died", "closed the comm", "enough"};
      const char* const reason = reasons.at(static_cast<std::size_t>(departure));
      expect_status(wpl_iput(window, &word, 8, 1, 0, nullptr, nullptr), WPL_ERR_PEER_LOST,
                    {reason});
      expect_status(wpl_iget(window, &word, 8, 1, 0, nullptr, nullptr), WPL_ERR_PEER_LOST,
                    {reason});
      expect_status(wpl_iatomic(window, WPL_ATOMIC_ADD, 0, 1, &word, 1, 0, nullptr, nullptr),
                    WPL_ERR_PEER_LOST, {reason});
      expect_status(send(self, Payload::of(1, 8), 1, 0), WPL_ERR_PEER_LOST, {reason});
      wpl_window_destroy(window);
      self.signal(1);
    });
  }
}

TEST(FaultGonePeer, IsNoticedInAContextThatAChildHasInherited) {
  run({.ranks = 1, .connected = false}, [](Rank& /*self*/) {
    const warpline::Context context("transport = shm");
    warpline::Comm::from_id(warpline::Comm::create_id(), 0, 1, {.context = &context}).close();
    const std::string id = warpline::Comm::create_id();
    const pid_t child = fork_beside_threads();
    warpline::Comm comm = warpline::Comm::from_id(id, child == 0 ? 1 : 0, 2, {.context = &context});
    comm.barrier();
    if (child == 0) {
      die();
    }
    waitpid(child, nullptr, 0);
    expect_status(wpl_send(comm.handle(), nullptr, 0, 1, 0, nullptr), WPL_ERR_PEER_LOST);
  });
}

TEST(FaultGonePeer, GivesItsReasonForClosing) {
  run_on_every_link({.connected = false}, [](Rank& self) {
    const std::string id = self.agree_on_id();
    wpl_comm_options options{};
    options.struct_bytes = sizeof options;
    options.rank = self.rank();
    options.size = 2;
    options.id = id.c_str();
    wpl_comm* comm = nullptr;
    expect_ok(wpl_comm_create(nullptr, &options, &comm));
    expect_ok(wpl_barrier(comm, WPL_DEFAULT_TIMEOUT));
    if (self.rank() == 0) {
      expect_status(wpl_recv(comm, nullptr, 0, 1, 0, nullptr, nullptr), WPL_ERR_PEER_LOST,
                    {"rank 1 closed the comm: division by zero"});
    }
    expect_invalid(wpl_comm_close(comm, nullptr, 2), {"flags"});
    expect_ok(wpl_comm_close(comm, "division by zero", WPL_CLOSE_UNCHECKED));
  });
}

TEST(FaultGonePeer, IsReportedUnneededOnlyIfItWentInDisorder) {
  enum class Way { kLeave, kCalmAbort, kTroubledAbort, kDeath };
  for (const Way way : {Way::kLeave, Way::kCalmAbort, Way::kTroubledAbort, Way::kDeath}) {
    run_on_every_link({.victims = {1}}, [&](Rank& self) {
      self.comm().barrier();
      self.sync();
      if (self.rank() == 1) {
        Payload never(8);
        if (way == Way::kLeave) {
          expect_ok(wpl_comm_leave(self.handle()));
          expect_status(send(self, never, 0, 0), WPL_ERR_ABORTED, {"has left"});
        } else if (way == Way::kTroubledAbort) {
          static_cast<void>(irecv(self, never, 0, 0));
        }
        if (way != Way::kDeath) {
          self.comm().abort(std::string(300, 'x').c_str());
        }
        die();
      }
      expect_status(wpl_recv(self.handle(), nullptr, 0, 1, 0, nullptr, nullptr), WPL_ERR_PEER_LOST);
      const wpl_departure wanted = way == Way::kDeath           ? WPL_DEPARTURE_DIED
                                   : way == Way::kTroubledAbort ? WPL_DEPARTURE_ABORTED
                                                                : WPL_DEPARTURE_ORDERLY;
      wpl_departure departure = 99;
      const wpl_status status = wpl_comm_check_peers(self.handle(), &departure);
      wanted == WPL_DEPARTURE_ORDERLY ? expect_ok(status)
                                      : expect_status(status, WPL_ERR_PEER_LOST, {"rank 1"});
      EXPECT_EQ(departure, wanted);
    });
  }
}

TEST(FaultGonePeer, DeliversItsEndedSendsIfItExitsWithoutClosing) {
  for (const auto& [count, bytes] : {std::pair<int, std::size_t>{1, 8}, {100, 8}, {20, 30'000}}) {
    run_on_every_link({.victims = {1}}, [count = count, bytes = bytes](Rank& self) {
      if (self.rank() == 0) {
        self.comm().send({}, 1, 1);  // Closing a socket with this unread would reset it.
        for (int i = 0; i < count; ++i) {
          expect_arrival(self, 1, 0, i, bytes);
        }
        expect_status(wpl_recv(self.handle(), nullptr, 0, 1, 0, nullptr, nullptr),
                      WPL_ERR_PEER_LOST, {"exited without closing"});
        return;
      }
      expect_ok(wpl_probe(self.handle(), 0, 1, WPL_DEFAULT_TIMEOUT, nullptr));
      for (int i = 0; i < count; ++i) {
        self.comm().send(Payload::of(i, bytes), 0);
      }
      exit_and_die();
    });
  }
}

void fail_to_deliver_last_sends(bool destroys_comm) {
  const std::string output = run({.ranks = 1, .connected = false, .may_print = true}, [&](Rank&) {
    const std::string id = warpline::Comm::create_id();
    const auto start = [&](int rank) {
      const pid_t child = checked(fork(), "fork");
      if (child != 0) {
        return child;
      }
      static const warpline::Context& context =
          *new warpline::Context("transport = tcp; network_timeout = 1 s");
      static warpline::Comm& comm =
          *new warpline::Comm(warpline::Comm::from_id(id, rank, 2, {.context = &context}));
      comm.barrier();
      if (rank == 0) {
        raise(SIGSTOP);
      }
      static const std::array<std::byte, 200 * kKiB> kBytes{};
      while (wpl_send(comm.handle(), kBytes.data(), kBytes.size(), 0, 0, With().timeout(300ms)) ==
             WPL_OK) {
      }
      if (destroys_comm) {
        delete &comm;
      }
      std::exit(0);
    };
    const pid_t stopped = start(0);
    const pid_t sender = start(1);
    int status = 0;
    waitpid(sender, &status, 0);
    EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) == 1) << status;
    kill(stopped, SIGKILL);
    waitpid(stopped, nullptr, 0);
  });
  EXPECT_NE(output.find("warpline: rank 1: closing a comm:"), std::string::npos) << output;
}

TEST(FaultGonePeer, ThatCannotDeliverAtExitSaysSoAndDoesNotExitWithZero) {
  fail_to_deliver_last_sends(false);
}

TEST(FaultGonePeer, ThatCannotDeliverInADestructorSaysSoAndDoesNotExitWithZero) {
  fail_to_deliver_last_sends(true);
}

}  // namespace
}  // namespace suite
