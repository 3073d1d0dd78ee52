// One-shot batches, and the bound on an operation's SMs.
#include <future>
#include <thread>

#include "harness/gpus.hpp"
#include "stream/fifos.hpp"

namespace suite {
namespace {

using warpline::Batch;
using wpl::KernelId;
using Launches = std::vector<TestStreams::Launched>;
using Values = std::array<std::int32_t, 1024>;

class StreamBatches : public StageTest {
 protected:
  static Batch batch_of(Stage& stage) { return {stage.comm, stage.app_stream.handle()}; }

  /// `count` is that of a real GPU's hardware queues.
  static void with_queues(const char* count, const Play& play) {
    Job job = GetParam().job();
    job.work_queues = count;
    run(job, [&](Rank& self) {
      const std::unique_ptr<AppStream> app_stream = AppStream::make();
      play_on(transports(nullptr).front(), self, *app_stream, "", play);
    });
  }

  /// Runs `enqueue` directly, or else replays it twice.
  static void play(Stage& stage, bool in_graph, const std::function<void()>& enqueue) {
    const AppStream::Graph graph = in_graph ? stage.app_stream.capture(enqueue) : enqueue;
    stage.self.sync();
    for (int i = 0; i < (in_graph ? 2 : 1); ++i) {
      graph();
    }
    stage.app_stream.synchronize();
    stage.self.sync();
  }

  /// Only the test accelerator can tell which kernels are launched.
  static std::optional<Launches> watch(Stage& stage, const std::function<void()>& enqueue) {
    if (stage.gpu == Kind::kDouble) {
      return TestStreams::watch(stage.app_stream.handle(), enqueue);
    }
    enqueue();
    return std::nullopt;
  }
};
SUITE_ON_PROCESS_STAGES(StreamBatches);

class StreamBatchesAnywhere : public StreamBatches {};
SUITE_ON_EVERY_STAGE(StreamBatchesAnywhere);

/// Messages of one length both ways, each with its own contents.
class Exchange {
 public:
  Exchange(Kind gpu, int rank, int peer, std::size_t count, std::size_t bytes)
      : number_(1 + peer * 16 + rank),
        peer_(peer),
        count_(count),
        bytes_(bytes),
        out_(Payload::of(1 + rank * 16 + peer, count * bytes, gpu)),
        in_(count * bytes, gpu) {}
  Exchange(Stage& stage, std::size_t count, std::size_t bytes)
      : Exchange(stage.gpu, stage.self.rank(), stage.peer, count, bytes) {}

  [[nodiscard]] std::span<std::byte> out(std::size_t i) const {
    return {out_.data() + i * bytes_, bytes_};
  }
  [[nodiscard]] std::span<std::byte> in(std::size_t i) const {
    return {in_.data() + i * bytes_, bytes_};
  }

  /// They all have one tag, so only their order tells them apart.
  template <class Target>
  Target& add_to(Target& target, const StreamOptions& options = {}, Tag tag = 7) const {
    for (std::size_t i = 0; i < count_; ++i) {
      target.send(out(i), peer_, tag, options).recv(in(i), peer_, tag, options);
    }
    return target;
  }

  void check(Where where = {}) {
    in_.expect(number_, where);
    in_.blank();
  }

 private:
  std::uint64_t number_;
  int peer_;
  std::size_t count_;
  std::size_t bytes_;
  Payload out_;
  Payload in_;
};

std::span<std::int32_t> fill(OnGpu<Values>& values, std::size_t which, std::int32_t value) {
  Values all{};
  all.fill(value);
  values.set(all, which);
  return *values.at(which);
}

TEST_P(StreamBatchesAnywhere, ExchangeInTheOrderOfTheList) {
  on_every_transport([](Stage& stage) {
    for (const std::size_t count : {1, 2, 4, 20}) {
      for (const std::size_t bytes : {std::size_t{24}, kLongBytes / count}) {
        Exchange exchange(stage, count, bytes);
        for (const bool in_graph : {false, true}) {
          const Step step(stage.self, fmt::format("{} of {} B, graph {}", count, bytes, in_graph));
          play(stage, in_graph, [&] {
            Batch batch = batch_of(stage);
            exchange.add_to(batch).enqueue();
          });
          stage.finish_well();
          exchange.check();
        }
        stage.self.sync();
      }
    }
  });
}

// Another thread holds the comm lock throughout, so neither the call nor the GPU can need it.
TEST_P(StreamBatches, OfAFewMessagesAreOneLaunchAndNeedNoHost) {
  if (!gpus_map_each_other()) {
    GTEST_SKIP() << "needs ranks that map each other's memory";
  }
  on_one_transport([](Stage& stage) {
    for (const std::size_t count : {1, 2, 4}) {
      for (const std::size_t bytes : {24, 5000, 70'000}) {
        const Step step(stage.self, fmt::format("{} of {} B", count, bytes));
        Exchange exchange(stage, count, bytes);
        open_gates(stage);
        std::promise<void> has_lock;
        std::promise<void> has_ended;
        const std::jthread holder([&] {
          const wpl::Comm::Lock comm_lock(inner_comm(stage));
          has_lock.set_value();
          has_ended.get_future().wait();
        });
        has_lock.get_future().wait();
        stage.self.sync();
        Batch batch = batch_of(stage);
        const auto launches = watch(stage, [&] { exchange.add_to(batch).enqueue(); });
        stage.app_stream.synchronize();
        has_ended.set_value();
        stage.finish_well();
        exchange.check();
        if (launches) {
          ASSERT_EQ(launches->size(), 1U);
          EXPECT_EQ(launches->front().kernel,
                    count <= 2 ? KernelId::kMessage : KernelId::kWideMessage);
        }
        stage.self.sync();
      }
    }
  });
}

// The runs with different peers have the same tickets, and one stream's words serve them all.
TEST_P(StreamBatches, KeepTheirOrderWithSeveralPeers) {
  Job job = GetParam().job();
  job.ranks = 4;
  job.connected = true;
  run(job, [](Rank& self) {
    const Kind gpu = GetParam().gpu == Gpu::kCuda ? Kind::kCuda : Kind::kDouble;
    const std::unique_ptr<AppStream> stream = AppStream::make();
    std::vector<Exchange> runs;
    std::vector<Exchange> singles;
    for (int other = 1; other < self.size(); ++other) {
      runs.emplace_back(gpu, self.rank(), self.rank() ^ other, 2, 40);
      singles.emplace_back(gpu, self.rank(), self.rank() ^ other, 1, 40'000);
    }
    Batch batch(self.comm(), stream->handle());
    for (int round = 0; round < 12; ++round) {
      for (const Exchange& each : runs) {
        each.add_to(batch).enqueue();
      }
      for (const Exchange& each : singles) {
        each.add_to(batch);
      }
      batch.enqueue();
      stream->synchronize();
      self.comm().check_port();
      std::ranges::for_each(runs, [](Exchange& each) { each.check(); });
      std::ranges::for_each(singles, [](Exchange& each) { each.check(); });
    }
    self.sync();
  });
}

// The host is far ahead of the GPU, and the tables grow.
TEST_P(StreamBatches, WithTablesMayAllBeEnqueuedBeforeAnyRuns) {
  on_one_transport([](Stage& stage) {
    std::vector<Exchange> with_peer;
    std::vector<Exchange> with_self;
    for (const std::size_t count : {1, 1, 3, 2, 30, 1, 140, 2}) {
      with_peer.emplace_back(stage, count, count == 1 ? kLongBytes : 16);
      with_self.emplace_back(stage.gpu, stage.self.rank(), stage.self.rank(), 1, 16);
    }
    // The word is pinned, since a copy to the GPU could be in a hardware queue behind the batches.
    const wpl::Pool::Lease go = wpl::Port::of(inner_comm(stage)).pinned_memory().take(8);
    *go.as<std::uint64_t>() = 0;
    open_gates(stage);
    stage.stream.wait_word(go.as<std::uint64_t>(), 1);
    Batch batch = batch_of(stage);
    for (std::size_t i = 0; i < with_peer.size(); ++i) {
      with_peer[i].add_to(with_self[i].add_to(batch)).enqueue();
    }
    EXPECT_FALSE(stage.app_stream.is_idle());
    std::atomic_ref(*go.as<std::uint64_t>()).store(1);
    stage.finish_well();
    std::ranges::for_each(with_peer, [](Exchange& each) { each.check(); });
    std::ranges::for_each(with_self, [](Exchange& each) { each.check(); });
    stage.self.sync();
  });
}

TEST_P(StreamBatches, HaveNoLimitOnTheirEntries) {
  on_one_transport([](Stage& stage) {
    constexpr std::size_t kCount = 2000;
    OnGpu<std::array<DeviceCompletion, kCount>> results(stage.gpu, 1);
    for (const auto& [bytes, in_graph] :
         {std::pair{8UL, false}, std::pair{8UL, true}, std::pair{33'000UL, false}}) {
      const Step step(stage.self, fmt::format("{} B, graph {}", bytes, in_graph));
      Exchange exchange(stage, kCount, bytes);
      results.set({});
      if (gpus_map_each_other()) {
        open_gates(stage);
      }
      play(stage, in_graph, [&] {
        Batch batch = batch_of(stage);
        for (std::size_t i = 0; i < kCount; ++i) {
          batch.send(exchange.out(i), stage.peer, i);
        }
        for (std::size_t i = kCount; i-- != 0;) {
          batch.recv(exchange.in(i), stage.peer, i, {.completion = results.at()->data() + i});
        }
        batch.enqueue();
      });
      stage.finish_well();
      exchange.check();
      Tag tag = 0;
      for (const DeviceCompletion& each : results.get()) {
        ASSERT_EQ(std::tuple(each.status, each.peer, each.tag, each.bytes, each.message_bytes),
                  std::tuple(WPL_OK, stage.peer, tag++, bytes, bytes));
      }
      stage.self.sync();
    }
  });
}

TEST_P(StreamBatches, ThatAreLongEndWhileTheDriverIsBlocked) {
  on_one_transport([](Stage& stage) {
    for (const std::size_t bytes : {8, 70'000}) {
      Exchange exchange(stage, 300, bytes);
      stage.self.sync();
      stage.app_stream.launch({.kind = Act::kSleep, .value = 30'000'000});
      Batch batch = batch_of(stage);
      exchange.add_to(batch).enqueue();
      stage.app_stream.risk(AppStream::Hazard::kFree);
      stage.finish_well();
      exchange.check();
      stage.self.sync();
    }
  });
}

TEST_P(StreamBatches, MayHaveATableLargerThanAChunkOfThePool) {
  on_one_transport([](Stage& stage) {
    OnGpu<std::uint64_t> word(stage.gpu, 1);
    word.set(3);
    Batch batch = batch_of(stage);
    for (std::size_t i = 0; i < wpl::Pool::kChunkBytes / sizeof(wpl::DeviceOp); ++i) {
      batch.wait_word(word.at(), 3);
    }
    batch.wait_word(word.at(), 4, kAnySource, stage.noted({.timeout = 10ms})).enqueue();
    stage.finish_badly(WPL_ERR_TIMEOUT, {"wait for a word"});
    stage.self.sync();
  });
}

// The firing is one of the messages with tag 7. The wait needs the peer's last put.
TEST_P(StreamBatchesAnywhere, ThatAreLongMixEveryVerb) {
  on_every_transport([](Stage& stage) {
    constexpr std::size_t kCount = 150;
    const Place place(stage.self, 8 + kCount * 8, stage.gpu, true);
    Window window(stage.comm, place.region());
    Exchange exchange(stage, kCount, 8);
    Payload source = Payload::of(5, kCount * 8, stage.gpu);
    Payload from_host = Payload::of(6, 100);
    Payload to_host(100);
    const Channel channel(stage.comm, End::send(exchange.out(70), stage.peer, 7).unpaired());
    Batch batch = batch_of(stage);
    batch.wait_word(place.word(0), kCount).recv(to_host, kAnySource, 8, stage.noted());
    for (std::size_t i = 0; i < kCount; ++i) {
      i == 70 ? batch.fire(channel) : batch.send(exchange.out(i), stage.peer, 7);
      batch.recv(exchange.in(i), stage.peer, 7)
          .put(window, {source.data() + i * 8, 8}, stage.peer, 8 + i * 8,
               {.signal = warpline::Signal{}});
    }
    stage.self.sync();
    batch.send(from_host, stage.peer, 8).send({}, stage.peer, 9).recv({}, stage.peer, 9).enqueue();
    EXPECT_EQ(stage.finish_well().at(0).peer, stage.peer);
    exchange.check();
    to_host.expect(6);
    EXPECT_TRUE(place.read(8, kCount * 8) == pattern(5, kCount * 8));
    stage.self.sync();
  });
}

TEST_P(StreamBatches, ThatAreLongReportEachFailure) {
  on_one_transport([](Stage& stage) {
    Exchange exchange(stage, 150, 8);
    Payload spare(16, stage.gpu);
    Batch batch = batch_of(stage);
    batch.recv(spare, stage.peer, 1, stage.noted({.timeout = 50ms}));
    exchange.add_to(batch).enqueue();
    stage.finish_badly(WPL_ERR_TIMEOUT, {"receive from rank", "timed out"});
    exchange.check();
    stage.self.sync();

    batch.recv(spare, stage.peer, 1, stage.noted());
    exchange.add_to(batch, {}, 10 + stage.self.rank()).enqueue();
    stage.self.sync();
    stage.comm.abort("the test is over");
    const wpl_status status = stage.finish().at(0).status;
    EXPECT_TRUE(status == WPL_ERR_ABORTED || status == WPL_ERR_PEER_LOST) << status;
    EXPECT_NE(wpl_port_status(stage.comm.handle(), WPL_PORT_CLEAR), WPL_OK);
  });
}

// The ranks list the four lanes in opposite orders, so all must run at once.
TEST_P(StreamBatches, RunTheCommsAndCollectivesOfOneStreamTogether) {
  on_one_transport([](Stage& stage) {
    warpline::Comm second = stage.self.make_comm();
    second.open_port();
    const std::array comms{&stage.comm, &second};
    std::array exchanges{Exchange(stage, 1, kLongBytes), Exchange(stage, 2, kLongBytes)};
    OnGpu<Values> values(stage.gpu, 6);
    for (const bool in_graph : {false, true, false, true}) {
      const Step step(stage.self, fmt::format("graph {}", in_graph));
      const std::array sums{fill(values, 0, 0), fill(values, 1, 0)};
      fill(values, 2, 1);
      fill(values, 3, 100);
      play(stage, in_graph, [&] {
        stage.app_stream.launch({.kind = Act::kSleep, .value = 5'000'000});
        stage.copy(values.bytes(0), values.bytes(2));
        stage.copy(values.bytes(1), values.bytes(3));
        Batch batch = batch_of(stage);
        for (const int which : {stage.self.rank(), stage.peer}) {
          batch.on(*comms.at(which), stage.app_stream.handle());
          exchanges.at(which).add_to(batch.run(warpline::allreduce(sums.at(which))));
          batch.run(warpline::allreduce(sums.at(which)));
        }
        batch.enqueue();
        stage.copy(values.bytes(4), values.bytes(0));
        stage.copy(values.bytes(5), values.bytes(1));
      });
      stage.finish_well();
      second.check_port();
      EXPECT_EQ(values.get(4).back(), 4);
      EXPECT_EQ(values.get(5).back(), 400);
      std::ranges::for_each(exchanges, [](Exchange& each) { each.check(); });
    }
    stage.self.sync();
  });
}

// The peer receives the two long sends in each order, so neither may wait for the other.
TEST_P(StreamBatches, RunTogetherOnBothHandlesOfTheLegacyStream) {
  with_queues("32", [](Stage& stage) {
    if (stage.gpu == Kind::kDouble) {
      TestStreams::make_legacy(stage.app_stream.handle());
    }
    warpline::Comm second = stage.self.make_comm();
    second.open_port();
    const std::array comms{&stage.comm, &second};
    Payload buffer = stage.is_first() ? Payload::of(1, kLongBytes, stage.gpu) : Payload(kLongBytes);
    for (const std::size_t first : {0, 1}) {
      if (stage.is_first()) {
        Batch batch(stage.comm, nullptr);
        batch.send(buffer, 1, 0);
        // NOLINTNEXTLINE(performance-no-int-to-ptr): it is CU_STREAM_LEGACY.
        batch.on(second, reinterpret_cast<wpl_stream>(1)).send(buffer, 1, 0, {.timeout = 20s});
        batch.enqueue();
        stage.comm.synchronize_port();
        second.check_port();
      } else {
        for (const std::size_t which : {first, 1 - first}) {
          buffer.blank();
          comms.at(which)->recv(buffer, 0, 0);
          buffer.expect(1);
        }
      }
    }
    stage.self.sync();
  });
}

// The comm whose collectives are launched first gets the stream itself.
TEST_P(StreamBatches, OfTwoCommsNeedOnlyOneHardwareQueue) {
  with_queues("1", [](Stage& stage) {
    warpline::Comm second = stage.self.make_comm();
    const std::array comms{&stage.comm, &second};
    std::array exchanges{Exchange(stage, 1, kLongBytes), Exchange(stage, 1, kLongBytes)};
    const int rank = stage.self.rank();
    Batch batch = batch_of(stage);
    const auto enqueue = [&](const std::function<void(int)>& add) {
      for (const int which : {rank, stage.peer}) {
        batch.on(*comms.at(which), stage.app_stream.handle());
        add(which);
      }
      const std::optional<Launches> launches = watch(stage, [&] { batch.enqueue(); });
      stage.finish_well();
      second.check_port();
      // Whether a collective first waits for the workspaces depends on the rank's timing.
      return static_cast<std::size_t>(std::ranges::count_if(
          launches.value_or(Launches()),
          [](const auto& each) { return each.kernel != KernelId::kCollectiveTurn; }));
    };
    for (const bool needs_table : {false, true, false, true}) {
      enqueue([&](int which) {
        if (needs_table) {
          batch.send({}, rank).recv({}, rank);
        }
        exchanges.at(which).add_to(batch, {.timeout = 20s});
      });
      std::ranges::for_each(exchanges, [](Exchange& each) { each.check(); });
      const std::size_t on_stream = enqueue([&](int which) {
        for (int i = 0; i <= which; ++i) {
          batch.run(warpline::barrier(), {.timeout = 20s});
        }
      });
      EXPECT_EQ(stage.self.value_of(0, on_stream), on_stream);
    }
    stage.self.sync();
  });
}

// The send's data comes late on the receive's stream, and the send's stream reads what has come.
TEST_P(StreamBatches, JoinAllTheStreamsOfAComm) {
  on_one_transport([](Stage& stage) {
    const std::unique_ptr<AppStream> other = AppStream::make();
    Payload source = Payload::of(3, 1000, stage.gpu);
    Payload out(1000, stage.gpu);
    Payload in(1000, stage.gpu);
    Payload seen(1000, stage.gpu);
    wpl::Launcher& launcher = wpl::Port::of(inner_comm(stage)).launcher();
    for (const bool in_graph : {false, true}) {
      play(stage, in_graph, [&] {
        launcher.wait_for(other->handle(), stage.app_stream.handle());
        other->launch({.kind = Act::kSleep, .value = 30'000'000});
        other->launch({.data = chars(out), .bytes = out.size(), .from = chars(source)});
        Batch batch = batch_of(stage);
        batch.send(out, stage.peer).on(stage.comm, other->handle()).recv(in, stage.peer).enqueue();
        stage.copy(seen, in);
        launcher.wait_for(stage.app_stream.handle(), other->handle());
      });
      stage.finish_well();
      seen.expect(3);
      for (Payload* const each : {&out, &in, &seen}) {
        each->blank();
      }
    }
    const AppStream::Graph unused = stage.app_stream.capture([&] {
      Batch batch = batch_of(stage);
      batch.send(out, stage.peer).on(stage.comm, other->handle()).recv(in, stage.peer);
      expect_refusal([&] { batch.enqueue(); }, WPL_ERR_INVALID, {"entry 1", "one graph capture"});
    });
    stage.self.sync();
  });
}

// Each batch has a side stream. The ranks enqueue the two batches in opposite orders.
TEST_P(StreamBatches, OnDifferentStreamsDoNotWaitForEachOther) {
  with_queues("32", [](Stage& stage) {
    const std::unique_ptr<AppStream> other = AppStream::make();
    const std::array streams{stage.app_stream.handle(), other->handle()};
    warpline::Comm second = stage.self.make_comm();
    second.open_port();
    std::array exchanges{Exchange(stage, 1, kLongBytes), Exchange(stage, 1, kLongBytes)};
    for (int round = 0; round < 3; ++round) {
      for (const int which : {stage.self.rank(), stage.peer}) {
        Batch batch(second, streams.at(which));
        batch.send({}, stage.peer, which).recv({}, stage.peer, which);
        exchanges.at(which).add_to(batch.on(stage.comm, streams.at(which)), {}, which).enqueue();
      }
      other->synchronize();
      stage.finish_well();
      second.check_port();
      std::ranges::for_each(exchanges, [](Exchange& each) { each.check(); });
    }
    stage.self.sync();
  });
}

TEST_P(StreamBatches, WorkOnAStreamThatHasNoMark) {
  on_one_transport([](Stage& stage) {
    Exchange exchange(stage, 2, kLongBytes);
    wpl::JobQueue& job_queue = wpl::Port::of(inner_comm(stage)).job_queue();
    wpl::Launcher& launcher = job_queue.launcher();
    std::vector<wpl::OwnedStream> streams;
    std::vector<wpl::LaunchCounter> counters;
    while (counters.empty() || counters.back().word != nullptr) {
      streams.emplace_back(launcher.create_stream(), wpl::StreamDeleter{launcher});
      wpl::JobQueue::StreamLock lock;
      counters.push_back(job_queue.begin_launch(streams.back().get(), lock));
    }
    for (int round = 0; round < 3; ++round) {
      Batch batch = batch_of(stage);
      const auto launches = watch(stage, [&] { exchange.add_to(batch).enqueue(); });
      EXPECT_TRUE(!launches || launches->front().kernel == KernelId::kUpload);
      stage.finish_well();
      exchange.check();
    }
    for (const wpl::LaunchCounter& counter : counters) {
      job_queue.undo_launch(counter);
    }
    stage.self.sync();
  });
}

TEST_P(StreamBatches, ThatAreRefusedEnqueueNoOperationAndFailTheirCollectives) {
  on_one_transport([](Stage& stage) {
    Payload early = Payload::of(9, 8, stage.gpu);
    Exchange exchange(stage, 1, 8);
    OnGpu<Values> values(stage.gpu, 1);
    Batch batch = batch_of(stage);
    for (const bool is_collective_wrong : {false, true}) {
      const std::span sums = fill(values, 0, 1);
      if (stage.is_first()) {
        batch.send(early, stage.peer, 7);
        is_collective_wrong ? batch.run(warpline::broadcast(sums, 5))
                            : batch.send(early, 5).run(warpline::allreduce(sums));
        expect_refusal([&] { batch.enqueue(); }, WPL_ERR_INVALID, {"entry 1", "5"});
        stage.finish_well();
      } else {
        batch.run(warpline::allreduce(sums)).enqueue();
        stage.finish();
        EXPECT_NE(wpl_port_status(stage.comm.handle(), WPL_PORT_CLEAR), WPL_OK);
      }
      exchange.add_to(batch).run(warpline::allreduce(fill(values, 0, 1))).enqueue();
      stage.finish_well();
      exchange.check();
      EXPECT_EQ(values.get().back(), 2);
    }
    stage.self.sync();
  });
}

TEST_P(StreamBatches, NameWhatIsWrongWithAnEntry) {
  on_one_transport([](Stage& stage) {
    Payload buffer(8, stage.gpu);
    wpl_operation send{};
    send.struct_bytes = sizeof send;
    send.verb = WPL_VERB_SEND;
    send.reserved = 1;
    wpl_batch_entry entry{};
    expect_ok(wpl_enqueue_batch(nullptr, 0));
    expect_invalid(wpl_enqueue_batch(nullptr, 1), {"`entries` is NULL"});
    expect_invalid(wpl_enqueue_batch(&entry, 1), {"entry 0", "struct_bytes"});
    entry.struct_bytes = sizeof entry;
    expect_invalid(wpl_enqueue_batch(&entry, 1), {"`comm` is NULL"});
    entry.comm = stage.comm.handle();
    entry.stream = stage.app_stream.handle();
    expect_invalid(wpl_enqueue_batch(&entry, 1), {"exactly one"});
    entry.operation = &send;
    expect_invalid(wpl_enqueue_batch(&entry, 1), {"`reserved` is 1"});
    const Channel channel(stage.comm, End::send(buffer, stage.peer).unpaired());
    expect_refusal([&] { batch_of(stage).fire(channel).fire(channel).enqueue(); }, WPL_ERR_INVALID,
                   {"entry 1", "fires that channel already"});
    EXPECT_TRUE(stage.app_stream.is_idle());
    stage.self.sync();
  });
}

// What follows each short struct would be refused as its `reserved`.
TEST_P(StreamBatches, TakeTheOperationsOfTheFirstRelease) {
  on_one_transport([](Stage& stage) {
    constexpr std::size_t kOldBytes = offsetof(wpl_operation, max_sms);
    Exchange exchange(stage, 1, 8);
    alignas(wpl_operation) std::array<std::byte, 3 * kOldBytes> old{};
    old.fill(std::byte{0xff});
    const auto at = [&](std::size_t i) {
      return reinterpret_cast<wpl_operation*>(old.data() + i * kOldBytes);
    };
    for (const std::size_t i : {0, 1}) {
      wpl_operation operation{};
      operation.struct_bytes = kOldBytes;
      operation.verb = i == 0 ? WPL_VERB_SEND : WPL_VERB_RECV;
      operation.peer = stage.peer;
      operation.data = (i == 0 ? exchange.out(0) : exchange.in(0)).data();
      operation.bytes = 8;
      std::memcpy(old.data() + i * kOldBytes, &operation, kOldBytes);
    }
    const wpl_stream stream = stage.app_stream.handle();
    expect_ok(wpl_enqueue(stage.comm.handle(), at(0), stream));
    expect_ok(wpl_enqueue(stage.comm.handle(), at(1), stream));
    stage.finish_well();
    exchange.check();
    wpl_group* group = nullptr;
    expect_ok(wpl_group_create(stage.comm.handle(), at(0), 2, &group));
    expect_ok(wpl_group_enqueue(group, WPL_GROUP_START | WPL_GROUP_WAIT, stream));
    stage.finish_well();
    exchange.check();
    stage.self.sync();
    wpl_group_destroy(group);
  });
}

TEST_P(StreamBatches, TakeNoMoreSmsThanTheirBound) {
  if (!gpus_map_each_other()) {
    GTEST_SKIP() << "needs ranks that map each other's memory";
  }
  run(GetParam().job(), [](Rank& self) {
    const std::unique_ptr<AppStream> app_stream = AppStream::make();
    play_on(transports(nullptr).front(), self, *app_stream, "max_sms = 3", [](Stage& stage) {
      const Place place(stage.self, kMiB, stage.gpu, true);
      Window window(stage.comm, place.region());
      Exchange one(stage, 1, kMiB);
      Exchange two(stage, 2, kMiB);
      const Channel channel = stage.one_way(stage.is_first() ? one.out(0) : one.in(0));
      Group group(stage.comm);
      one.add_to(group).prepare();
      open_gates(stage);
      Batch batch = batch_of(stage);
      const auto takes = [&](unsigned blocks, const std::function<void()>& enqueue) {
        const std::optional<Launches> launches = watch(stage, enqueue);
        stage.finish_well();
        EXPECT_EQ(launches ? launches->back().blocks : blocks, blocks);
      };
      for (const unsigned option : {0U, 1U, 4U}) {
        const Step step(stage.self, fmt::format("max_sms {}", option));
        const StreamOptions options{.max_sms = option};
        const unsigned bound = option != 0 ? option : 3;
        takes(bound, [&] { stage.stream.put(window, one.out(0), stage.peer, 0, options); });
        takes(bound, [&] { stage.stream.get(window, one.in(0), stage.peer, 0, options); });
        takes(stage.is_first() ? bound : 1, [&] { stage.stream.fire(channel, options); });
        takes(bound, [&] {
          stage.is_first() ? stage.stream.send(one.out(0), stage.peer, 0, options)
                           : stage.stream.recv(one.in(0), stage.peer, 0, options);
        });
      }
      takes(2, [&] { group.enqueue(stage.app_stream.handle()); });
      one.check();
      takes(4, [&] { one.add_to(batch, {.max_sms = 4}).enqueue(); });
      one.check();
      takes(4, [&] { two.add_to(batch).enqueue(); });
      two.check();
      stage.self.sync();
    });
  });
}

}  // namespace
}  // namespace suite
