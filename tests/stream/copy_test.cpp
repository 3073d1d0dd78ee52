// Copies within one rank: alone, and in the launch of a batch's messages.
#include "stream/fifos.hpp"

namespace suite {
namespace {

class StreamCopies : public StageTest {
 protected:
  static wpl_operation operation_of(wpl_verb verb, const Payload& buffer) {
    wpl_operation operation{};
    operation.struct_bytes = sizeof operation;
    operation.verb = verb;
    operation.data = buffer.data();
    operation.bytes = buffer.size();
    return operation;
  }

  static wpl_operation copy_of(const Payload& to, const Payload& from) {
    wpl_operation copy = operation_of(WPL_VERB_COPY, to);
    copy.source = from.data();
    return copy;
  }

  static void enqueue_together(Stage& stage, std::span<const wpl_operation> operations) {
    std::vector<wpl_batch_entry> entries;
    for (const wpl_operation& each : operations) {
      entries.push_back({sizeof(wpl_batch_entry), stage.comm.handle(), stage.app_stream.handle(),
                         &each, nullptr, 0});
    }
    expect_ok(wpl_enqueue_batch(entries.data(), entries.size()));
  }
};
SUITE_ON_PROCESS_STAGES(StreamCopies);

TEST_P(StreamCopies, TakeAnyLengthAndAlignmentAndReportTheirEnd) {
  on_one_transport([](Stage& stage) {
    for (const std::size_t bytes : {std::size_t{0}, std::size_t{3}, kLongBytes}) {
      const Payload from = Payload::of(5, bytes, stage.gpu);
      const Payload to(bytes, stage.gpu, 1);
      for (wpl_operation copy : {copy_of(to, from), copy_of(to, to)}) {
        copy.completion = stage.noted().completion;
        expect_ok(wpl_enqueue(stage.comm.handle(), &copy, stage.app_stream.handle()));
        EXPECT_EQ(stage.finish_well().at(0).bytes, bytes);
        to.expect(5);
      }
    }
  });
}

// A copy with a completion does not fit a kernel's arguments, and nor do many.
TEST_P(StreamCopies, RunInTheLaunchOfTheMessagesBesideThem) {
  on_every_transport([](Stage& stage) {
    for (const auto& [count, bytes, reports] : {std::tuple{1, std::size_t{8}, false},
                                                {3, kLongBytes, false},
                                                {1, kLongBytes, true},
                                                {40, std::size_t{100}, false}}) {
      const Payload out = Payload::of(1, bytes, stage.gpu);
      std::vector<Payload> ins;
      std::vector operations{operation_of(WPL_VERB_SEND, out)};
      for (int i = 0; i < count; ++i) {
        operations.push_back(copy_of(ins.emplace_back(bytes, stage.gpu), out));
        operations.back().completion = reports ? stage.results.at() : nullptr;
      }
      operations.push_back(operation_of(WPL_VERB_RECV, ins.emplace_back(bytes, stage.gpu)));
      operations.front().peer = operations.back().peer = stage.peer;
      const AppStream::Graph eager = [&] { enqueue_together(stage, operations); };
      for (const AppStream::Graph& step : {eager, stage.app_stream.capture(eager), eager}) {
        step();
        stage.finish_well();
        for (Payload& in : ins) {
          in.expect(1);
          in.blank();
        }
      }
      if (stage.gpu == Kind::kDouble && stage.is_mapped() && !reports && count < 40) {
        EXPECT_EQ(TestStreams::watch(stage.app_stream.handle(), eager).size(), 1);
        stage.finish_well();
      }
      stage.self.sync();
    }
  });
}

TEST_P(StreamCopies, RefuseBuffersThatOverlapOrThatTheGpuCannotReach) {
  on_one_transport([](Stage& stage) {
    const Payload buffer(16, stage.gpu);
    const Payload pageable(16);
    const auto enqueue = [&](const wpl_operation& operation) {
      return wpl_enqueue(stage.comm.handle(), &operation, stage.app_stream.handle());
    };
    expect_invalid(enqueue(copy_of(buffer, pageable)), {"`source`", "pinned"});
    expect_invalid(enqueue(copy_of(pageable, buffer)), {"`data`", "pinned"});
    wpl_operation shifted = copy_of(buffer, buffer);
    shifted.source = buffer.data() + 7;
    shifted.bytes = 8;
    expect_invalid(enqueue(shifted), {"overlap"});
    shifted.verb = WPL_VERB_SEND;
    expect_invalid(enqueue(shifted), {"`source`", "no use"});
    EXPECT_TRUE(stage.app_stream.is_idle());
  });
}

TEST_P(StreamCopies, LeaveOperationsThatHaveNoSourceMemberValid) {
  on_one_transport([](Stage& stage) {
    const Payload out = Payload::of(2, 8, stage.gpu);
    const Payload in(8, stage.gpu);
    std::array operations{operation_of(WPL_VERB_SEND, out), operation_of(WPL_VERB_RECV, in)};
    for (wpl_operation& each : operations) {
      each.struct_bytes = offsetof(wpl_operation, source);
      each.peer = stage.peer;
      each.source = &each;  // This would be refused if it were read.
    }
    enqueue_together(stage, operations);
    stage.finish_well();
    in.expect(2);
    stage.self.sync();
  });
}

}  // namespace
}  // namespace suite
