// Making and ending NCCL's comms.
#include <thread>

#include "harness/hosts.hpp"
#include "nccl/nccl_rank.hpp"

namespace suite {
namespace {

class NcclComms : public NcclTest {};

/// One thread makes the calls of all the ranks, each on a stream of its own.
void expect_one_thread_to_serve(NcclRank& me, std::span<ncclComm_t> comms) {
  const int size = static_cast<int>(comms.size());
  std::vector<std::unique_ptr<AppStream>> streams;
  std::vector<GpuValues<std::int32_t>> values;
  for (int rank = 0; rank < size; ++rank) {
    streams.push_back(AppStream::make());
    values.push_back(me.ints({rank + 1, rank, -1}));
  }
  for (int round = 0; round < 2; ++round) {
    NCCL_OK(GroupStart, );
    for (int rank = 0; rank < size; ++rank) {
      std::int32_t* const data = values[rank].data();
      wpl_stream stream = streams[rank]->handle();
      NCCL_OK(AllReduce, data, data, 1, ncclInt32, ncclMax, comms[rank], stream);
      NCCL_OK(Send, data + 1, 1, ncclInt32, (rank + 1) % size, comms[rank], stream);
      NCCL_OK(Recv, data + 2, 1, ncclInt32, (rank + size - 1) % size, comms[rank], stream);
    }
    NCCL_OK(GroupEnd, );
  }
  for (ncclComm_t comm : comms) {
    NCCL_OK(CommDestroy, comm);
  }
  for (int rank = 0; rank < size; ++rank) {
    streams[rank]->synchronize();
    EXPECT_EQ(values[rank].get(), (Ints{size, rank, (rank + size - 1) % size}));
  }
}

TEST_P(NcclComms, OfOneThreadAreMadeAllAtOnce) {
  play({.ranks = 1}, [](NcclRank& me) {
    const std::array gpus{0, GetParam() == Gpu::kDouble ? 1 : 0};
    std::array<ncclComm_t, 2> comms{};
    NCCL_OK(CommInitAll, comms.data(), 2, gpus.data());
    int gpu = -1;
    NCCL_OK(CommCuDevice, comms[1], &gpu);
    EXPECT_EQ(gpu, gpus[1]);
    expect_one_thread_to_serve(me, comms);
  });
}

// A stream of CUDA's takes about a thousand launches, and the next one waits for room.
TEST_P(NcclComms, OfOneThreadTakeAGroupThatIsLongerThanAStreamsQueue) {
  play({.ranks = 1}, [](NcclRank& me) {
    const bool is_double = GetParam() == Gpu::kDouble;
    const std::size_t length = is_double ? 40 : 3000;
    if (is_double) {
      TestAccelerator::current().streams().limit_queues(16);
    }
    std::array<ncclComm_t, 2> comms{};
    NCCL_OK(CommInitAll, comms.data(), 2, std::array{0, 0}.data());
    const std::unique_ptr<AppStream> second = AppStream::make();
    const std::array values{me.ints(Ints(length, 1)), me.ints(Ints(length, 2))};
    NCCL_OK(GroupStart, );
    for (std::size_t rank = 0; rank < comms.size(); ++rank) {
      for (std::size_t i = 0; i < length; ++i) {
        std::int32_t* const data = values.at(rank).data() + i;
        NCCL_OK(AllReduce, data, data, 1, ncclInt32, ncclSum, comms.at(rank),
                rank == 0 ? me.stream : second->handle());
      }
    }
    NCCL_OK(GroupEnd, );
    for (std::size_t rank = 0; rank < comms.size(); ++rank) {
      NCCL_OK(CommDestroy, comms.at(rank));
      EXPECT_EQ(values.at(rank).get(), Ints(length, 3));
    }
  });
}

TEST_P(NcclComms, OfOneThreadAreNotBegunIfOneOfTheGpusCannotBeUsed) {
  if (GetParam() != Gpu::kDouble) {
    GTEST_SKIP() << "only the test accelerator has a GPU that is sure to fail";
  }
  play({.ranks = 1}, [](NcclRank& /*me*/) {
    std::array<ncclComm_t, 2> comms{};
    expect_result(NCCL(CommInitAll)(comms.data(), 2, std::array{0, kUnusableGpu}.data()),
                  ncclUnhandledCudaError, {"cannot use the GPU"});
  });
}

TEST_P(NcclComms, OfOneThreadAreMadeAndSplitInGroups) {
  play({.ranks = 1}, [](NcclRank& me) {
    const ncclUniqueId id = me.agree_on_id();
    std::array<ncclComm_t, 3> comms{};
    std::array<ncclComm_t, 3> parts{};
    NCCL_OK(GroupStart, );
    for (int rank = 0; rank < 3; ++rank) {
      NCCL_OK(CommInitRank, &comms.at(rank), 3, id, rank);
    }
    NCCL_OK(GroupEnd, );
    NCCL_OK(GroupStart, );
    for (int rank = 0; rank < 3; ++rank) {
      NCCL_OK(CommSplit, comms.at(rank), rank < 2 ? 0 : -1, rank, &parts.at(rank), nullptr);
    }
    NCCL_OK(GroupEnd, );
    EXPECT_EQ(parts[2], nullptr);
    expect_one_thread_to_serve(me, std::span(parts).first(2));
    expect_one_thread_to_serve(me, comms);
  });
}

TEST_P(NcclComms, ThatDoNotBlockAreMadeInTheBackgroundAndCanBeAbortedMeanwhile) {
  play({.ranks = 1}, [](NcclRank& me) {
    ncclConfig_t config;
    config.blocking = 0;
    std::array<ncclComm_t, 2> comms{};
    ncclUniqueId id = me.agree_on_id();
    int count = 0;
    EXPECT_EQ(NCCL(CommInitRankConfig)(&comms[0], 2, id, 0, &config), ncclInProgress);
    EXPECT_EQ(async_error_of(comms[0]), ncclInProgress);
    expect_result(NCCL(CommCount)(comms[0], &count), ncclInvalidArgument, {"not ready"});
    EXPECT_EQ(NCCL(CommInitRankConfig)(&comms[1], 2, id, 1, &config), ncclInProgress);
    sleep_until([&] {
      return async_error_of(comms[0]) == ncclSuccess && async_error_of(comms[1]) == ncclSuccess;
    });
    expect_one_thread_to_serve(me, comms);

    NCCL_OK(GroupStart, );
    NCCL_OK(CommInitRankConfig, &comms[0], 2, me.agree_on_id(), 0, &config);
    NCCL_OK(CommAbort, comms[0]);
    NCCL_OK(GroupEnd, );
    expect_result(NCCL(CommCount)(comms[0], &count), ncclInvalidArgument, {"aborted"});
  });
}

TEST_P(NcclComms, TakeAnIdFromAnyProcessAndTheFirstOfSeveral) {
  play({.ranks = 3}, [](NcclRank& me) {
    std::array ids{me.agree_on_id(2), me.agree_on_id(0)};
    if (me.rank < 2) {
      ncclComm_t comm = nullptr;
      NCCL_OK(CommInitRankScalable, &comm, 2, me.rank, 2, ids.data(), nullptr);
      me.expect_working(comm, me.rank, 2);
      NCCL_OK(CommDestroy, comm);
    }
  });
}

TEST_P(NcclComms, AreSplitByColorAndKeyAndOutliveTheirParent) {
  play({.ranks = 3}, [](NcclRank& me) {
    ncclComm_t whole = me.make_comm();
    ncclComm_t part = nullptr;
    NCCL_OK(CommSplit, whole, me.rank % 2, -me.rank, &part, nullptr);
    NCCL_OK(CommDestroy, whole);
    me.expect_working(part, me.rank == 0 ? 1 : 0, me.rank == 1 ? 1 : 2);
    NCCL_OK(CommDestroy, part);
  });
}

TEST_P(NcclComms, AreShrunkWithoutTheExcludedRanksAndStayUsable) {
  play_on_comm(3, [](NcclRank& me, ncclComm_t comm) {
    int excluded = 0;
    ncclComm_t part = nullptr;
    if (me.rank == 0) {
      expect_result(NCCL(CommShrink)(comm, &excluded, 1, &part, nullptr, 0), ncclInvalidArgument,
                    {"rank 0 is excluded"});
    } else {
      NCCL_OK(CommShrink, comm, &excluded, 1, &part, nullptr, 0);
      me.expect_working(part, me.rank - 1, 2);
      NCCL_OK(CommDestroy, part);
    }
    me.expect_working(comm, me.rank, me.size);
  });
}

TEST_P(NcclComms, FinishTheirOwnOperationsBeforeTheyEndAndNoOthers) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t lasting) {
    const std::unique_ptr<AppStream> second = AppStream::make();
    auto values = me.ints({0, 0});
    for (const bool is_collective : {true, false}) {
      ncclComm_t comm = me.make_comm();
      values.set({me.rank, me.rank});
      if (me.rank == 0) {
        NCCL_OK(Recv, values.data() + 1, 1, ncclInt32, 1, lasting, second->handle());
      } else {
        std::this_thread::sleep_for(30ms);
      }
      require_success(is_collective  ? NCCL(Bcast)(values.data(), 1, ncclInt32, 1, comm, me.stream)
                      : me.rank == 0 ? NCCL(Recv)(values.data(), 1, ncclInt32, 1, comm, me.stream)
                                     : NCCL(Send)(values.data(), 1, ncclInt32, 0, comm, me.stream));
      if (is_collective) {
        NCCL_OK(CommFinalize, comm);
        expect_result(NCCL(Bcast)(values.data(), 1, ncclInt32, 1, comm, me.stream),
                      ncclInvalidUsage, {"finalized"});
      }
      NCCL_OK(CommDestroy, comm);
      me.self.sync();
      if (me.rank == 1) {
        NCCL_OK(Send, values.data() + 1, 1, ncclInt32, 0, lasting, second->handle());
      }
      me.app_stream->synchronize();
      second->synchronize();
      EXPECT_EQ(values.get(), (Ints{1, 1}));
    }
  });
}

TEST_P(NcclComms, SpanMachinesOnTheInterfaceThatIsNamed) {
  on_hosts([](const Hosts& hosts) {
    hosts.black_hole(1, "dead0", "198.51.100.2/24");
    hosts.cable("eth0", fmt::format("{}/24", kHost0), fmt::format("{}/24", kHost1));
    hosts.run({0, 1, 0}, nccl_job({}), [](Rank& self) {
      forget_nccl_variables();
      ::setenv("NCCL_SOCKET_IFNAME", "^dead,lo", 1);
      enter(self, [](NcclRank& me) {
        ncclComm_t comm = nullptr;
        NCCL_OK(CommInitRank, &comm, me.size, me.agree_on_id(1), me.rank);
        me.expect_working(comm, me.rank, me.size);
        const Payload sent = Payload::of(me.rank, 100 * kKiB, me.kind);
        const Payload received(sent.size(), me.kind);
        NCCL_OK(GroupStart, );
        NCCL_OK(Send, sent.data(), sent.size(), ncclInt8, (me.rank + 1) % 3, comm, me.stream);
        NCCL_OK(Recv, received.data(), sent.size(), ncclInt8, (me.rank + 2) % 3, comm, me.stream);
        NCCL_OK(GroupEnd, );
        NCCL_OK(CommDestroy, comm);
        received.expect((me.rank + 2) % 3);
      });
    });
  });
}

TEST_P(NcclComms, RefuseWhatIsWrongOrMissingByName) {
  play({.ranks = 1}, [](NcclRank& me) {
    const ncclUniqueId id = me.agree_on_id();
    ncclComm_t comm = nullptr;
    ncclConfig_t config;
    const auto init = [&] { return NCCL(CommInitRankConfig)(&comm, 1, id, 0, &config); };
    expect_result(NCCL(CommInitRank)(&comm, 2, id, 2), ncclInvalidArgument, {"no rank 2"});
    expect_result(NCCL(CommInitRank)(&comm, 1, {"NVIDIA's"}, 0), ncclInvalidArgument, {"preload"});
    EXPECT_EQ(comm, nullptr);
    expect_result(NCCL(CommInitAll)(&comm, 1, std::array{99}.data()), ncclInvalidArgument,
                  {"no GPU 99"});
    config.maxCTAs = 0;
    expect_result(init(), ncclInvalidArgument, {"maxCTAs is 0"});
    config.header.magic = 0;
    expect_result(init(), ncclInvalidArgument, {"NCCL_CONFIG_INITIALIZER"});
    config = {};
    require_success(init());

    ncclCommProperties_t properties;
    NCCL_OK(CommQueryProperties, comm, &properties);
    EXPECT_EQ(properties.nRanks, 1);
    expect_result(NCCL(DevCommCreate)(comm, nullptr, nullptr), ncclInvalidUsage,
                  {"ncclDevCommCreate", "device API"});
    expect_result(NCCL(CommSuspend)(comm, 1), ncclInvalidUsage, {"ncclCommSuspend", "suspending"});
    me.expect_working(comm, 0, 1);
    NCCL_OK(CommDestroy, comm);
    expect_result(NCCL(CommDestroy)(comm), ncclInvalidArgument, {"has been destroyed"});
    expect_result(NCCL(Bcast)(nullptr, 0, ncclInt8, 0, nullptr, me.stream), ncclInvalidArgument,
                  {"comm is NULL"});
    NCCL_OK(CommDestroy, nullptr);
  });
}

SUITE_ON_BOTH_NCCLS(NcclComms);

}  // namespace
}  // namespace suite
