#include "bench/cuda_driver.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

namespace warpline::bench {
namespace {

void* find_symbol(void* library, const char* name) {
  void* const symbol = dlsym(library, name);
  if (symbol == nullptr) {
    throw NoGpu(fmt::format("the CUDA driver has no {}; install a newer one", name));
  }
  return symbol;
}

// cuda.h renames functions by macro, such as cuMemAlloc to cuMemAlloc_v2. Passing the name through
// two macros expands it, so that the symbol is the one whose type the header gives.
#define WARPLINE_QUOTE(name) #name
#define WARPLINE_FIND(name) \
  reinterpret_cast<decltype(&(name))>(find_symbol(library, WARPLINE_QUOTE(name)))

CudaDriver load() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw NoGpu(fmt::format("there is no CUDA driver ({})", dlerror()));
  }
  return {
      .init = WARPLINE_FIND(cuInit),
      .error_string = WARPLINE_FIND(cuGetErrorString),
      .device_count = WARPLINE_FIND(cuDeviceGetCount),
      .device = WARPLINE_FIND(cuDeviceGet),
      .retain_context = WARPLINE_FIND(cuDevicePrimaryCtxRetain),
      .set_context = WARPLINE_FIND(cuCtxSetCurrent),
      .allocate = WARPLINE_FIND(cuMemAlloc),
      .free = WARPLINE_FIND(cuMemFree),
      .create_stream = WARPLINE_FIND(cuStreamCreate),
      .destroy_stream = WARPLINE_FIND(cuStreamDestroy),
      .synchronise = WARPLINE_FIND(cuStreamSynchronize),
      .fill = WARPLINE_FIND(cuMemsetD8Async),
      .copy_to_device = WARPLINE_FIND(cuMemcpyHtoDAsync),
      .copy_to_host = WARPLINE_FIND(cuMemcpyDtoHAsync),
      .copy_on_device = WARPLINE_FIND(cuMemcpyDtoDAsync),
  };
}

}  // namespace

const CudaDriver& CudaDriver::get() {
  static const CudaDriver driver = load();
  return driver;
}

void CudaDriver::initialise() const {
  int count = 0;
  CUresult result = init(0);
  if (result == CUDA_SUCCESS) {
    result = device_count(&count);
  }
  if (result != CUDA_SUCCESS || count == 0) {
    throw NoGpu("there is no GPU to use: " +
                describe(result == CUDA_SUCCESS ? CUDA_ERROR_NO_DEVICE : result));
  }
}

void CudaDriver::check(CUresult result, std::string_view action) const {
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error(fmt::format("cannot {}: {}", action, describe(result)));
  }
}

std::string CudaDriver::describe(CUresult result) const {
  const char* text = nullptr;
  if (error_string(result, &text) != CUDA_SUCCESS || text == nullptr) {
    text = "the driver failed";
  }
  return fmt::format("{} (CUDA error {})", text, static_cast<int>(result));
}

}  // namespace warpline::bench
