#include "bench/gpu_collectives.hpp"

#include <warpline/stream.hpp>

#include "bench/gpu_stream.hpp"
#include "bench/watchdog.hpp"

namespace warpline::bench {
namespace {

/// A step is one collective, or a graph of several.
class TogetherOnStream {
 public:
  TogetherOnStream(const Team<WarplineMessenger>& team, Comm& comm, CudaArena& arena,
                   GpuStream& stream, const Settings& settings, std::size_t bytes)
      : comm_(comm),
        stream_(stream),
        settings_(settings),
        steps_(team, arena, settings.plan, bytes) {
    if (settings.starter == Starter::kGraph) {
      graph_ = stream_.capture([this] {
        for (std::size_t done = 0; done < settings_.graph_steps; ++done) {
          enqueue();
        }
      });
    }
  }

  [[nodiscard]] std::size_t window() const { return 1; }
  [[nodiscard]] std::size_t messages_per_step() const { return graph_ ? settings_.graph_steps : 1; }

  void run(std::size_t steps) {
    watchdog_.arm();
    for (std::size_t done = 0; done < steps; ++done) {
      graph_ ? stream_.replay(graph_.get()) : enqueue();
      if (settings_.plan.handling == Handling::kValidated) {
        stream_.spin_until_done();
        comm_.check_port();
        steps_.accept();
      }
    }
    stream_.sleep_until_done();
    watchdog_.disarm();
    comm_.check_port();
  }

 private:
  void enqueue() {
    warpline::Stream(comm_, stream_.handle())
        .run(WarplineMessenger::describe(steps_.prepare(), comm_.size()),
             {.timeout = kOperationTimeout});
  }

  Comm& comm_;
  GpuStream& stream_;
  const Settings& settings_;
  Watchdog watchdog_{comm_.handle(), kBatchLimit};
  Together<WarplineMessenger, CudaArena> steps_;
  CudaOwner<CUgraphExec> graph_;
};

}  // namespace

void sweep_collectives_from_gpu(Team<WarplineMessenger>& team, Comm& comm, CudaArena& arena,
                                const Settings& settings, const RowSink& sink) {
  Probe probe(team);
  GpuStream stream(0);
  comm.open_port();
  for (const std::size_t size : settings.plan.sizes) {
    Row row = measure_exchange(
        team, probe, TogetherOnStream(team, comm, arena, stream, settings, size), settings.plan);
    row.size = size;
    row.path = "stream";  // A collective on a stream does not say which way it went.
    if (team.rank() == 0) {
      sink(row);
    }
  }
}

}  // namespace warpline::bench
