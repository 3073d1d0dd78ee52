// Warpline and NCCL behind one interface, so that nccl_bench.cu times both with the same code.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <nccl.h>

#include <cstddef>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>
#include <warpline/collectives.hpp>
#include <warpline/stream.hpp>
#include <warpline/window.hpp>

#include "bench/messenger.hpp"
#include "bench/work/team.hpp"

namespace warpline::bench {

inline void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
  }
}

/// The memory is never freed, since peers may have it mapped until the process ends.
inline float* allocate_plainly(std::size_t bytes) {
  float* data = nullptr;
  check(cudaMalloc(&data, bytes));
  return data;
}

struct Ring {
  int rank;
  int size;

  [[nodiscard]] int next() const { return (rank + 1) % size; }
  [[nodiscard]] int previous() const { return (rank + size - 1) % size; }
};

enum class Operation { kExchange, kAllreduce, kAllgather, kReduceScatter };

/// A step enqueues one operation on fixed buffers each time that it is called.
using Step = std::function<void()>;

/// A library with a communicator of all the ranks. Every member throws on failure.
class StreamLibrary {
 public:
  virtual ~StreamLibrary() = default;

  /// Returns GPU memory that lasts as long as this object. All ranks call it together.
  virtual float* allocate(std::size_t bytes) = 0;

  virtual Step prepare(Operation operation, std::span<const float> input, std::span<float> output,
                       cudaStream_t stream) = 0;

  /// Throws if an operation has failed on the GPU.
  virtual void check_status() = 0;
};

class WarplineLibrary final : public StreamLibrary {
 public:
  explicit WarplineLibrary(bool uses_regions) : uses_regions_(uses_regions) { comm_.open_port(); }

  float* allocate(std::size_t bytes) override {
    if (!uses_regions_) {
      return allocate_plainly(bytes);
    }
    regions_.push_back(Region::allocate(bytes, {.gpu = true}));
    windows_.emplace_back(comm_, &regions_.back());
    return regions_.back().allocated<float>().data();
  }

  Step prepare(Operation operation, std::span<const float> input, std::span<float> output,
               cudaStream_t stream) override {
    switch (operation) {
      case Operation::kAllreduce:
        return collective_step(allreduce(input, output), stream);
      case Operation::kAllgather:
        return collective_step(allgather(input, output), stream);
      case Operation::kReduceScatter:
        return collective_step(reduce_scatter(input, output), stream);
      case Operation::kExchange:
        break;
    }
    const Ring ring{comm_.rank(), comm_.size()};
    return [=, this] {
      Batch(comm_, stream)
          .send(input, ring.next(), kDataTag)
          .recv(output, ring.previous(), kDataTag)
          .enqueue();
    };
  }

  void check_status() override { comm_.check_port(); }

 private:
  Step collective_step(const wpl_collective& collective, cudaStream_t stream) {
    return [this, collective, stream] { Stream(comm_, stream).run(collective); };
  }

  bool uses_regions_;
  std::vector<Region> regions_;
  Comm comm_ = Comm::world();
  std::vector<Window> windows_;
};

/// NCCL's functions. They are loaded by the library's full path, so that no other NCCL on the
/// search path can take its place, and Warpline's ranks do not load it at all.
class NcclFunctions {
 public:
  explicit NcclFunctions(const std::string& path) : library_(open(path)) {}

 private:
  static void* open(const std::string& path) {
    void* const library = dlopen(path.c_str(), RTLD_NOW);
    if (library == nullptr) {
      throw std::runtime_error(dlerror());
    }
    return library;
  }

  void* find(const char* name) const {
    void* const function = dlsym(library_, name);
    if (function == nullptr) {
      throw std::runtime_error(dlerror());
    }
    return function;
  }

  void* library_;

 public:
#define NCCL_FUNCTION(name) decltype(&::name) name = reinterpret_cast<decltype(name)>(find(#name))
  NCCL_FUNCTION(ncclAllGather);
  NCCL_FUNCTION(ncclAllReduce);
  NCCL_FUNCTION(ncclCommGetAsyncError);
  NCCL_FUNCTION(ncclCommInitRank);
  NCCL_FUNCTION(ncclCommWindowRegister);
  NCCL_FUNCTION(ncclGetErrorString);
  NCCL_FUNCTION(ncclGetLastError);
  NCCL_FUNCTION(ncclGetUniqueId);
  NCCL_FUNCTION(ncclGetVersion);
  NCCL_FUNCTION(ncclGroupEnd);
  NCCL_FUNCTION(ncclGroupStart);
  NCCL_FUNCTION(ncclMemAlloc);
  NCCL_FUNCTION(ncclRecv);
  NCCL_FUNCTION(ncclReduceScatter);
  NCCL_FUNCTION(ncclSend);
#undef NCCL_FUNCTION
};

/// The communicator and its windows are left to the end of the process, which is quicker.
class NcclLibrary final : public StreamLibrary {
 public:
  NcclLibrary(const std::string& path, WarplineMessenger& messenger, bool uses_windows)
      : api_(path), ring_{messenger.rank(), messenger.size()}, uses_windows_(uses_windows) {
    ncclUniqueId id{};
    if (ring_.rank == 0) {
      require(api_.ncclGetUniqueId(&id));
      for (int rank = 1; rank < ring_.size; ++rank) {
        messenger.tell(&id, sizeof id, rank, kTeamTag);
      }
    } else {
      messenger.hear(&id, sizeof id, 0, kTeamTag);
    }
    require(api_.ncclCommInitRank(&comm_, ring_.size, id, ring_.rank));
  }

  float* allocate(std::size_t bytes) override {
    if (!uses_windows_) {
      return allocate_plainly(bytes);
    }
    void* data = nullptr;
    ncclWindow_t window = nullptr;
    require(api_.ncclMemAlloc(&data, bytes));
    require(api_.ncclCommWindowRegister(comm_, data, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
    if (window == nullptr) {
      throw std::runtime_error("NCCL made no window, so it has no symmetric memory on these GPUs");
    }
    return static_cast<float*>(data);
  }

  Step prepare(Operation operation, std::span<const float> input, std::span<float> output,
               cudaStream_t stream) override {
    return [=, this] { enqueue(operation, input, output, stream); };
  }

  void check_status() override {
    ncclResult_t status = ncclSuccess;
    require(api_.ncclCommGetAsyncError(comm_, &status));
    require(status);
  }

 private:
  void enqueue(Operation operation, std::span<const float> input, std::span<float> output,
               cudaStream_t stream) {
    const float* const from = input.data();
    float* const to = output.data();
    switch (operation) {
      case Operation::kExchange:
        require(api_.ncclGroupStart());
        require(api_.ncclSend(from, input.size(), ncclFloat, ring_.next(), comm_, stream));
        require(api_.ncclRecv(to, output.size(), ncclFloat, ring_.previous(), comm_, stream));
        require(api_.ncclGroupEnd());
        break;
      case Operation::kAllreduce:
        require(api_.ncclAllReduce(from, to, input.size(), ncclFloat, ncclSum, comm_, stream));
        break;
      case Operation::kAllgather:
        require(api_.ncclAllGather(from, to, input.size(), ncclFloat, comm_, stream));
        break;
      case Operation::kReduceScatter:
        require(api_.ncclReduceScatter(from, to, output.size(), ncclFloat, ncclSum, comm_, stream));
        break;
    }
  }

  void require(ncclResult_t result) const {
    if (result != ncclSuccess) {
      throw std::runtime_error(std::string("NCCL: ") + api_.ncclGetErrorString(result) + ": " +
                               api_.ncclGetLastError(comm_));
    }
  }

  NcclFunctions api_;
  Ring ring_;
  bool uses_windows_;
  ncclComm_t comm_ = nullptr;
};

}  // namespace warpline::bench
