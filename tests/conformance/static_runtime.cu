// An ordinary CUDA application: the runtime linked statically, Warpline as a shared library.
// Rank 0's kernel writes a buffer, and rank 1's kernel reads it straight after the receive.
#include <cuda_runtime.h>
#include <unistd.h>
#include <warpline/warpline.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace {

constexpr unsigned kMostWords = 1U << 20;
constexpr unsigned kThreads = 256;
constexpr unsigned kDeadlineSeconds = 50;

__device__ unsigned wrong_words;

__device__ unsigned word_at(unsigned index, unsigned count) { return index * 2654435761U + count; }

__global__ void fill(unsigned* words, unsigned count) {
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
    words[i] = word_at(i, count);
  }
}

__global__ void count_wrong(const unsigned* words, unsigned count) {
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
    if (words[i] != word_at(i, count)) {
      atomicAdd(&wrong_words, 1);
    }
  }
}

void require(bool condition, const char* complaint) {
  if (!condition) {
    std::fprintf(stderr, "static_runtime: %s\n", complaint);
    std::exit(1);
  }
}

void check(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }
void check(wpl_status status) { require(status == WPL_OK, wpl_last_error()); }

void send(wpl_comm* comm, unsigned* words, unsigned count) {
  fill<<<1, kThreads>>>(words, count);
  check(cudaDeviceSynchronize());
  check(wpl_send(comm, words, count * sizeof *words, 1, count, nullptr));
}

void receive(wpl_comm* comm, unsigned* words, unsigned count) {
  wpl_completion completion;
  check(wpl_recv(comm, words, count * sizeof *words, 0, count, nullptr, &completion));
  count_wrong<<<1, kThreads>>>(words, count);
  unsigned wrong = 1;
  check(cudaMemcpyFromSymbol(&wrong, wrong_words, sizeof wrong));
  require(wrong == 0, "the message is not what was sent");
  require(count < kMostWords || std::strcmp(completion.path, "cuda_ipc/direct") == 0,
          completion.path);
}

void exchange() {
  unsigned* words = nullptr;
  check(cudaMalloc(&words, kMostWords * sizeof *words));
  wpl_comm* comm = nullptr;
  check(wpl_comm_create(nullptr, nullptr, &comm));
  require(wpl_comm_size(comm) == 2, "this program needs two ranks");
  for (const unsigned count : {1U, 1000U, kMostWords}) {
    (wpl_comm_rank(comm) == 0 ? send : receive)(comm, words, count);
  }
  check(wpl_barrier(comm, WPL_DEFAULT_TIMEOUT));
  wpl_comm_destroy(comm);
  check(cudaFree(words));
}

}  // namespace

int main() {
  alarm(kDeadlineSeconds);
  exchange();
  check(cudaDeviceReset());
  exchange();
  return 0;
}
