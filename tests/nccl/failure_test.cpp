// What a program on the NCCL library sees when a rank is lost, and how it gets out.
#include <thread>

#include "nccl/nccl_rank.hpp"

namespace suite {
namespace {

class NcclFailures : public NcclTest {};

bool has_text(const std::string& output, std::string_view text) {
  return output.find(text) != std::string::npos;
}

void await_failure(ncclComm_t comm) {
  sleep_until([&] { return async_error_of(comm) != ncclSuccess; });
}

/// Both ranks run the step, and then only rank 0 does, while rank 1 dies with its GPU idle.
void lose_rank_1_during(NcclRank& me, const AppStream::Graph& step) {
  for (int i = 0; i < 3; ++i) {
    step();
    me.app_stream->synchronize();
  }
  me.self.sync();
  if (me.rank == 1) {
    me.self.await_signal(0);
    die();
  }
  step();
  me.self.signal(1);
}

TEST_P(NcclFailures, OfAKilledPeerHoldTheStreamAndFailEveryCallUntilTheAbort) {
  for (const bool is_collective : {true, false}) {
    for (const bool is_in_graph : {false, true}) {
      const std::string output = play({.may_print = true, .victims = {1}}, [&](NcclRank& me) {
        ncclComm_t comm = me.make_comm();
        const auto values = me.ints({0});
        std::int32_t* const data = values.data();
        const auto call = [&] {
          return is_collective ? NCCL(AllReduce)(data, data, 1, ncclInt32, ncclSum, comm, me.stream)
                 : me.rank == 0 ? NCCL(Recv)(data, 1, ncclInt32, 1, comm, me.stream)
                                : NCCL(Send)(data, 1, ncclInt32, 0, comm, me.stream);
        };
        const AppStream::Graph eager = [&] { require_success(call()); };
        lose_rank_1_during(me, is_in_graph ? me.app_stream->capture(eager) : eager);
        await_failure(comm);
        expect_result(async_error_of(comm), ncclRemoteError, {"rank 1", "died"});
        expect_result(call(), ncclRemoteError, {"rank 1", "died"});
        expect_result(NCCL(CommFinalize)(comm), ncclRemoteError, {"rank 1"});
        std::this_thread::sleep_for(20ms);
        EXPECT_FALSE(me.app_stream->is_idle());
        NCCL_OK(CommAbort, comm);
        me.app_stream->synchronize();
      });
      EXPECT_TRUE(IsSkipped() || has_text(output, "rank 0 of an NCCL comm of 2")) << output;
      EXPECT_TRUE(IsSkipped() || has_text(output, "rank 1 (pid")) << output;
    }
  }
}

TEST_P(NcclFailures, OfAKilledPeerEndAProcessThatNeverAsks) {
  const Outcome outcome = launch(nccl_job({.may_print = true, .victims = {1}}), [](Rank& self) {
    forget_nccl_variables();
    ::setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    ::setenv("WARPLINE_NCCL_ABORT_TIMEOUT", "200 ms", 1);
    enter(self, [](NcclRank& me) {
      ncclComm_t comm = me.make_comm();
      const auto values = me.ints({0});
      const AppStream::Graph replay = me.app_stream->capture([&] {
        NCCL_OK(AllReduce, values.data(), values.data(), 1, ncclInt32, ncclSum, comm, me.stream);
      });
      lose_rank_1_during(me, replay);
      me.app_stream->synchronize();
      ADD_FAILURE() << "the stream went on";
    });
  });
  if (!outcome.skip_reason.empty()) {
    GTEST_SKIP() << outcome.skip_reason;
  }
  EXPECT_EQ(outcome.problems, "rank 0 exited with status 1\n");
  EXPECT_TRUE(
      has_text(outcome.output, "within 0.2 s (WARPLINE_NCCL_ABORT_TIMEOUT) of this failure"))
      << outcome.output;
  EXPECT_TRUE(has_text(outcome.output, "rank 1 (pid")) << outcome.output;
}

// PyTorch deregisters a comm's buffers just before it aborts the comm.
TEST_P(NcclFailures, OfAKilledPeerLetWindowsBeDeregisteredBeforeTheAbort) {
  play({.may_print = true, .victims = {1}}, [](NcclRank& me) {
    constexpr std::size_t kCount = kMiB;
    ncclComm_t comm = me.make_comm();
    void* data = nullptr;
    ncclWindow_t window = nullptr;
    NCCL_OK(MemAlloc, &data, kCount * sizeof(float));
    NCCL_OK(CommWindowRegister, comm, data, kCount * sizeof(float), &window, 1);
    lose_rank_1_during(
        me, [&] { NCCL_OK(AllReduce, data, data, kCount, ncclFloat32, ncclSum, comm, me.stream); });
    NCCL_OK(CommWindowDeregister, comm, window);
    await_failure(comm);
    EXPECT_EQ(async_error_of(comm), ncclRemoteError);
    EXPECT_FALSE(me.app_stream->is_idle());
    NCCL_OK(CommAbort, comm);
    me.app_stream->synchronize();
    NCCL_OK(MemFree, data);
  });
}

TEST_P(NcclFailures, OfAKilledPeerAreSurvivedByShrinking) {
  play({.ranks = 3, .may_print = true, .victims = {0}}, [](NcclRank& me) {
    ::setenv("WARPLINE_NCCL_ABORT_TIMEOUT", "off", 1);
    ncclComm_t comm = me.make_comm();
    me.expect_working(comm, me.rank, me.size);
    const auto values = me.ints({0});
    if (me.rank == 0) {
      me.self.await_signal(1);
      me.self.await_signal(2);
      die();
    }
    NCCL_OK(Bcast, values.data(), 1, ncclInt32, 0, comm, me.stream);
    me.self.signal(0);
    await_failure(comm);
    int excluded = 0;
    ncclComm_t part = nullptr;
    NCCL_OK(CommShrink, comm, &excluded, 1, &part, nullptr, warpline::nccl::kShrinkAbort);
    me.expect_working(part, me.rank - 1, 2);
    NCCL_OK(CommDestroy, comm);
    NCCL_OK(CommDestroy, part);
  });
}

TEST_P(NcclFailures, DoNotComeOfARankThatLeavesWhenNothingNeedsIt) {
  play({.ranks = 3}, [](NcclRank& me) {
    ncclComm_t comm = me.make_comm();
    me.expect_working(comm, me.rank, me.size);
    if (me.rank == 2) {
      NCCL_OK(CommDestroy, comm);
    }
    me.self.sync();
    if (me.rank == 2) {
      return;
    }
    std::this_thread::sleep_for(20ms);
    const auto values = me.ints({me.rank});
    me.rank == 0 ? NCCL_OK(Recv, values.data(), 1, ncclInt32, 1, comm, me.stream)
                 : NCCL_OK(Send, values.data(), 1, ncclInt32, 0, comm, me.stream);
    me.app_stream->synchronize();
    EXPECT_EQ(values.get(), Ints{1});
    EXPECT_EQ(async_error_of(comm), ncclSuccess);
    NCCL_OK(CommDestroy, comm);
  });
}

TEST_P(NcclFailures, ComeOfCountsThatDifferAndOfBuffersThatAreTooShort) {
  for (const std::size_t count : {std::size_t{2}, kGiB}) {
    play({.may_print = true}, [&](NcclRank& me) {
      ncclComm_t comm = me.make_comm();
      const auto values = me.ints({0, 0});
      const ncclResult_t result =
          NCCL(AllReduce)(values.data(), values.data(), me.rank == 0 ? 1 : count, ncclInt32,
                          ncclSum, comm, me.stream);
      const bool is_refused = me.rank == 1 && count == kGiB;
      EXPECT_EQ(result, is_refused ? ncclInvalidArgument : ncclSuccess);
      await_failure(comm);
      expect_result(async_error_of(comm), is_refused ? ncclInvalidArgument : ncclInvalidUsage,
                    {count == kGiB ? "`input`" : "disagree on the count"});
      me.self.sync();
      EXPECT_NE(NCCL(CommDestroy)(comm), ncclSuccess);
      me.app_stream->synchronize();
    });
  }
}

TEST_P(NcclFailures, OfARefusedCollectiveNameItOnEveryRankAndOnStderr) {
  const std::string output = play({.may_print = true}, [](NcclRank& me) {
    ncclComm_t comm = me.make_comm();
    const auto values = me.ints({0});
    const ncclResult_t result = NCCL(AllReduce)(
        values.data(), values.data(), me.rank == 0 ? 1 : kGiB, ncclInt32, ncclSum, comm, me.stream);
    EXPECT_EQ(result, me.rank == 0 ? ncclSuccess : ncclInvalidArgument);
    await_failure(comm);
    expect_result(async_error_of(comm), me.rank == 0 ? ncclInvalidUsage : ncclInvalidArgument,
                  {"allreduce", "`input`"});
    me.self.sync();
    std::this_thread::sleep_for(1500ms);  // The core reports what nobody has read for a second.
    NCCL_OK(CommAbort, comm);
    me.app_stream->synchronize();
  });
  EXPECT_FALSE(has_text(output, "barrier")) << output;
  EXPECT_TRUE(IsSkipped() || std::ranges::count(output, '\n') == 2) << output;
}

TEST_P(NcclFailures, ComeOfABufferThatIsTooShortInAGroup) {
  play({.may_print = true}, [](NcclRank& me) {
    ncclComm_t comm = me.make_comm();
    const auto values = me.ints({0});
    NCCL_OK(GroupStart, );
    for (const std::size_t count : {std::size_t{1}, kGiB}) {
      NCCL_OK(AllReduce, values.data(), values.data(), count, ncclInt32, ncclSum, comm, me.stream);
    }
    expect_result(NCCL(GroupEnd)(), ncclInvalidArgument, {"entry 1", "`input`"});
    expect_result(async_error_of(comm), ncclInvalidArgument, {"entry 1", "`input`"});
    me.self.sync();
    NCCL_OK(CommAbort, comm);
    me.app_stream->synchronize();
  });
}

TEST_P(NcclFailures, AreEscapedByAnAbortWhileAnotherThreadIsInACall) {
  play({}, [](NcclRank& me) {
    const auto values = me.ints({0});
    for (const bool splits : {false, true}) {
      ncclComm_t comm = me.make_comm();
      if (me.rank == 0) {
        NCCL_OK(Recv, values.data(), 1, ncclInt32, 1, comm, me.stream);
        const std::jthread watchdog([&] {
          std::this_thread::sleep_for(50ms);
          EXPECT_EQ(NCCL(CommAbort)(comm), ncclSuccess);
        });
        ncclComm_t part = nullptr;
        if (splits) {
          EXPECT_NE(NCCL(CommSplit)(comm, 0, 0, &part, nullptr), ncclSuccess);
        } else {
          static_cast<void>(NCCL(CommDestroy)(comm));  // It is refused if the abort came first.
        }
        me.app_stream->synchronize();
      }
      me.self.sync();
      if (me.rank == 1) {
        NCCL_OK(CommAbort, comm);
      }
    }
  });
}

// Each comm's kernel is behind the other's on one stream, so neither could be closed on its own.
TEST_P(NcclFailures, AreEscapedByAGroupOfAbortsOrByRevoking) {
  play({}, [](NcclRank& me) {
    const auto values = me.ints({0});
    for (const bool revokes : {false, true}) {
      const std::array comms{me.make_comm(), me.make_comm()};
      const auto receive = [&](int index) {
        return NCCL(Recv)(values.data(), 1, ncclInt32, 1, comms.at(index), me.stream);
      };
      if (me.rank == 0) {
        require_success(receive(1));
        require_success(receive(0));
      } else {
        me.self.await_signal(0);
      }
      if (revokes) {
        NCCL_OK(CommRevoke, comms[0], 0);
        NCCL_OK(CommRevoke, comms[1], 0);
        EXPECT_EQ(async_error_of(comms[0]), ncclSuccess);
        expect_result(receive(0), ncclInvalidUsage, {"revoked"});
      }
      NCCL_OK(GroupStart, );
      for (ncclComm_t comm : comms) {
        revokes ? NCCL_OK(CommDestroy, comm) : NCCL_OK(CommAbort, comm);
      }
      NCCL_OK(GroupEnd, );
      me.app_stream->synchronize();
      if (me.rank == 0) {
        me.self.signal(1);
      }
    }
  });
}

SUITE_ON_BOTH_NCCLS(NcclFailures);

}  // namespace
}  // namespace suite
