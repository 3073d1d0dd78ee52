// What the CUDA examples share: owners of the CUDA runtime's objects, and the start of a rank.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <warpline/stream.hpp>

inline void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(cudaGetErrorString(error));
  }
}

struct Release {
  void operator()(void* memory) const { cudaFree(memory); }
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
  void operator()(cudaGraph_t graph) const { cudaGraphDestroy(graph); }
  void operator()(cudaGraphExec_t graph) const { cudaGraphExecDestroy(graph); }
};

template <class Object>
using OnGpu = std::unique_ptr<Object, Release>;

template <class Object>
OnGpu<Object> allocate(std::size_t count = 1) {
  Object* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(Object)));
  return OnGpu<Object>(memory);
}

/// Copies in the stream's order, either way, and waits.
template <class Object>
void copy(Object* to, const Object* from, std::size_t count, cudaStream_t stream) {
  check(cudaMemcpyAsync(to, from, count * sizeof(Object), cudaMemcpyDefault, stream));
  check(cudaStreamSynchronize(stream));
}

/// Makes a graph of what `enqueue` puts on the stream.
template <class Enqueue>
OnGpu<CUgraphExec_st> capture(cudaStream_t stream, Enqueue enqueue) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  enqueue();
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(stream, &graph));
  const OnGpu<CUgraph_st> captured(graph);
  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiateWithFlags(&instance, graph, 0));
  return OnGpu<CUgraphExec_st>(instance);
}

/// Waits for the stream, and throws if a kernel or one of Warpline's operations has failed.
inline void finish(warpline::Comm& comm, cudaStream_t stream) {
  check(cudaGetLastError());
  check(cudaStreamSynchronize(stream));
  comm.check_port();
}

/// Calls `example(comm, stream)` on this rank's GPU, and returns the status to exit with.
template <class Example>
int run_on_gpu(Example example) try {
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
    std::cout << "this example needs a GPU\n";
    return 0;
  }
  auto comm = warpline::Comm::world();
  if (comm.size() < 2) {
    throw std::runtime_error("start 2 or more ranks, with warpline run -n 2");
  }
  check(cudaSetDevice(comm.rank() % gpus));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const OnGpu<CUstream_st> owner(stream);
  example(comm, stream);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
