// NCCL's sends and receives, its groups, and the order of a comm's calls on several streams.
#include <numeric>
#include <thread>

#include "nccl/nccl_rank.hpp"

namespace suite {
namespace {

class NcclGroups : public NcclTest {};

void send_payload(const Payload& payload, int peer, ncclComm_t comm, wpl_stream stream) {
  NCCL_OK(Send, payload.data(), payload.size(), ncclUint8, peer, comm, stream);
}

void receive_payload(const Payload& payload, int peer, ncclComm_t comm, wpl_stream stream) {
  NCCL_OK(Recv, payload.data(), payload.size(), ncclUint8, peer, comm, stream);
}

TEST_P(NcclGroups, ExchangeWithEveryRankAndItselfEagerlyAndInAGraph) {
  play_on_comm(3, [](NcclRank& me, ncclComm_t comm) {
    for (const std::size_t bytes : {100 * kKiB + 1, std::size_t{0}, std::size_t{8}}) {
      std::vector<Payload> sent;
      std::vector<Payload> received;
      for (int peer = 0; peer < me.size; ++peer) {
        sent.emplace_back(bytes, me.kind);
        received.emplace_back(bytes, me.kind);
      }
      const AppStream::Graph eager = [&] {
        NCCL_OK(GroupStart, );
        for (int peer = 0; peer < me.size; ++peer) {
          NCCL_OK(GroupStart, );
          send_payload(sent[peer], peer, comm, me.stream);
          receive_payload(received[peer], peer, comm, me.stream);
          NCCL_OK(GroupEnd, );
        }
        NCCL_OK(GroupEnd, );
      };
      const AppStream::Graph replay = me.app_stream->capture(eager);
      for (int round = 0; round < 4; ++round) {
        for (int peer = 0; peer < me.size; ++peer) {
          sent[peer].fill(100 * round + 10 * me.rank + peer);
        }
        (round + me.rank) % 2 == 0 ? replay() : eager();
        me.app_stream->synchronize();
        for (int peer = 0; peer < me.size; ++peer) {
          received[peer].expect(100 * round + 10 * peer + me.rank);
        }
      }
    }
  });
}

TEST_P(NcclGroups, MatchHundredsOfMessagesInTheOrderOfTheCalls) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t comm) {
    Ints numbers(300);
    std::iota(numbers.begin(), numbers.end(), 1);
    const auto sent = me.ints(numbers);
    const auto received = me.ints(Ints(numbers.size()));
    NCCL_OK(GroupStart, );
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      NCCL_OK(Recv, received.data() + i, 1, ncclInt32, 1 - me.rank, comm, me.stream);
      NCCL_OK(Send, sent.data() + i, 1, ncclInt32, 1 - me.rank, comm, me.stream);
    }
    NCCL_OK(GroupEnd, );
    me.app_stream->synchronize();
    EXPECT_EQ(received.get(), numbers);
  });
}

TEST_P(NcclGroups, LetAReceiveTakeAShorterSend) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t comm) {
    const auto values = me.ints({me.rank, me.rank});
    me.rank == 0 ? NCCL_OK(Recv, values.data(), 2, ncclInt32, 1, comm, me.stream)
                 : NCCL_OK(Send, values.data(), 1, ncclInt32, 0, comm, me.stream);
    me.app_stream->synchronize();
    EXPECT_EQ(values.get(), (Ints{1, me.rank}));
  });
}

TEST_P(NcclGroups, MixCommsStreamsCollectivesAndMessages) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t comm) {
    ncclComm_t other = me.make_comm();
    const std::unique_ptr<AppStream> second = AppStream::make();
    const auto sums = me.ints({1, 10});
    const Payload sent = Payload::of(me.rank, 100 * kKiB, me.kind);
    const Payload received(sent.size(), me.kind);
    const Payload own(sent.size(), me.kind);
    const auto sum = [&](int index, ncclComm_t on, wpl_stream stream) {
      NCCL_OK(AllReduce, sums.data() + index, sums.data() + index, 1, ncclInt32, ncclSum, on,
              stream);
    };
    NCCL_OK(GroupStart, );
    me.rank == 0 ? sum(0, comm, me.stream) : sum(1, other, me.stream);
    send_payload(sent, 1 - me.rank, comm, second->handle());
    send_payload(sent, me.rank, comm, me.stream);
    me.rank == 0 ? sum(1, other, me.stream) : sum(0, comm, me.stream);
    receive_payload(received, 1 - me.rank, comm, me.stream);
    receive_payload(own, me.rank, comm, second->handle());
    NCCL_OK(GroupEnd, );
    second->synchronize();  // Each of a comm's streams waits for all its calls.
    received.expect(1 - me.rank);
    own.expect(me.rank);
    me.app_stream->synchronize();
    EXPECT_EQ(sums.get(), (Ints{2, 20}));
    NCCL_OK(CommDestroy, other);
  });
}

// Rank 0's first stream is held up by another comm. Its first send would then be overtaken.
TEST_P(NcclGroups, KeepACommsOrderAcrossStreamsAndGraphs) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t comm) {
    ncclComm_t gate = me.make_comm();
    const std::unique_ptr<AppStream> second = AppStream::make();
    auto values = me.ints({0, 0, 0, 0});
    const auto message = [&](int index, ncclComm_t on, wpl_stream stream, int sender) {
      me.rank == sender ? NCCL_OK(Send, values.data() + index, 1, ncclInt32, 1 - sender, on, stream)
                        : NCCL_OK(Recv, values.data() + index, 1, ncclInt32, sender, on, stream);
    };
    const AppStream::Graph alone = [&] { message(0, comm, me.stream, 0); };
    const AppStream::Graph beside_a_collective = [&] {
      NCCL_OK(GroupStart, );
      alone();
      NCCL_OK(Bcast, values.data() + 3, 1, ncclInt32, 0, comm, me.stream);
      NCCL_OK(GroupEnd, );
    };
    for (const AppStream::Graph& first : {alone, me.app_stream->capture(alone), beside_a_collective,
                                          me.app_stream->capture(beside_a_collective)}) {
      values.set(me.rank == 0 ? Ints{1, 2, 0, 0} : Ints{0, 0, 0, 0});
      if (me.rank == 0) {
        message(2, gate, me.stream, 1);
        first();
        message(1, comm, second->handle(), 0);
        std::this_thread::sleep_for(10ms);
      }
      me.self.sync();
      if (me.rank == 1) {
        message(2, gate, me.stream, 1);
        first();
        message(1, comm, me.stream, 0);
      }
      me.app_stream->synchronize();
      second->synchronize();
      EXPECT_EQ(values.get(), (Ints{1, 2, 0, 0}));
    }
    NCCL_OK(CommDestroy, gate);
  });
}

// Each rank's first stream is held up by another comm. Its first copy would then be overtaken.
TEST_P(NcclGroups, KeepALoneRanksCallsInOrderAcrossStreams) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t gate) {
    ncclComm_t comm = nullptr;
    NCCL_OK(CommSplit, gate, me.rank, 0, &comm, nullptr);
    me.expect_working(gate, me.rank, me.size);
    const std::unique_ptr<AppStream> second = AppStream::make();
    auto values = me.ints({0, 0, 0, 0});
    for (const bool is_collective : {true, false}) {
      const auto pass_on = [&](int index, wpl_stream stream) {
        std::int32_t* const from = values.data() + index;
        if (is_collective) {
          return NCCL_OK(AllGather, from, from + 1, 1, ncclInt32, comm, stream);
        }
        NCCL_OK(GroupStart, );
        NCCL_OK(Recv, from + 1, 1, ncclInt32, 0, comm, stream);
        NCCL_OK(Send, from, 1, ncclInt32, 0, comm, stream);
        NCCL_OK(GroupEnd, );
      };
      values.set({7, 0, 0, 0});
      if (me.rank == 1) {
        me.self.await_signal(0);
      }
      NCCL_OK(Bcast, values.data() + 3, 1, ncclInt32, 1, gate, me.stream);
      pass_on(0, me.stream);
      pass_on(1, second->handle());
      if (me.rank == 0) {
        std::this_thread::sleep_for(10ms);
        me.self.signal(1);
      }
      second->synchronize();
      me.app_stream->synchronize();
      EXPECT_EQ(values.get(), (Ints{7, 7, 7, 0}));
    }
    NCCL_OK(CommDestroy, comm);
  });
}

TEST_P(NcclGroups, BelongToTheirThread) {
  play_on_comm(1, [](NcclRank& me, ncclComm_t comm) {
    const auto values = me.ints({7, 0, 0});
    const auto copy_to = [&](int index) {
      return NCCL(Broadcast)(values.data(), values.data() + index, 1, ncclInt32, 0, comm,
                             me.stream);
    };
    NCCL_OK(GroupStart, );
    require_success(copy_to(1));
    std::thread([&] {
      expect_result(NCCL(GroupEnd)(), ncclInvalidUsage, {"no group is open"});
      EXPECT_EQ(copy_to(2), ncclSuccess);
    }).join();
    me.app_stream->synchronize();
    EXPECT_EQ(values.get(), (Ints{7, 0, 7}));
    NCCL_OK(GroupEnd, );
    me.app_stream->synchronize();
    EXPECT_EQ(values.get(), (Ints{7, 7, 7}));
  });
}

// The destructors of static objects run so too, after those of the main thread's own objects.
TEST_P(NcclGroups, StillWorkOnAThreadThatIsEnding) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t comm) {
    const auto values = me.ints({me.rank + 1, 0, 0});
    const auto exchange_into = [&](int index) {
      NCCL_OK(GroupStart, );
      NCCL_OK(Send, values.data(), 1, ncclInt32, 1 - me.rank, comm, me.stream);
      NCCL_OK(Recv, values.data() + index, 1, ncclInt32, 1 - me.rank, comm, me.stream);
      NCCL_OK(GroupEnd, );
    };
    const auto at_the_end = [&](void* /*null*/) {
      // These take the memory that the thread's group has given back, if it is for reuse.
      std::vector<std::string> neighbours;
      neighbours.reserve(64);
      while (neighbours.size() < neighbours.capacity()) {
        neighbours.emplace_back(16 * neighbours.size() + 16, 'x');
      }
      exchange_into(2);
      for (const std::string& each : neighbours) {
        EXPECT_EQ(each.find_first_not_of('x'), std::string::npos);
      }
    };
    std::thread([&] {
      thread_local const std::shared_ptr<void> kEnding(nullptr, at_the_end);
      exchange_into(1);
    }).join();
    me.app_stream->synchronize();
    EXPECT_EQ(values.get(), (Ints{me.rank + 1, 2 - me.rank, 2 - me.rank}));
  });
}

TEST_P(NcclGroups, WithABadCallLaunchNothing) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t comm) {
    const auto values = me.ints({1, 2});
    const auto expect_spoilt = [&](const auto& spoil, ncclResult_t wanted, Words words) {
      NCCL_OK(GroupStart, );
      NCCL_OK(Recv, values.data(), 1, ncclInt32, 1, comm, me.stream);
      spoil();
      expect_result(NCCL(GroupEnd)(), wanted, words);
      me.app_stream->synchronize();
    };
    const auto send = [&](int peer) {
      return NCCL(Send)(values.data(), 1, ncclInt32, peer, comm, me.stream);
    };
    if (me.rank == 0) {
      expect_spoilt(
          [&] {
            expect_result(send(2), ncclInvalidArgument, {"ncclSend", "peer is 2"});
          },
          ncclInvalidArgument, {"ncclGroupEnd", "peer is 2"});
      expect_spoilt([&] { require_success(send(0)); }, ncclInvalidUsage, {"itself", "pair up"});
      expect_spoilt(
          [&] {
            require_success(send(0));
            NCCL_OK(Recv, values.data(), 2, ncclInt32, 0, comm, me.stream);
          },
          ncclInvalidUsage, {"sends itself 4 bytes, and receives 8"});
      expect_spoilt([&] { NCCL_OK(Send, values.data(), kGiB, ncclInt32, 1, comm, me.stream); },
                    ncclInvalidArgument, {"entry 1"});
      NCCL_OK(GroupStart, );
      require_success(send(1));
      expect_result(NCCL(GroupSimulateEnd)(nullptr), ncclInvalidUsage, {"simulating"});
      expect_result(NCCL(GroupEnd)(), ncclInvalidUsage, {"no group is open"});
    }
    me.expect_working(comm, me.rank, me.size);
  });
}

SUITE_ON_BOTH_NCCLS(NcclGroups);

}  // namespace
}  // namespace suite
