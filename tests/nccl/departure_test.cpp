// What a program on the NCCL library sees when a rank goes while no operation needs it.
#include <thread>

#include "nccl/nccl_rank.hpp"

namespace suite {
namespace {

class NcclDepartures : public NcclTest {
 protected:
  /// The time in which a process whose stream is held must abort, and a time well beyond it.
  static constexpr const char* kAbortTimeout = "100 ms";
  static constexpr auto kLongAfter = 300ms;

  using Play = std::function<void(NcclRank& me, ncclComm_t comm)>;

  /// Returns a rank's body, which plays on a comm that has been used, on shared memory or on TCP.
  static Body on_link(bool uses_network, const Play& play) {
    return [=](Rank& self) {
      forget_nccl_variables();
      ::setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
      ::setenv("NCCL_NET", "Socket", 1);
      ::setenv("NCCL_P2P_DISABLE", uses_network ? "1" : "0", 1);
      ::setenv("NCCL_SHM_DISABLE", uses_network ? "1" : "0", 1);
      ::setenv("WARPLINE_NCCL_ABORT_TIMEOUT", kAbortTimeout, 1);
      enter(self, [&](NcclRank& me) {
        ncclComm_t comm = me.make_comm();
        me.expect_working(comm, me.rank, me.size);
        self.sync();
        play(me, comm);
      });
    };
  }

  static Outcome launch_on_link(const Job& job, bool uses_network, const Play& play) {
    return launch(nccl_job(job), on_link(uses_network, play));
  }

  /// Passes the output of each job to `check`.
  static void play_on_both_links(const Job& job, const Play& play,
                                 const std::function<void(const std::string&)>& check = {}) {
    for (const bool uses_network : {false, true}) {
      const std::string output = run(nccl_job(job), on_link(uses_network, play));
      if (check && !IsSkipped()) {
        check(output);
      }
    }
  }

  static void outlive_rank_1(NcclRank& me, ncclComm_t comm) {
    me.self.await_death(1);
    std::this_thread::sleep_for(kLongAfter);
    EXPECT_EQ(async_error_of(comm), ncclSuccess);
    NCCL_OK(CommDestroy, comm);
  }

  /// Rank 1 ends its process by `end_process`, and rank 0 must go on with a healthy comm.
  static void expect_harmless_exit(bool uses_network, void (*end_process)()) {
    const Outcome outcome =
        launch_on_link({.may_print = true}, uses_network, [=](NcclRank& me, ncclComm_t comm) {
          if (me.rank == 1) {
            end_process();
          }
          outlive_rank_1(me, comm);
          std::fputs("outlived", stderr);
        });
    if (!outcome.skip_reason.empty()) {
      GTEST_SKIP() << outcome.skip_reason;
    }
    EXPECT_EQ(outcome.problems, "rank 1 exited with status 0\n");
    EXPECT_EQ(outcome.output, "outlived");
  }

  /// The comm comes to refuse every operation, and the process outlives the abort timeout.
  static void expect_refusals(NcclRank& me, ncclComm_t comm, Words words) {
    sleep_until([&] { return async_error_of(comm) != ncclSuccess; });
    expect_result(async_error_of(comm), ncclRemoteError, words);
    expect_result(NCCL(Send)(nullptr, 0, ncclInt8, 0, comm, me.stream), ncclRemoteError, words);
    std::this_thread::sleep_for(kLongAfter);
    EXPECT_TRUE(me.app_stream->is_idle());
    NCCL_OK(CommDestroy, comm);
  }
};

TEST_P(NcclDepartures, ByDeathFailEveryCallButEndNoProcess) {
  play_on_both_links(
      {.may_print = true, .victims = {1}},
      [](NcclRank& me, ncclComm_t comm) {
        if (me.rank == 1) {
          die();
        }
        expect_refusals(me, comm, {"rank 1", "died"});
      },
      [](const std::string& output) {
        EXPECT_NE(output.find("rank 0 of an NCCL comm of 2"), std::string::npos) << output;
        EXPECT_NE(output.find(": rank 1 "), std::string::npos) << output;
        EXPECT_EQ(std::ranges::count(output, '\n'), 1) << output;
      });
}

TEST_P(NcclDepartures, ByAnAbortAmidWorkFailEveryCallInSilence) {
  play_on_both_links({}, [](NcclRank& me, ncclComm_t comm) {
    if (me.rank == 0) {
      return expect_refusals(me, comm, {"rank 1 aborted"});
    }
    const auto values = me.ints({0});
    NCCL_OK(Recv, values.data(), 1, ncclInt32, 0, comm, me.stream);
    NCCL_OK(CommAbort, comm);
    me.app_stream->synchronize();
  });
}

// PyTorch aborts the comms of a program that ends without destroy_process_group.
TEST_P(NcclDepartures, ByFinalizingDestroyingOrAbortingWithNothingAmissFailNobody) {
  enum class Way { kFinalize, kDestroy, kAbort };
  for (const Way way : {Way::kFinalize, Way::kDestroy, Way::kAbort}) {
    SCOPED_TRACE(static_cast<int>(way));
    play_on_both_links({.victims = {1}}, [&](NcclRank& me, ncclComm_t comm) {
      if (me.rank == 1) {
        require_success(way == Way::kFinalize  ? NCCL(CommFinalize)(comm)
                        : way == Way::kDestroy ? NCCL(CommDestroy)(comm)
                                               : NCCL(CommAbort)(comm));
        die();
      }
      outlive_rank_1(me, comm);
    });
  }
}

TEST_P(NcclDepartures, ByExitFailNobody) {
  for (const bool uses_network : {false, true}) {
    expect_harmless_exit(uses_network, [] { std::exit(0); });
  }
}

TEST_P(NcclDepartures, ByAQuietExitFailNobodyOnTheSameMachine) {
  if (GetParam() != Gpu::kCuda) {
    GTEST_SKIP() << "a process with no CUDA context may be reaped before its status is read";
  }
  expect_harmless_exit(false, [] { std::_Exit(0); });
}

TEST_P(NcclDepartures, ByDeathEndAProcessThatThenReplaysAGraph) {
  const Job job{.may_print = true, .victims = {1}};
  const Outcome outcome = launch_on_link(job, false, [](NcclRank& me, ncclComm_t comm) {
    const auto values = me.ints({0});
    const AppStream::Graph replay = me.app_stream->capture([&] {
      NCCL_OK(AllReduce, values.data(), values.data(), 1, ncclInt32, ncclSum, comm, me.stream);
    });
    me.self.sync();
    if (me.rank == 1) {
      die();
    }
    sleep_until([&] { return async_error_of(comm) != ncclSuccess; });
    replay();
    me.app_stream->synchronize();
    ADD_FAILURE() << "the stream went on";
  });
  if (!outcome.skip_reason.empty()) {
    GTEST_SKIP() << outcome.skip_reason;
  }
  EXPECT_EQ(outcome.problems, "rank 0 exited with status 1\n");
  EXPECT_NE(outcome.output.find("ends the process"), std::string::npos) << outcome.output;
}

SUITE_ON_BOTH_NCCLS(NcclDepartures);

}  // namespace
}  // namespace suite
