// `warpline bench latency --memory cuda --from STARTER --compute 0`, on NVSHMEM and with the same
// timing. beside_nvshmem.py builds it and starts two ranks under mpirun:
//
//   nvshmem_bench stream|graph|kernel SECONDS SIZE...
//
// A message is a put with a signal, and a wait for that signal. Rank 0 prints a JSON object for
// each row, with fields named as in `warpline bench --json`.
#include <cuda_runtime.h>
#include <mpi.h>
#include <nvshmem.h>
#include <nvshmemx.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <exception>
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

enum class Starter { kStream, kGraph, kKernel };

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

__global__ void set_signal(Pair pair, std::uint64_t number) {
  nvshmemx_signal_op(pair.signal, number, NVSHMEM_SIGNAL_SET, pair.partner);
}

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

std::size_t count_copies(cudaGraph_t graph) {
  std::size_t count = 0;
  check(cudaGraphGetNodes(graph, nullptr, &count));
  std::vector<cudaGraphNode_t> nodes(count);
  check(cudaGraphGetNodes(graph, nodes.data(), &count));
  return std::count_if(nodes.begin(), nodes.end(), [](cudaGraphNode_t node) {
    cudaGraphNodeType type{};
    check(cudaGraphNodeGetType(node, &type));
    return type == cudaGraphNodeTypeMemcpy;
  });
}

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
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    check(cudaEventCreateWithFlags(&ended_, cudaEventBlockingSync | cudaEventDisableTiming));
    check(cudaMemsetAsync(pair_.outbox, filling_of(team.rank()), bytes, stream_));
    if (starter == Starter::kGraph) {
      make_graph();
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
    cudaEventDestroy(ended_);
    cudaStreamDestroy(stream_);
    nvshmem_free(pair_.signal);
    nvshmem_free(pair_.inbox);
    nvshmem_free(pair_.outbox);
  }

  [[nodiscard]] std::size_t window() const { return 1; }
  [[nodiscard]] std::size_t messages_per_step() const { return graph_ ? 2 * kGraphSteps : 2; }
  [[nodiscard]] const char* path() const {
    return signals_apart_ ? "put, signal kernel" : "put-signal";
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
    check(cudaPeekAtLastError());
    check(cudaEventRecord(ended_, stream_));
    check(cudaEventSynchronize(ended_));
    done_ += steps;
  }

  void require_delivery() const {
    std::vector<unsigned char> arrived(pair_.bytes);
    check(cudaMemcpy(arrived.data(), pair_.inbox, pair_.bytes, cudaMemcpyDeviceToHost));
    if (arrived != std::vector<unsigned char>(pair_.bytes, filling_of(pair_.partner))) {
      throw std::runtime_error("the bytes that arrived are not those that were sent");
    }
  }

 private:
  static unsigned char filling_of(int rank) { return static_cast<unsigned char>(rank + 1); }

  template <class Element>
  static Element* allocate(std::size_t count) {
    void* const memory = nvshmem_calloc(count, sizeof(Element));
    if (memory == nullptr) {
      throw std::runtime_error("cannot allocate " + std::to_string(count) +
                               " on the symmetric heap");
    }
    return static_cast<Element*>(memory);
  }

  void enqueue_send(std::uint64_t number) {
    compute<<<1, 1, 0, stream_>>>();
    if (signals_apart_) {
      nvshmemx_putmem_on_stream(pair_.inbox, pair_.outbox, pair_.bytes, pair_.partner, stream_);
      set_signal<<<1, 1, 0, stream_>>>(pair_, number);
    } else {
      nvshmemx_putmem_signal_on_stream(pair_.inbox, pair_.outbox, pair_.bytes, pair_.signal, number,
                                       NVSHMEM_SIGNAL_SET, pair_.partner, stream_);
    }
  }

  void enqueue_steps(std::uint64_t done, std::size_t steps) {
    for (std::uint64_t number = done + 1; number <= done + steps; ++number) {
      if (pair_.leads) {
        enqueue_send(number);
      }
      nvshmemx_signal_wait_until_on_stream(pair_.signal, NVSHMEM_CMP_EQ, number, stream_);
      if (!pair_.leads) {
        enqueue_send(number);
      }
    }
  }

  cudaGraph_t capture() {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
    enqueue_steps(0, kGraphSteps);
    check(cudaStreamEndCapture(stream_, &graph));
    return graph;
  }

  // Where NVSHMEM cannot use a stream's write-value operation, it copies the signal from its own
  // stack, which a replay would read long after. A kernel then sets the signal instead.
  void make_graph() {
    cudaGraph_t graph = capture();
    if (count_copies(graph) > kGraphSteps) {
      check(cudaGraphDestroy(graph));
      signals_apart_ = true;
      graph = capture();
    }
    check(cudaGraphInstantiateWithFlags(&graph_, graph, 0));
    check(cudaGraphDestroy(graph));
  }

  Starter starter_;
  Pair pair_;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t ended_ = nullptr;
  cudaGraphExec_t graph_ = nullptr;
  bool signals_apart_ = false;
  std::uint64_t done_ = 0;
};

Starter read_starter(const std::vector<std::string>& words) {
  const std::vector<std::string> names{"stream", "graph", "kernel"};
  const auto found =
      words.size() < 4 ? names.end() : std::find(names.begin(), names.end(), words[1]);
  if (found == names.end()) {
    throw std::runtime_error("the form is: nvshmem_bench stream|graph|kernel SECONDS SIZE...");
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
  for (std::size_t i = 3; i < words.size(); ++i) {
    const std::size_t bytes = std::stoull(words[i]);
    PingPong exchange(team, starter, bytes);
    const Row row = measure_exchange(team, probe, exchange, plan);
    exchange.require_delivery();
    if (team.rank() == 0) {
      std::printf("{\"bytes\":%zu,\"path\":\"%s\",\"median_us\":%g,\"cpu_share\":%g}\n", bytes,
                  exchange.path(), row.median_us, row.cpu_share.value());
      std::fflush(stdout);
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
