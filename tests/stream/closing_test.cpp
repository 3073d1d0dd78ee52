// Closing one comm while the GPU waits for another.
#include "stream/fifos.hpp"

namespace suite {
namespace {

class StreamClosings : public StageTest {};
SUITE_ON_PROCESS_STAGES(StreamClosings);

TEST_P(StreamClosings, WaitOnlyForTheirOwnComm) {
  on_one_transport([](Stage& stage) {
    const std::unique_ptr<AppStream> other_stream = AppStream::make();
    Payload buffer(kLongBytes, stage.gpu);
    OnGpu<float> value(stage.gpu, 1);
    Payload unsent(8, stage.gpu);
    for (const bool aborts : {false, true}) {
      warpline::Comm other = stage.comm.split(0, 0).value();
      warpline::Stream on_other(other, other_stream->handle());
      stage.is_first() ? other.send(buffer, 1, 0) : void(other.recv(buffer, 0, 0));
      for (int i = 0; i < 20; ++i) {
        on_other.run(warpline::allreduce(std::span(value.at(), 1)));
        stage.is_first() ? on_other.send(buffer, 1, 0) : on_other.recv(buffer, 0, 0);
        other_stream->synchronize();
      }
      stage.is_first() ? buffer.blank() : buffer.fill(1);
      stage.self.sync();
      if (stage.is_first()) {
        stage.recv(From::kStream, buffer, 0);
        on_other.recv(unsent, 1, 5);
        if (aborts) {
          other.abort();
          other.close();
        } else {
          expect_refusal([&] { other.close(); }, WPL_ERR_ABORTED, {"on the GPU", "rank 1"});
        }
        other_stream->synchronize();
        EXPECT_FALSE(stage.app_stream.is_idle());
      }
      stage.self.sync();
      stage.is_first() ? void() : stage.send(From::kStream, buffer, 0);
      stage.finish_well();
      buffer.expect(1);
    }
  });
}

}  // namespace
}  // namespace suite
