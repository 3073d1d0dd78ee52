// What a stream of small GPU messages costs the application around it. Two ranks pass 8 bytes to
// and fro, while another thread of rank 0 times compute kernels and cudaDeviceSynchronize.
// docs/performance.md says how to build and run it.
#include <cuda_runtime.h>
#include <warpline/warpline.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

constexpr int kThreads = 256;
constexpr int kRuns = 101;
constexpr int kSteps = 16000;
enum Tag { kMore, kLast };

void require(bool condition, const char* complaint) {
  if (!condition) {
    std::fprintf(stderr, "beside: %s\n", complaint);
    std::exit(1);
  }
}

void check(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }
void check(wpl_status status) { require(status == WPL_OK, wpl_last_error()); }

__global__ void compute(float* out, int steps) {
  float value = threadIdx.x;
  for (int i = 0; i < steps; ++i) {
    value = value * 0.999F + 1;
  }
  out[threadIdx.x] = value;
}

template <class Work>
void time_runs(const char* name, Work work) {
  std::vector<double> times_us;
  for (int run = 0; run < kRuns; ++run) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    times_us.push_back(took.count());
  }
  std::sort(times_us.begin(), times_us.end());
  std::printf("  %-24s median %7.1f us, longest %7.1f us\n", name, times_us[kRuns / 2],
              times_us.back());
}

/// A grid that just fills the GPU is the worst case: any block that is displaced runs afterwards.
void measure(const char* title, float* out) {
  int multiprocessors = 0;
  int blocks_each = 0;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_each, compute, kThreads, 0));
  const auto run_waves = [&](int waves) {
    compute<<<waves * multiprocessors * blocks_each, kThreads>>>(out, 4 * kSteps / waves);
    check(cudaStreamSynchronize(nullptr));
  };
  std::printf("%s\n", title);
  time_runs("a kernel of 32 waves", [&] { run_waves(32); });
  time_runs("a kernel of one wave", [&] { run_waves(1); });
  time_runs("cudaDeviceSynchronize", [] { check(cudaDeviceSynchronize()); });
}

void round_trip(wpl_comm* comm, void* message, Tag tag) {
  check(wpl_send(comm, message, 8, 1, tag, nullptr));
  check(wpl_recv(comm, message, 8, 1, tag, nullptr, nullptr));
}

void lead(wpl_comm* comm, void* message) {
  float* out = nullptr;
  check(cudaMalloc(&out, kThreads * sizeof *out));
  measure("alone", out);
  std::atomic<bool> done = false;
  std::thread application([&] {
    measure("beside messages", out);
    done = true;
  });
  while (!done) {
    round_trip(comm, message, kMore);
  }
  round_trip(comm, message, kLast);
  application.join();
}

void follow(wpl_comm* comm, void* message) {
  for (wpl_completion got{}; got.tag != kLast;) {
    check(wpl_recv(comm, message, 8, 0, WPL_ANY_TAG, nullptr, &got));
    check(wpl_send(comm, message, 8, 0, got.tag, nullptr));
  }
}

double free_mib(wpl_comm* comm) {
  std::size_t free = 0;
  std::size_t total = 0;
  check(wpl_barrier(comm, WPL_DEFAULT_TIMEOUT));
  check(cudaMemGetInfo(&free, &total));
  check(wpl_barrier(comm, WPL_DEFAULT_TIMEOUT));
  return static_cast<double>(free) / (1 << 20);
}

}  // namespace

int main() {
  void* message = nullptr;
  check(cudaMalloc(&message, 8));
  wpl_comm* comm = nullptr;
  check(wpl_comm_create(nullptr, nullptr, &comm));
  require(wpl_comm_size(comm) == 2, "this program needs two ranks");
  const double before_mib = free_mib(comm);
  (wpl_comm_rank(comm) == 0 ? lead : follow)(comm, message);
  const double taken_mib = before_mib - free_mib(comm);
  if (wpl_comm_rank(comm) == 0) {
    std::printf("GPU memory taken since the start, by both ranks: %.0f MiB\n", taken_mib);
  }
  wpl_comm_destroy(comm);
  return 0;
}
