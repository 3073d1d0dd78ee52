// gpu.hpp on CUDA's driver. That is loaded at first use, since the library is also preloaded into
// shells and launchers.
#include <cuda.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "error.hpp"
#include "gpu.hpp"

// There are two levels because cuda.h renames functions with macros.
#define WARPLINE_NCCL_QUOTE(name) #name
#define WARPLINE_NCCL_FIND(name) \
  decltype(&::name) const name = \
      reinterpret_cast<decltype(&::name)>(find(WARPLINE_NCCL_QUOTE(name)))

namespace warpline::nccl {
namespace {

class Driver {
 public:
  /// Throws if there is no driver or no GPU, and tries again at the next call.
  [[nodiscard]] static Driver& get() {
    static Driver& driver = *new Driver;
    return driver;
  }

  void check(CUresult result, const char* action) const {
    if (result != CUDA_SUCCESS) [[unlikely]] {
      const char* text = nullptr;
      cuGetErrorString(result, &text);
      fail(ncclUnhandledCudaError, "cannot ", action, ": ",
           text != nullptr ? text : "the CUDA driver failed");
    }
  }

  /// The context is retained once, and then again only after the program has reset the GPU.
  [[nodiscard]] CUcontext primary_context(int gpu) {
    CUdevice device = 0;
    unsigned flags = 0;
    int is_active = 0;
    check(cuDeviceGet(&device, gpu), "find the GPU");
    check(cuDevicePrimaryCtxGetState(device, &flags, &is_active), "query the GPU");
    const std::lock_guard lock(mutex_);
    CUcontext& context = primary_contexts_[gpu];
    if (context == nullptr || is_active == 0) {
      check(cuDevicePrimaryCtxRetain(&context, device), "use the GPU");
    }
    return context;
  }

  /// Returns -1 if the thread has no context. A CUdevice is the GPU's number.
  [[nodiscard]] int gpu_of_thread() const noexcept {
    CUdevice device = 0;
    return cuCtxGetDevice(&device) == CUDA_SUCCESS ? device : -1;
  }

 private:
  Driver() { check(cuInit(0), "start CUDA"); }

  [[nodiscard]] static void* find(const char* name) {
    void* const library = ::dlopen("libcuda.so.1", RTLD_NOW);
    void* const function = library != nullptr ? ::dlsym(library, name) : nullptr;
    if (function == nullptr) {
      fail(ncclUnhandledCudaError, "there is no CUDA driver that can be used: ", ::dlerror());
    }
    return function;
  }

  std::mutex mutex_;
  std::map<int, CUcontext> primary_contexts_;

 public:
  // NOLINTBEGIN(readability-identifier-naming): these are CUDA's names.
  WARPLINE_NCCL_FIND(cuCtxGetDevice);
  WARPLINE_NCCL_FIND(cuCtxPopCurrent);
  WARPLINE_NCCL_FIND(cuCtxPushCurrent);
  WARPLINE_NCCL_FIND(cuDeviceGet);
  WARPLINE_NCCL_FIND(cuDeviceGetCount);
  WARPLINE_NCCL_FIND(cuDevicePrimaryCtxGetState);
  WARPLINE_NCCL_FIND(cuDevicePrimaryCtxRetain);
  WARPLINE_NCCL_FIND(cuGetErrorString);
  WARPLINE_NCCL_FIND(cuInit);
  WARPLINE_NCCL_FIND(cuPointerGetAttribute);
  // NOLINTEND(readability-identifier-naming)
};

}  // namespace

int count_gpus() {
  const Driver& driver = Driver::get();
  int count = 0;
  driver.check(driver.cuDeviceGetCount(&count), "count the GPUs");
  return count;
}

int current_gpu() { return std::max(Driver::get().gpu_of_thread(), 0); }

GpuScope::GpuScope(int gpu) {
  Driver& driver = Driver::get();
  if (driver.gpu_of_thread() != gpu) {
    driver.check(driver.cuCtxPushCurrent(driver.primary_context(gpu)), "switch to the GPU");
    has_switched_ = true;
  }
}

GpuScope::~GpuScope() {
  if (has_switched_) {
    CUcontext popped = nullptr;
    Driver::get().cuCtxPopCurrent(&popped);
  }
}

bool is_gpu_memory(const void* address) {
  unsigned type = 0;
  return Driver::get().cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                             reinterpret_cast<CUdeviceptr>(address)) ==
             CUDA_SUCCESS &&
         type != CU_MEMORYTYPE_HOST;
}

}  // namespace warpline::nccl
