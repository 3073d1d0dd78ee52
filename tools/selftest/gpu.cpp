#include "selftest/gpu.hpp"

#ifdef WARPLINE_HAS_CUDA

#include <array>
#include <numeric>
#include <warpline/collectives.hpp>

#include "bench/cuda_arena.hpp"
#include "bench/gpu_stream.hpp"

namespace warpline::selftest {
namespace {

class GpuPlace final : public Place {
 public:
  explicit GpuPlace(int rank) : arena_(kBytes, rank) {}

  [[nodiscard]] bench::GpuStream& stream() { return stream_; }

  void upload(Bytes to, const void* from) override {
    driver_.check(
        driver_.copy_to_device(bench::address_of(to.data()), from, to.size(), stream_.handle()),
        "copy to the GPU");
    stream_.spin_until_done();
  }

  void download(void* to, Bytes from) override {
    driver_.check(
        driver_.copy_to_host(to, bench::address_of(from.data()), from.size(), stream_.handle()),
        "copy from the GPU");
    stream_.spin_until_done();
  }

 private:
  [[nodiscard]] std::byte* data() const override { return arena_.data(); }

  const bench::CudaDriver& driver_ = bench::CudaDriver::get();
  bench::CudaArena arena_;  ///< First, since it chooses the GPU.
  bench::GpuStream stream_{0};
};

bench::GpuStream& stream_of(Trial& trial) { return static_cast<GpuPlace&>(trial.source).stream(); }

template <class Enqueue>
void run_rounds(Trial& trial, Enqueue enqueue) {
  trial.begin();
  for (int round = 0; round < kRounds; ++round) {
    trial.fill();
    enqueue();
    stream_of(trial).sleep_until_done();
    trial.comm.check_port();
    trial.check();
  }
}

void run_on_stream(Trial& trial, Group& group, bool as_graph) {
  bench::GpuStream& stream = stream_of(trial);
  trial.comm.open_port();
  group.prepare();
  const auto enqueue = [&] { group.enqueue(stream.handle()); };
  if (as_graph) {
    const bench::CudaOwner<CUgraphExec> graph = stream.capture(enqueue);
    run_rounds(trial, [&] { stream.replay(graph.get()); });
  } else {
    run_rounds(trial, enqueue);
  }
}

template <bool AsGraph>
void message_on_stream(Trial& trial) {
  Group group(trial.comm);
  group.recv(trial.in, trial.previous).send(trial.out, trial.next);
  run_on_stream(trial, group, AsGraph);
  trial.end({});
}

template <bool AsGraph>
void channel_on_stream(Trial& trial) {
  const std::vector<Channel> ends = make_channels(trial);
  Group group(trial.comm);
  group.fire(ends[1]).fire(ends[0]);
  run_on_stream(trial, group, AsGraph);
  trial.end(ends[0].query_path());
}

void put_on_stream(Trial& trial) {
  const std::size_t bytes = trial.out.size();
  const Region region = Region::allocate(bytes + sizeof(std::uint64_t), {&trial.context, true});
  const Window window(trial.comm, &region);
  const auto* const word = reinterpret_cast<const std::uint64_t*>(&region.allocated()[bytes]);
  trial.fill();
  trial.begin();
  Stream(trial.comm, stream_of(trial).handle())
      .put(window, trial.out, trial.next, 0, {.signal = Signal{.offset = bytes}})
      .wait_word(word, 1, trial.previous);
  stream_of(trial).sleep_until_done();
  trial.comm.check_port();
  trial.check(region.allocated().first(bytes), trial.previous);
  trial.end({});
}

/// The first few go by the port. The later ones go by workspace, where the ranks can map those.
void sum_on_stream(Trial& trial) {
  const auto ranks = static_cast<std::uint64_t>(trial.comm.size());
  std::vector<std::uint64_t> values(trial.in.size() / sizeof ranks);
  const std::span on_gpu(reinterpret_cast<std::uint64_t*>(trial.in.data()), values.size());
  trial.begin();
  for (std::uint64_t round = 1; round <= 2 * std::uint64_t{kRounds}; ++round) {
    std::iota(values.begin(), values.end(), round * trial.comm.rank());
    trial.destination.upload(trial.in, values.data());
    Stream(trial.comm, stream_of(trial).handle()).run(allreduce(on_gpu));
    stream_of(trial).sleep_until_done();
    trial.comm.check_port();
    trial.destination.download(values.data(), trial.in);
    for (std::size_t i = 0; i < values.size(); ++i) {
      require_value(values[i], round * ranks * (ranks - 1) / 2 + ranks * i);
    }
  }
  trial.end({});
}

void channel_in_kernel(Trial& trial) {
  std::vector<Channel> ends = make_channels(trial);
  const auto describe = [](bench::KernelLeg& leg, Bytes buffer, Channel& end) {
    leg.payload = {reinterpret_cast<unsigned char*>(buffer.data()), buffer.size(), nullptr};
    leg.messages = 1;
    leg.channel = device_handle(end);
  };
  bench::KernelLoop loop{};
  describe(loop.out, trial.out, ends[0]);
  describe(loop.in, trial.in, ends[1]);
  loop.port = device_handle(trial.comm);
  loop.steps = 1;
  loop.leads = trial.comm.rank() == 0;
  run_rounds(trial, [&] { stream_of(trial).run_loop(loop, true); });
  trial.end(ends[0].query_path());
}

constexpr unsigned kGpuChannel = kOnGpu | kChannel;

constexpr std::array kGpuStarted{
    Transfer{"stream: message", kOnGpu | kUsual, kMiB, message_on_stream<false>},
    Transfer{"stream: channel", kGpuChannel, kMiB, channel_on_stream<false>},
    Transfer{"stream: put", kOnGpu, kMiB, put_on_stream},
    Transfer{"stream: allreduce", kOnGpu, kMiB, sum_on_stream},
    Transfer{"graph: message", kOnGpu, 8, message_on_stream<true>},
    Transfer{"graph: channel", kGpuChannel, 8, channel_on_stream<true>},
    Transfer{"kernel: channel, 8 B", kGpuChannel | kUsual, 8, channel_in_kernel},
    Transfer{"kernel: channel, 64 KiB", kGpuChannel, 64 * kKiB, channel_in_kernel},
};

}  // namespace

std::unique_ptr<Place> open_gpu(int rank, std::string& why_not) {
  try {
    bench::CudaDriver::get().initialise();
  } catch (const bench::NoGpu& error) {
    why_not = error.what();
    return nullptr;
  }
  return std::make_unique<GpuPlace>(rank);
}

std::span<const Transfer> gpu_started_transfers() { return kGpuStarted; }

}  // namespace warpline::selftest

#else

namespace warpline::selftest {

std::unique_ptr<Place> open_gpu(int /*rank*/, std::string& why_not) {
  why_not = "this build has no CUDA support";
  return nullptr;
}

std::span<const Transfer> gpu_started_transfers() { return {}; }

}  // namespace warpline::selftest

#endif
