// FIFOs in pinned memory, between GPUs that cannot map each other.
#include "stream/fifos.hpp"

namespace suite {
namespace {

class StreamPinnedFifos : public StageTest {
 protected:
  /// The messages go while neither host can touch its comm.
  static void exchange_without_host(Stage& stage) {
    open_gates(stage);
    for (const std::size_t bytes : {5UL, 32 * kKiB, kLongBytes, 9 * kMiB}) {
      Payload out = Payload::of(bytes + stage.self.rank(), bytes, stage.gpu);
      Payload in(bytes, stage.gpu);
      Group exchange(stage.comm);
      exchange.send(out, stage.peer, 1).recv(in, stage.peer, 1).prepare();
      const AppStream::Graph replay =
          stage.app_stream.capture([&] { exchange.enqueue(stage.app_stream.handle()); });
      {
        const wpl::Comm::Lock comm_lock(inner_comm(stage));
        stage.self.sync();
        replay();
        stage.app_stream.synchronize();
        stage.self.sync();
      }
      stage.finish_well();
      in.expect(bytes + stage.peer);
    }
    // The host then takes the matching back, with a message in the FIFO.
    Payload last = Payload::of(stage.self.rank(), 100, stage.gpu);
    Payload in(100, Kind::kHost);
    stage.send(From::kStream, last, 2);
    stage.finish_well();
    stage.comm.recv(in, stage.peer, 2);
    in.expect(stage.peer);
  }

  static void with(const std::function<std::string(const Rank&)>& settings_of,
                   const Play& first = {}) {
    run(GetParam().job(), [&](Rank& self) {
      const std::unique_ptr<AppStream> app_stream = AppStream::make();
      play_on(kTransports[0], self, *app_stream, settings_of(self), [&](Stage& stage) {
        first ? first(stage) : void();
        exchange_without_host(stage);
      });
    });
  }
};
SUITE_ON_PROCESS_STAGES(StreamPinnedFifos);

TEST_P(StreamPinnedFifos, ServeRanksThatMayNotUseCudaIpc) {
  with([](const Rank& /*self*/) { return "transport = shm"; });
}

TEST_P(StreamPinnedFifos, ServeAPairOfWhichOneCannotMapOrAllocate) {
  if (GetParam().gpu != Gpu::kDouble) {
    GTEST_SKIP() << "needs a GPU that refuses for one rank";
  }
  const auto defaults = [](const Rank& /*self*/) { return ""; };
  with(defaults, [](Stage& stage) { TestAccelerator::current().refuse_open(stage.is_first()); });
  with(defaults,
       [](Stage& stage) { TestAccelerator::current().refuse_allocation(stage.is_first()); });
}

}  // namespace
}  // namespace suite
