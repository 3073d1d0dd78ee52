// The few functions of the CUDA driver that the benchmarks need, loaded at run time.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace warpline::bench {

/// This machine has no driver, or no GPU that the driver can use.
class NoGpu : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct CudaDriver {
  /// Loads the driver once, for the life of the process. Throws NoGpu.
  static const CudaDriver& get();

  /// Initialises CUDA. Throws NoGpu.
  void initialise() const;

  /// Throws std::runtime_error unless `result` is success. `action` follows the word "cannot".
  void check(CUresult result, std::string_view action) const;

  [[nodiscard]] std::string describe(CUresult result) const;

  decltype(&cuInit) init;
  decltype(&cuGetErrorString) error_string;
  decltype(&cuDeviceGetCount) device_count;
  decltype(&cuDeviceGet) device;
  decltype(&cuDevicePrimaryCtxRetain) retain_context;
  decltype(&cuCtxSetCurrent) set_context;
  decltype(&cuMemAlloc) allocate;
  decltype(&cuMemFree) free;
  decltype(&cuStreamCreate) create_stream;
  decltype(&cuStreamDestroy) destroy_stream;
  decltype(&cuStreamSynchronize) synchronise;
  decltype(&cuMemsetD8Async) fill;
  decltype(&cuMemcpyHtoDAsync) copy_to_device;
  decltype(&cuMemcpyDtoHAsync) copy_to_host;
  decltype(&cuMemcpyDtoDAsync) copy_on_device;
  decltype(&cuModuleLoadData) load_module;
  decltype(&cuModuleGetFunction) find_kernel;
  decltype(&cuLaunchKernel) launch_kernel;
  decltype(&cuEventCreate) create_event;
  decltype(&cuEventDestroy) destroy_event;
  decltype(&cuEventRecord) record_event;
  decltype(&cuEventSynchronize) await_event;
  decltype(&cuStreamBeginCapture) begin_capture;
  decltype(&cuStreamEndCapture) end_capture;
  decltype(&cuGraphInstantiateWithFlags) instantiate_graph;
  decltype(&cuGraphLaunch) launch_graph;
  decltype(&cuGraphDestroy) destroy_graph;
  decltype(&cuGraphExecDestroy) destroy_graph_instance;
};

struct CudaRelease {
  void operator()(std::byte* memory) const;
  void operator()(CUstream stream) const;
  void operator()(CUevent event) const;
  void operator()(CUgraph graph) const;
  void operator()(CUgraphExec instance) const;
};

/// Owns one of the driver's handles, or GPU memory as a std::byte*.
template <class Handle>
using CudaOwner = std::unique_ptr<std::remove_pointer_t<Handle>, CudaRelease>;

inline CUdeviceptr address_of(const std::byte* memory) {
  return reinterpret_cast<CUdeviceptr>(memory);
}

// These two use the calling thread's GPU.

CudaOwner<std::byte*> allocate_on_gpu(std::size_t bytes);

/// It waits for no other stream.
CudaOwner<CUstream> make_stream();

}  // namespace warpline::bench
