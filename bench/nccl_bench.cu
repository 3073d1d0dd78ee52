// Times work on streams and in graphs, on Warpline or on NCCL. beside_nccl.py builds this program
// and starts it under `warpline run`, and docs/benchmarks.md describes the method.
//
//   nccl_bench warpline|warpline-regions|nccl|nccl-windows LIBNCCL SECONDS TESTS STARTERS SIZES
//   nccl_bench describe LIBNCCL
//
// The last three arguments are lists with commas. Rank 0 prints a JSON object for each row, once
// every rank has checked its results. The second form prints one about the GPUs and NCCL.
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <map>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/work/clock.hpp"
#include "stream_libraries.hpp"

namespace warpline::bench {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;

/// Steps take turns among this many pairs of buffers, each of which is an allocation of its own.
constexpr std::size_t kBufferPairs = 4;

/// A row's time is the median of this many batches.
constexpr int kBatches = 7;

/// The ranks agree to start a batch this far ahead, so that all of them have heard of it by then.
constexpr double kNoticeS = 200e-6;

/// An operation's first row warms up for this long, since both libraries connect at first use.
constexpr double kFirstWarmUpS = 0.1;

/// The tests `cpu` and `quiet` exchange this much, and the test `pool` the second amount.
constexpr std::size_t kShortBytes = 8 << 10;
constexpr std::size_t kPoolBytes = 64 * kMiB;

constexpr double kQuietS = 0.1;

/// Some kernels count CPU time in ticks of 10 ms, and this long a replay resolves 2% of a core.
constexpr double kCpuS = 0.5;

constexpr unsigned kBlocks = 128;
constexpr unsigned kThreads = 512;

const std::map<std::string, Operation> kOperations{{"exchange", Operation::kExchange},
                                                   {"allreduce", Operation::kAllreduce},
                                                   {"allgather", Operation::kAllgather},
                                                   {"reduce-scatter", Operation::kReduceScatter}};

/// A pattern is the sum of the inputs of some consecutive ranks, from one element on.
struct Pattern {
  unsigned seed;
  int first_rank;
  int ranks = 1;
  std::size_t first_element = 0;
};

/// The terms are integers of 12 bits, so their sum is exact in whatever order it is formed.
__device__ float element_of(const Pattern& pattern, std::size_t index) {
  unsigned sum = 0;
  for (int rank = pattern.first_rank; rank < pattern.first_rank + pattern.ranks; ++rank) {
    unsigned bits = static_cast<unsigned>(pattern.first_element + index) * 0x9E3779B1U;
    bits += pattern.seed * 0x85EBCA6BU + static_cast<unsigned>(rank) * 0xC2B2AE35U;
    sum += ((bits ^ (bits >> 15)) * 0x2C1B3C6DU) >> 20;
  }
  return static_cast<float>(sum);
}

__global__ void write_pattern(float* data, std::size_t count, Pattern pattern) {
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
    data[i] = element_of(pattern, i);
  }
}

__global__ void check_pattern(const float* data, std::size_t count, Pattern pattern,
                              int* is_wrong) {
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
    if (data[i] != element_of(pattern, i)) {
      *is_wrong = 1;
    }
  }
}

__global__ void do_nothing() {}

/// Returns the processor time of all this process's threads but the calling one.
double other_threads_cpu_s() {
  timespec own{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &own);
  return cpu_s() - static_cast<double>(own.tv_sec) - static_cast<double>(own.tv_nsec) * 1e-9;
}

/// A sequence is the steps of one graph. Long steps need fewer to hide the graph's launch.
std::size_t steps_in_sequence(std::size_t bytes) {
  constexpr std::size_t kMostTurns = 25;
  return kBufferPairs * std::clamp<std::size_t>(64 * kMiB / bytes, 1, kMostTurns);
}

struct BufferPair {
  float* input;
  float* output;
};
using Buffers = std::array<BufferPair, kBufferPairs>;

template <class Allocate>
Buffers allocate_buffers(std::size_t bytes, Allocate allocate) {
  Buffers buffers{};
  for (BufferPair& pair : buffers) {
    pair.input = allocate(bytes);
    pair.output = allocate(bytes);
  }
  return buffers;
}

/// Returns a step that replays what `work` enqueues on the stream.
Step capture(const Step& work, cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  work();
  check(cudaStreamEndCapture(stream, &graph));
  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiateWithFlags(&instance, graph, 0));
  check(cudaGraphDestroy(graph));
  const std::shared_ptr<CUgraphExec_st> owner(instance, cudaGraphExecDestroy);
  return [owner, stream] { check(cudaGraphLaunch(owner.get(), stream)); };
}

/// One operation of one size on each pair of buffers, with its inputs and its expected results.
class Workload {
 public:
  /// `bytes` is the size of the longer of the input and the output, as in nccl-tests.
  Workload(StreamLibrary& library, Operation operation, std::size_t bytes, const Buffers& buffers,
           Ring ring, cudaStream_t stream)
      : operation_(operation), buffers_(buffers), ring_(ring), stream_(stream) {
    const std::size_t count = bytes / sizeof(float);
    input_count_ = operation == Operation::kAllgather ? count / ring.size : count;
    output_count_ = operation == Operation::kReduceScatter ? count / ring.size : count;
    for (const BufferPair& pair : buffers) {
      steps_.push_back(library.prepare(operation, {pair.input, input_count_},
                                       {pair.output, output_count_}, stream));
    }
  }

  void enqueue(std::size_t step) const { steps_[step % kBufferPairs](); }

  void enqueue_sequence(std::size_t steps) const {
    for (std::size_t step = 0; step < steps; ++step) {
      enqueue(step);
    }
  }

  /// Writes inputs that no earlier step has had, and fills the outputs with NaN.
  void renew() {
    static unsigned seeds_used = 0;
    first_seed_ = seeds_used;
    for (const BufferPair& pair : buffers_) {
      const Pattern pattern{seeds_used++, ring_.rank};
      write_pattern<<<kBlocks, kThreads, 0, stream_>>>(pair.input, input_count_, pattern);
      check(cudaGetLastError());
      check(cudaMemsetAsync(pair.output, 0xff, output_count_ * sizeof(float), stream_));
    }
    check(cudaStreamSynchronize(stream_));
  }

  /// Enqueues kernels that set `*is_wrong` unless every output is that of the latest inputs.
  void enqueue_check(int* is_wrong) const {
    const int parts = operation_ == Operation::kAllgather ? ring_.size : 1;
    const std::size_t count = output_count_ / parts;
    for (unsigned pair = 0; pair < kBufferPairs; ++pair) {
      for (int part = 0; part < parts; ++part) {
        const float* const data = buffers_[pair].output + part * count;
        const Pattern pattern = expected(first_seed_ + pair, part);
        check_pattern<<<kBlocks, kThreads, 0, stream_>>>(data, count, pattern, is_wrong);
        check(cudaGetLastError());
      }
    }
  }

 private:
  [[nodiscard]] Pattern expected(unsigned seed, int part) const {
    switch (operation_) {
      case Operation::kExchange:
        return {seed, ring_.previous()};
      case Operation::kAllgather:
        return {seed, part};
      case Operation::kReduceScatter:
        return {seed, 0, ring_.size, ring_.rank * output_count_};
      case Operation::kAllreduce:
        break;
    }
    return {seed, 0, ring_.size};
  }

  Operation operation_;
  Buffers buffers_;
  Ring ring_;
  cudaStream_t stream_;
  std::size_t input_count_ = 0;
  std::size_t output_count_ = 0;
  unsigned first_seed_ = 0;
  std::vector<Step> steps_;
};

struct Selected {
  double seconds;
  std::vector<std::string> tests;
  std::vector<std::string> starters;
  std::vector<std::size_t> sizes;
};

struct RowName {
  std::string test;
  std::string starter;
  std::size_t bytes;
};

/// The tests. All ranks make the same calls, and take each decision from a time that they share.
class Tests {
 public:
  Tests(StreamLibrary& library, WarplineMessenger& messenger, const Selected& selected)
      : library_(library),
        team_(messenger, true),
        ring_{messenger.rank(), messenger.size()},
        selected_(selected) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    check(cudaMalloc(&is_wrong_, sizeof *is_wrong_));
    check(cudaMemsetAsync(is_wrong_, 0, sizeof *is_wrong_, stream_));
    // A kernel's first launch waits for the GPU, so this one happens while the GPU is idle.
    do_nothing<<<1, 1, 0, stream_>>>();
    check(cudaStreamSynchronize(stream_));
    // The buffers are whole pages of the GPU, which also suits NCCL's windows.
    constexpr std::size_t kPageBytes = 2 * kMiB;
    const std::size_t longest = *std::max_element(selected.sizes.begin(), selected.sizes.end());
    buffers_ = allocate_buffers((longest + kPageBytes - 1) / kPageBytes * kPageBytes,
                                [&library](std::size_t bytes) { return library.allocate(bytes); });
  }

  void run(const std::string& test) {
    if (test == "cpu") {
      measure_cpu();
    } else if (test == "quiet") {
      measure_after_quiet();
    } else if (test == "pool") {
      measure_pool();
    } else if (kOperations.contains(test)) {
      sweep(test, kOperations.at(test), buffers_, selected_.sizes);
    } else {
      throw std::invalid_argument("there is no test '" + test + "'");
    }
  }

 private:
  /// Returns the seconds from when the last rank starts to enqueue `work` until the last one's
  /// stream has finished it. The ranks first spin for `pause_s`, outside the library.
  double time_batch(const Step& work, std::size_t repeats, double pause_s = kNoticeS) {
    const double agreed_s = team_.largest(now_s()) + pause_s;
    double start_s = now_s();
    while (start_s < agreed_s) {
      start_s = now_s();
    }
    for (std::size_t done = 0; done < repeats; ++done) {
      work();
    }
    check(cudaStreamSynchronize(stream_));
    const double end_s = now_s();
    library_.check_status();
    const double last_start_s = team_.largest(start_s);
    return team_.largest(end_s) - last_start_s;
  }

  /// Runs `work` twice or more, for `seconds` or more, and returns the least time that it took.
  double warm_up(const Step& work, double seconds) {
    const double end_s = team_.largest(now_s()) + seconds;
    double least_s = time_batch(work, 1);
    do {
      least_s = std::min(least_s, time_batch(work, 1));
    } while (team_.largest(now_s()) < end_s);
    return least_s;
  }

  /// The workload has run once on each pair, so that no library has to connect during a capture.
  Workload make_workload(Operation operation, std::size_t bytes, const Buffers& buffers) {
    Workload workload(library_, operation, bytes, buffers, ring_, stream_);
    workload.renew();
    time_batch([&workload] { workload.enqueue_sequence(kBufferPairs); }, 1);
    return workload;
  }

  void sweep(const std::string& test, Operation operation, const Buffers& buffers,
             const std::vector<std::size_t>& sizes) {
    double warm_up_s = kFirstWarmUpS;
    for (const std::size_t bytes : sizes) {
      Workload workload = make_workload(operation, bytes, buffers);
      for (const std::string& starter : selected_.starters) {
        measure_steps({test, starter, bytes}, workload, warm_up_s);
        warm_up_s = selected_.seconds / 4;
      }
    }
  }

  void measure_steps(const RowName& row, Workload& workload, double warm_up_s) {
    const std::size_t steps = steps_in_sequence(row.bytes);
    const Step enqueue = [&workload, steps] { workload.enqueue_sequence(steps); };
    const Step sequence = row.starter == "graph" ? capture(enqueue, stream_) : enqueue;
    const double sequence_s = warm_up(sequence, warm_up_s);
    const double repeats = std::ceil(selected_.seconds / kBatches / sequence_s);
    workload.renew();
    std::vector<double> times_us;
    for (int batch = 0; batch < kBatches; ++batch) {
      const double batch_s = time_batch(sequence, static_cast<std::size_t>(repeats));
      times_us.push_back(batch_s * 1e6 / (repeats * static_cast<double>(steps)));
    }
    check_results(row, workload);
    print(row, percentile(times_us, 0.5));
  }

  /// A replay calls no library from the launching thread, whose time is therefore left out.
  void measure_cpu() {
    const RowName row{"cpu", "graph", kShortBytes};
    Workload workload = make_workload(Operation::kExchange, row.bytes, buffers_);
    const Step replay =
        capture([&] { workload.enqueue_sequence(steps_in_sequence(row.bytes)); }, stream_);
    const auto repeats =
        static_cast<std::size_t>(std::ceil(kCpuS / warm_up(replay, kFirstWarmUpS)));
    workload.renew();
    const double start_s = now_s();
    const double start_cpu_s = other_threads_cpu_s();
    time_batch(replay, repeats);
    const double share = (other_threads_cpu_s() - start_cpu_s) / (now_s() - start_s);
    check_results(row, workload);
    print(row, 100 * team_.largest(std::max(share, 0.0)));
  }

  void measure_after_quiet() {
    const RowName row{"quiet", "graph", kShortBytes};
    Workload workload = make_workload(Operation::kExchange, row.bytes, buffers_);
    std::vector<Step> replays;
    for (std::size_t pair = 0; pair < kBufferPairs; ++pair) {
      replays.push_back(capture([&] { workload.enqueue(pair); }, stream_));
      warm_up(replays.back(), kFirstWarmUpS / kBufferPairs);
    }
    workload.renew();
    const double exchange_us = median_after_quiet_us(replays);
    check_results(row, workload);
    print(row, exchange_us);

    const Step empty = capture([this] { do_nothing<<<1, 1, 0, stream_>>>(); }, stream_);
    warm_up(empty, 0);
    print({"quiet-empty", "graph", 0}, median_after_quiet_us({empty}));
  }

  double median_after_quiet_us(const std::vector<Step>& replays) {
    static_assert(kBatches >= kBufferPairs, "every output must be written before it is checked");
    std::vector<double> times_us;
    for (int batch = 0; batch < kBatches; ++batch) {
      times_us.push_back(time_batch(replays[batch % replays.size()], 1, kQuietS) * 1e6);
    }
    return percentile(times_us, 0.5);
  }

  void measure_pool() {
    const Buffers plain = allocate_buffers(kPoolBytes, allocate_plainly);
    sweep("pool-malloc", Operation::kExchange, plain, {kPoolBytes});
    const Buffers pooled = allocate_buffers(kPoolBytes, [this](std::size_t bytes) {
      float* data = nullptr;
      check(cudaMallocAsync(&data, bytes, stream_));
      check(cudaStreamSynchronize(stream_));
      return data;
    });
    sweep("pool", Operation::kExchange, pooled, {kPoolBytes});
  }

  void check_results(const RowName& row, const Workload& workload) {
    workload.enqueue_check(is_wrong_);
    int is_wrong = 0;
    check(cudaMemcpyAsync(&is_wrong, is_wrong_, sizeof is_wrong, cudaMemcpyDeviceToHost, stream_));
    check(cudaStreamSynchronize(stream_));
    if (is_wrong != 0) {
      throw std::runtime_error("wrong results on rank " + std::to_string(ring_.rank) + " in " +
                               row.test + " of " + std::to_string(row.bytes) + " B from a " +
                               row.starter);
    }
    team_.largest(0);  // Rank 0 prints the row only when every rank has come this far.
  }

  void print(const RowName& row, double value) const {
    if (ring_.rank == 0) {
      std::printf("{\"test\":\"%s\",\"starter\":\"%s\",\"bytes\":%zu,\"value\":%.3f}\n",
                  row.test.c_str(), row.starter.c_str(), row.bytes, value);
      std::fflush(stdout);
    }
  }

  StreamLibrary& library_;
  Team<WarplineMessenger> team_;
  Ring ring_;
  Selected selected_;
  cudaStream_t stream_ = nullptr;
  int* is_wrong_ = nullptr;
  Buffers buffers_{};
};

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> words;
  std::istringstream stream(list);
  for (std::string word; std::getline(stream, word, ',');) {
    words.push_back(word);
  }
  return words;
}

int count_gpus() {
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus));
  return gpus;
}

void describe(const std::string& nccl_path) {
  int version = 0;
  NcclFunctions(nccl_path).ncclGetVersion(&version);
  cudaDeviceProp gpu{};
  check(cudaGetDeviceProperties(&gpu, 0));
  std::printf("{\"gpu\":\"%s\",\"gpus\":%d,\"sms\":%d,\"nccl_version\":%d}\n", gpu.name,
              count_gpus(), gpu.multiProcessorCount, version);
}

std::unique_ptr<StreamLibrary> open_library(const std::string& name, const std::string& nccl_path,
                                            WarplineMessenger& messenger) {
  if (name == "warpline" || name == "warpline-regions") {
    return std::make_unique<WarplineLibrary>(name == "warpline-regions");
  }
  if (name == "nccl" || name == "nccl-windows") {
    return std::make_unique<NcclLibrary>(nccl_path, messenger, name == "nccl-windows");
  }
  throw std::invalid_argument("there is no library '" + name + "'");
}

void measure(const std::string& name, const std::string& nccl_path, const Selected& selected) {
  // The ranks keep in step on a comm and a context of their own, so that those host messages
  // neither meet the measured ones nor drive their progress.
  const Context context;
  const Comm comm = Comm::world({.context = &context});
  WarplineMessenger messenger(comm.handle(), WPL_PROTOCOL_AUTO);
  check(cudaSetDevice(comm.rank() % count_gpus()));
  const std::unique_ptr<StreamLibrary> library = open_library(name, nccl_path, messenger);
  Tests tests(*library, messenger, selected);
  for (const std::string& test : selected.tests) {
    tests.run(test);
  }
  Team(messenger, true).largest(0);  // No rank lets go of its memory while another still works.
}

void run(const std::vector<std::string>& arguments) {
  if (arguments.size() == 2 && arguments[0] == "describe") {
    return describe(arguments[1]);
  }
  if (arguments.size() != 6) {
    throw std::invalid_argument("the arguments are LIBRARY LIBNCCL SECONDS TESTS STARTERS SIZES");
  }
  Selected selected{std::stod(arguments[2]), split(arguments[3]), split(arguments[4]), {}};
  for (const std::string& size : split(arguments[5])) {
    selected.sizes.push_back(std::stoull(size));
  }
  if (!(selected.seconds > 0) || selected.sizes.empty() ||
      std::count(selected.sizes.begin(), selected.sizes.end(), 0) > 0) {
    throw std::invalid_argument("SECONDS and SIZES must be above 0");
  }
  measure(arguments[0], arguments[1], selected);
}

/// An exception ends the process here without unwinding, because destructors would wait for
/// kernels that may never end.
[[noreturn]] void report_failure() {
  try {
    if (const std::exception_ptr failure = std::current_exception()) {
      std::rethrow_exception(failure);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "nccl_bench: %s\n", error.what());
  }
  std::_Exit(1);
}

}  // namespace
}  // namespace warpline::bench

int main(int argc, char** argv) {
  std::set_terminate(warpline::bench::report_failure);
  warpline::bench::run({argv + 1, argv + argc});
  std::fflush(stdout);
  std::_Exit(0);  // NCCL's threads are still running, so static objects must not be destroyed.
}
