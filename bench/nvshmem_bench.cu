// `warpline bench latency --memory cuda --from STARTER --compute 0`, on NVSHMEM and with the same
// timing. beside_nvshmem.py builds it and starts two ranks under mpirun:
//
//   nvshmem_bench stream|graph|kernel|allreduce|halo SECONDS SIZE...
//
// A message is a put with a signal, and a wait for that signal. The last two forms are `warpline
// bench allreduce --from stream` and `halo --from graph --compute 0` instead. Rank 0 prints a JSON
// object for each row, with fields named as in `warpline bench --json`.
#include <cuda_runtime.h>
#include <mpi.h>
#include <nvshmem.h>
#include <nvshmemx.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/work/timing.hpp"
#include "mpi_messenger.hpp"

namespace warpline::bench {
namespace {

constexpr unsigned kBlockThreads = 1024;

/// Every replay sets the signal to 1, 2 and so on up to this. A wait is for the exact value, so the
/// last one of a replay cannot pass for the first of the next.
constexpr std::size_t kGraphSteps = 100;

enum class Starter { kStream, kGraph, kKernel, kAllreduce, kHalo };

/// The addresses are symmetric.
struct Pair {
  unsigned char* outbox;
  unsigned char* inbox;
  std::uint64_t* signal;
  std::size_t bytes;
  int partner;
  bool leads;
};

void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(cudaGetErrorString(error));
  }
}

__global__ void compute() {}

template <unsigned kThreads>
__device__ void send(const Pair& pair, std::uint64_t number) {
  if constexpr (kThreads == 1) {
    nvshmem_putmem_signal_nbi(pair.inbox, pair.outbox, pair.bytes, pair.signal, number,
                              NVSHMEM_SIGNAL_SET, pair.partner);
  } else {
    nvshmemx_putmem_signal_nbi_block(pair.inbox, pair.outbox, pair.bytes, pair.signal, number,
                                     NVSHMEM_SIGNAL_SET, pair.partner);
  }
}

template <unsigned kThreads>
__device__ void receive(const Pair& pair, std::uint64_t number) {
  if (threadIdx.x == 0) {
    nvshmem_signal_wait_until(pair.signal, NVSHMEM_CMP_EQ, number);
  }
  if constexpr (kThreads > 1) {
    __syncthreads();
  }
}

template <unsigned kThreads>
__global__ void __launch_bounds__(kThreads)
    run_loop(Pair pair, std::uint64_t done, std::size_t steps) {
  for (std::uint64_t number = done + 1; number <= done + steps; ++number) {
    if (!pair.leads) {
      receive<kThreads>(pair, number);
    }
    send<kThreads>(pair, number);
    if (pair.leads) {
      receive<kThreads>(pair, number);
    }
  }
}

template <unsigned kThreads>
__global__ void __launch_bounds__(kThreads) send_once(Pair pair, std::uint64_t number) {
  send<kThreads>(pair, number);
}

__global__ void receive_once(Pair pair, std::uint64_t number) { receive<1>(pair, number); }

__global__ void set_signal(Pair pair, std::uint64_t number) {
  nvshmemx_signal_op(pair.signal, number, NVSHMEM_SIGNAL_SET, pair.partner);
}

/// What one block sends of a halo.
struct Strip {
  unsigned offset;
  unsigned bytes;
};

struct HaloLaunch {
  static constexpr unsigned kMostStrips = 128;

  Pair pair;
  std::uint64_t* awaited;  ///< What the signal was after the last step.
  Strip strips[kMostStrips];
};

/// The last block waits for the partner's strips, and each of the others sends one.
__global__ void __launch_bounds__(kBlockThreads)
    exchange_halo(const __grid_constant__ HaloLaunch launch) {
  const Pair& pair = launch.pair;
  if (blockIdx.x + 1 < gridDim.x) {
    const Strip strip = launch.strips[blockIdx.x];
    nvshmemx_putmem_signal_nbi_block(pair.inbox + strip.offset, pair.outbox + strip.offset,
                                     strip.bytes, pair.signal, 1, NVSHMEM_SIGNAL_ADD, pair.partner);
  } else if (threadIdx.x == 0) {
    nvshmem_signal_wait_until(pair.signal, NVSHMEM_CMP_GE, *launch.awaited += blockIdx.x);
  }
}

template <class Element>
Element* allocate(std::size_t count) {
  void* const memory = nvshmem_calloc(count, sizeof(Element));
  if (memory == nullptr) {
    throw std::runtime_error("cannot allocate " + std::to_string(count) + " on the symmetric heap");
  }
  return static_cast<Element*>(memory);
}

/// A stream, for which the host sleeps.
class Lane {
 public:
  Lane() {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    check(cudaEventCreateWithFlags(&ended_, cudaEventBlockingSync | cudaEventDisableTiming));
  }
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() {
    cudaEventDestroy(ended_);
    cudaStreamDestroy(stream_);
  }

  operator cudaStream_t() const { return stream_; }

  void finish() const {
    check(cudaPeekAtLastError());
    check(cudaEventRecord(ended_, stream_));
    check(cudaEventSynchronize(ended_));
  }

 private:
  cudaStream_t stream_ = nullptr;
  cudaEvent_t ended_ = nullptr;
};

template <class Enqueue>
cudaGraphExec_t capture(cudaStream_t stream, Enqueue enqueue) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t instance = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  enqueue();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiateWithFlags(&instance, graph, 0));
  check(cudaGraphDestroy(graph));
  return instance;
}

/// It depends on the position, so bytes that land in the wrong place are seen, and has no zero.
std::vector<unsigned char> filling_of(int rank, std::size_t bytes) {
  std::minstd_rand next(static_cast<unsigned>(rank) + 1);
  std::vector<unsigned char> filling(bytes);
  std::generate(filling.begin(), filling.end(), [&] { return next() % 255 + 1; });
  return filling;
}

void fill(unsigned char* outbox, std::size_t bytes, int rank) {
  check(cudaMemcpy(outbox, filling_of(rank, bytes).data(), bytes, cudaMemcpyHostToDevice));
}

void require_filling(const unsigned char* inbox, std::size_t bytes, int sender) {
  std::vector<unsigned char> arrived(bytes);
  check(cudaMemcpy(arrived.data(), inbox, bytes, cudaMemcpyDeviceToHost));
  if (arrived != filling_of(sender, bytes)) {
    throw std::runtime_error("the bytes that arrived are not those that were sent");
  }
}

/// A step is a graph of halo exchanges, one kernel each. No put waits for its receiver, so the
/// exchanges take turns between two inboxes. Both ranks make and destroy it together.
class Halos {
 public:
  Halos(const Team<MpiMessenger>& team, std::size_t cells)
      : bytes_(halo_bytes(cells)),
        stride_(inbox_offset(bytes_)),
        memory_(allocate<unsigned char>(3 * stride_)),
        words_(allocate<std::uint64_t>(32)),
        partner_(team.partner()) {
    HaloLaunch launch{{memory_, nullptr, words_, bytes_, partner_, false}, words_ + 16, {}};
    const unsigned strips = cut_into_strips(cells, launch.strips);
    fill(memory_, bytes_, team.rank());
    graph_ = capture(stream_, [&] {
      for (std::size_t step = 0; step < kGraphSteps; ++step) {
        launch.pair.inbox = memory_ + (1 + step % 2) * stride_;
        compute<<<1, 1, 0, stream_>>>();
        exchange_halo<<<strips + 1, kBlockThreads, 0, stream_>>>(launch);
      }
    });
    check(cudaDeviceSynchronize());
  }
  Halos(const Halos&) = delete;
  Halos& operator=(const Halos&) = delete;
  ~Halos() {
    if (std::uncaught_exceptions() == 0) {
      cudaGraphExecDestroy(graph_);
      nvshmem_free(words_);
      nvshmem_free(memory_);
    }
  }

  [[nodiscard]] std::size_t window() const { return kHaloSides; }
  [[nodiscard]] std::size_t messages_per_step() const { return kGraphSteps; }
  [[nodiscard]] const char* path() const { return "put-signal"; }

  void run(std::size_t steps) {
    for (std::size_t replay = 0; replay < steps; ++replay) {
      check(cudaGraphLaunch(graph_, stream_));
    }
    stream_.finish();
  }

  void require_delivery() const {
    require_filling(memory_ + stride_, bytes_, partner_);
    require_filling(memory_ + 2 * stride_, bytes_, partner_);
  }

 private:
  static unsigned cut_into_strips(std::size_t cells, Strip* strips) {
    constexpr std::size_t kStripsOfAFace = 8;  // The fastest of 4, 8 and 14 on an H100.
    const auto sides = halo_sides(cells);
    const std::size_t longest =
        std::max<std::size_t>((sides[0].bytes / kStripsOfAFace + 16) / 16 * 16, 8 * 1024);
    unsigned count = 0;
    for (const HaloSide& side : sides) {
      for (std::size_t at = 0; at < side.bytes; at += longest) {
        strips[count++] = {static_cast<unsigned>(side.offset + at),
                           static_cast<unsigned>(std::min(longest, side.bytes - at))};
      }
    }
    return count;
  }

  std::size_t bytes_;
  std::size_t stride_;
  unsigned char* memory_;
  std::uint64_t* words_;
  int partner_;
  Lane stream_;
  cudaGraphExec_t graph_ = nullptr;
};

/// A step is a sum of floats. Both ranks make and destroy it together.
class Sums {
 public:
  Sums(const Team<MpiMessenger>& team, std::size_t bytes)
      : values_(bytes / sizeof(float), static_cast<float>(team.rank() + 1)),
        input_(allocate<float>(values_.size())),
        output_(allocate<float>(values_.size())) {
    check(cudaMemcpy(input_, values_.data(), values_.size() * sizeof(float), cudaMemcpyDefault));
    check(cudaDeviceSynchronize());
  }
  Sums(const Sums&) = delete;
  Sums& operator=(const Sums&) = delete;
  ~Sums() {
    if (std::uncaught_exceptions() == 0) {
      nvshmem_free(output_);
      nvshmem_free(input_);
    }
  }

  [[nodiscard]] std::size_t window() const { return 1; }
  [[nodiscard]] std::size_t messages_per_step() const { return 1; }
  [[nodiscard]] const char* path() const { return "sum-reduce"; }

  void run(std::size_t steps) {
    for (std::size_t done = 0; done < steps; ++done) {
      nvshmemx_float_sum_reduce_on_stream(NVSHMEM_TEAM_WORLD, output_, input_, values_.size(),
                                          stream_);
    }
    stream_.finish();
  }

  void require_delivery() {
    check(cudaMemcpy(values_.data(), output_, values_.size() * sizeof(float), cudaMemcpyDefault));
    if (values_ != std::vector<float>(values_.size(), 3)) {
      throw std::runtime_error("a sum is wrong");
    }
  }

 private:
  std::vector<float> values_;
  float* input_;
  float* output_;
  Lane stream_;
};

/// A step is a round trip, or a graph of them. Both ranks make and destroy it together.
class PingPong {
 public:
  PingPong(const Team<MpiMessenger>& team, Starter starter, std::size_t bytes)
      : starter_(starter),
        pair_{allocate<unsigned char>(bytes),
              allocate<unsigned char>(bytes),
              allocate<std::uint64_t>(1),
              bytes,
              team.partner(),
              team.leads()} {
    fill(pair_.outbox, bytes, team.rank());
    if (starter == Starter::kGraph) {
      graph_ = capture(stream_, [this] { enqueue_steps(0, kGraphSteps); });
    }
    check(cudaDeviceSynchronize());
  }
  PingPong(const PingPong&) = delete;
  PingPong& operator=(const PingPong&) = delete;

  /// Freeing waits for the other rank, so it is left out when one has failed.
  ~PingPong() {
    if (std::uncaught_exceptions() != 0) {
      return;
    }
    if (graph_ != nullptr) {
      cudaGraphExecDestroy(graph_);
    }
    nvshmem_free(pair_.signal);
    nvshmem_free(pair_.inbox);
    nvshmem_free(pair_.outbox);
  }

  [[nodiscard]] std::size_t window() const { return 1; }
  [[nodiscard]] std::size_t messages_per_step() const { return graph_ ? 2 * kGraphSteps : 2; }
  [[nodiscard]] const char* path() const {
    return graph_ && is_copied() ? "put, signal kernel" : "put-signal";
  }

  void run(std::size_t steps) {
    if (starter_ == Starter::kStream) {
      enqueue_steps(done_, steps);
    } else if (starter_ == Starter::kGraph) {
      for (std::size_t replay = 0; replay < steps; ++replay) {
        check(cudaGraphLaunch(graph_, stream_));
      }
    } else if (pair_.bytes <= kOneThreadBytes) {
      run_loop<1><<<1, 1, 0, stream_>>>(pair_, done_, steps);
    } else {
      run_loop<kBlockThreads><<<1, kBlockThreads, 0, stream_>>>(pair_, done_, steps);
    }
    stream_.finish();
    done_ += steps;
  }

  void require_delivery() const { require_filling(pair_.inbox, pair_.bytes, pair_.partner); }

 private:
  /// Past this, a copy on the stream beats one block's.
  [[nodiscard]] bool is_copied() const { return pair_.bytes > 128 * 1024; }

  // The signals and waits that NVSHMEM puts on a stream cannot all be replayed, so in a graph
  // kernels make them.
  void enqueue_send(std::uint64_t number) {
    compute<<<1, 1, 0, stream_>>>();
    if (starter_ == Starter::kStream) {
      nvshmemx_putmem_signal_on_stream(pair_.inbox, pair_.outbox, pair_.bytes, pair_.signal, number,
                                       NVSHMEM_SIGNAL_SET, pair_.partner, stream_);
    } else if (is_copied()) {
      nvshmemx_putmem_on_stream(pair_.inbox, pair_.outbox, pair_.bytes, pair_.partner, stream_);
      set_signal<<<1, 1, 0, stream_>>>(pair_, number);
    } else if (pair_.bytes <= kOneThreadBytes) {
      send_once<1><<<1, 1, 0, stream_>>>(pair_, number);
    } else {
      send_once<kBlockThreads><<<1, kBlockThreads, 0, stream_>>>(pair_, number);
    }
  }

  void enqueue_steps(std::uint64_t done, std::size_t steps) {
    for (std::uint64_t number = done + 1; number <= done + steps; ++number) {
      if (pair_.leads) {
        enqueue_send(number);
      }
      if (starter_ == Starter::kStream) {
        nvshmemx_signal_wait_until_on_stream(pair_.signal, NVSHMEM_CMP_EQ, number, stream_);
      } else {
        receive_once<<<1, 1, 0, stream_>>>(pair_, number);
      }
      if (!pair_.leads) {
        enqueue_send(number);
      }
    }
  }

  Starter starter_;
  Pair pair_;
  Lane stream_;
  cudaGraphExec_t graph_ = nullptr;
  std::uint64_t done_ = 0;
};

Starter read_starter(const std::vector<std::string>& words) {
  const std::vector<std::string> names{"stream", "graph", "kernel", "allreduce", "halo"};
  const auto found =
      words.size() < 4 ? names.end() : std::find(names.begin(), names.end(), words[1]);
  if (found == names.end()) {
    throw std::runtime_error(
        "the form is: nvshmem_bench stream|graph|kernel|allreduce|halo SECONDS SIZE...");
  }
  return static_cast<Starter>(found - names.begin());
}

void start_nvshmem(int rank) {
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus));
  check(cudaSetDevice(rank % gpus));
  MPI_Comm world = MPI_COMM_WORLD;
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  attributes.mpi_comm = &world;
  if (nvshmemx_init_attr(NVSHMEMX_INIT_WITH_MPI_COMM, &attributes) != 0) {
    throw std::runtime_error("cannot start NVSHMEM");
  }
  static_cast<void>(cudaGetLastError());  // What it tried and did without is no failure of ours.
}

void measure(const std::vector<std::string>& words) {
  const Starter starter = read_starter(words);
  Plan plan;
  plan.seconds = std::stod(words[2]);
  MpiMessenger messenger;
  Team team(messenger);
  if (messenger.size() != 2) {
    throw std::runtime_error("it needs a job of 2 ranks");
  }
  start_nvshmem(team.rank());
  Probe probe(team);
  const auto report = [&](auto&& exchange, std::size_t bytes) {
    const Row row = measure_exchange(team, probe, exchange, plan);
    exchange.require_delivery();
    if (team.rank() == 0) {
      std::printf("{\"bytes\":%zu,\"path\":\"%s\",\"median_us\":%g,\"cpu_share\":%g}\n", bytes,
                  exchange.path(), row.median_us, row.cpu_share.value());
      std::fflush(stdout);
    }
  };
  for (std::size_t i = 3; i < words.size(); ++i) {
    const std::size_t bytes = std::stoull(words[i]);
    if (starter == Starter::kAllreduce) {
      report(Sums(team, bytes), bytes);
    } else if (starter == Starter::kHalo) {
      report(Halos(team, bytes), bytes);
    } else {
      report(PingPong(team, starter, bytes), bytes);
    }
  }
  nvshmem_finalize();
}

}  // namespace
}  // namespace warpline::bench

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    warpline::bench::measure({argv, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "nvshmem_bench: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
  return 0;
}
