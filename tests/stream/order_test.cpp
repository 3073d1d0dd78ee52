// A comm's collectives run in the order of the calls, and a group's order cannot deadlock, on
// whichever streams.
#include "stream/stage.hpp"

namespace suite {
namespace {

class StreamOrder : public StageTest {};
SUITE_ON_PROCESS_STAGES(StreamOrder);

// The first stream is late on rank 0, and the second on rank 1.
TEST_P(StreamOrder, OfCollectivesIsThatOfTheCallsAndOfGraphsLaunches) {
  on_every_transport([](Stage& stage) {
    using Values = std::array<std::int32_t, 1024>;
    const std::unique_ptr<AppStream> other = AppStream::make();
    const std::array<AppStream*, 2> lanes{&stage.app_stream, other.get()};
    OnGpu<Values> values(stage.gpu, 2);
    const auto enqueue = [&](std::size_t which) {
      warpline::Stream(stage.comm, lanes.at(which)->handle())
          .run(warpline::allreduce(std::span(values.at(which)->data(), 1024)));
    };
    for (const unsigned in_graphs : {0U, 0U, 2U, 1U, 3U}) {
      const Step step(stage.self, fmt::format("graphs {:02b}", in_graphs));
      std::array<AppStream::Graph, 2> starts;
      for (const std::size_t which : {1, 0}) {
        const auto start = [=] { enqueue(which); };
        starts.at(which) = (in_graphs >> which) % 2 != 0 ? lanes.at(which)->capture(start) : start;
        Values mine{};
        mine.fill(which == 0 ? 1 : 100);
        values.set(mine, which);
      }
      stage.self.sync();
      lanes.at(stage.self.rank())->launch({.kind = Act::kSleep, .value = 60'000'000});
      starts[0]();
      starts[1]();
      other->synchronize();
      stage.finish_well();
      EXPECT_EQ(values.get(0).back(), 2);
      EXPECT_EQ(values.get(1).back(), 200);
    }
  });
}

// No event has been recorded for the first collective, since the comm had no graph then.
TEST_P(StreamOrder, OfAFirstGraphIsAfterACollectiveThatHasNotRunYet) {
  on_every_transport([](Stage& stage) {
    const std::unique_ptr<AppStream> other = AppStream::make();
    OnGpu<std::int32_t> values(stage.gpu, 2);
    const auto enqueue = [&](AppStream& stream, std::size_t which) {
      warpline::Stream(stage.comm, stream.handle())
          .run(warpline::allreduce(std::span(values.at(which), 1)));
    };
    values.set(1, 0);
    values.set(100, 1);
    stage.self.sync();
    if (stage.self.rank() == 0) {
      stage.app_stream.launch({.kind = Act::kSleep, .value = 300'000'000});
    }
    enqueue(stage.app_stream, 0);
    const AppStream::Graph second = other->capture([&] { enqueue(*other, 1); });
    second();
    other->synchronize();
    stage.finish_well();
    EXPECT_EQ(values.get(0), 2);
    EXPECT_EQ(values.get(1), 200);
  });
}

TEST_P(StreamOrder, OfAGroupDoesNotMatterOnFewSms) {
  on_one_transport([](Stage& stage) {
    constexpr std::size_t kPairs = 64;
    const std::unique_ptr<AppStream> narrow = AppStream::make(Layout::kProcesses, true);
    OnGpu<std::uint64_t> words(stage.gpu, 2 * kPairs);
    Group group(stage.comm);
    for (std::size_t i = 0; i < kPairs; ++i) {
      words.set(1000 + i, kPairs + i);
      group.recv(words.bytes(i), stage.self.rank(), i);
    }
    for (std::size_t i = 0; i < kPairs; ++i) {
      group.send(words.bytes(kPairs + i), stage.self.rank(), i);
    }
    group.enqueue(narrow->handle());
    narrow->synchronize();
    stage.finish_well();
    for (std::size_t i = 0; i < kPairs; ++i) {
      EXPECT_EQ(words.get(i), 1000 + i);
    }
  });
}

}  // namespace
}  // namespace suite
