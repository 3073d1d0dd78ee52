// The few functions of the CUDA driver that the benchmarks need, loaded at run time.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "library.hpp"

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

#define CUDA_FUNCTION(member, name) \
  decltype(&(name)) member = WARPLINE_FUNCTION("libcuda.so.1", name)
  CUDA_FUNCTION(init, cuInit);
  CUDA_FUNCTION(error_string, cuGetErrorString);
  CUDA_FUNCTION(device_count, cuDeviceGetCount);
  CUDA_FUNCTION(device, cuDeviceGet);
  CUDA_FUNCTION(retain_context, cuDevicePrimaryCtxRetain);
  CUDA_FUNCTION(set_context, cuCtxSetCurrent);
  CUDA_FUNCTION(allocate, cuMemAlloc);
  CUDA_FUNCTION(free, cuMemFree);
  CUDA_FUNCTION(create_stream, cuStreamCreate);
  CUDA_FUNCTION(destroy_stream, cuStreamDestroy);
  CUDA_FUNCTION(synchronise, cuStreamSynchronize);
  CUDA_FUNCTION(fill, cuMemsetD8Async);
  CUDA_FUNCTION(copy_to_device, cuMemcpyHtoDAsync);
  CUDA_FUNCTION(copy_to_host, cuMemcpyDtoHAsync);
  CUDA_FUNCTION(copy_on_device, cuMemcpyDtoDAsync);
  CUDA_FUNCTION(load_module, cuModuleLoadData);
  CUDA_FUNCTION(find_kernel, cuModuleGetFunction);
  CUDA_FUNCTION(launch_kernel, cuLaunchKernel);
  CUDA_FUNCTION(create_event, cuEventCreate);
  CUDA_FUNCTION(destroy_event, cuEventDestroy);
  CUDA_FUNCTION(record_event, cuEventRecord);
  CUDA_FUNCTION(await_event, cuEventSynchronize);
  CUDA_FUNCTION(begin_capture, cuStreamBeginCapture);
  CUDA_FUNCTION(end_capture, cuStreamEndCapture);
  CUDA_FUNCTION(instantiate_graph, cuGraphInstantiateWithFlags);
  CUDA_FUNCTION(launch_graph, cuGraphLaunch);
  CUDA_FUNCTION(destroy_graph, cuGraphDestroy);
  CUDA_FUNCTION(destroy_graph_instance, cuGraphExecDestroy);
#undef CUDA_FUNCTION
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
