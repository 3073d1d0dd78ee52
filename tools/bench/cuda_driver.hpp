// The few functions of the CUDA driver that the benchmarks need, loaded at run time.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>
#include <string_view>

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
};

}  // namespace warpline::bench
