#include "memory/cuda/driver.hpp"

namespace wpl::cuda {

void Driver::fail(CUresult result, std::string_view action) const {
  const char* name = nullptr;
  const char* text = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &text);
  throw Error(result == CUDA_ERROR_OUT_OF_MEMORY ? WPL_ERR_RESOURCE : WPL_ERR_DEVICE,
              "cannot {}: {} ({})", action, text != nullptr ? text : "the CUDA driver failed",
              name != nullptr ? name : std::to_string(result));
}

CUmodule Driver::load_module(const void* image) const {
  CUmodule module = nullptr;
  check(cuModuleLoadData(&module, image),
        fmt::format("load the library's kernels, which need a Turing or later GPU and a driver for "
                    "CUDA {}",
                    CUDA_VERSION / 1000));
  return module;
}

CUfunction Driver::load_kernel(CUmodule module, const char* name) const {
  CUfunction kernel = nullptr;
  check(cuModuleGetFunction(&kernel, module, name), "load one of the library's kernels");
  return kernel;
}

CUstream Driver::create_stream() const {
  int least = 0;
  int greatest = 0;
  check(cuCtxGetStreamPriorityRange(&least, &greatest), "query the GPU");
  CUstream stream = nullptr;
  check(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, greatest),
        "create a CUDA stream");
  return stream;
}

// If the context is gone, the calls made in the scope say so.
CurrentContext::CurrentContext(const Driver& driver, CUcontext context) noexcept : driver_(driver) {
  CUcontext current = nullptr;
  driver.cuCtxGetCurrent(&current);
  pushed_ = current != context && driver.cuCtxPushCurrent(context) == CUDA_SUCCESS;
}

CurrentContext::~CurrentContext() {
  if (pushed_) {
    CUcontext popped = nullptr;
    driver_.cuCtxPopCurrent(&popped);
  }
}

ContextScope::ContextScope(const Driver& driver, CUcontext context) noexcept
    : driver_(driver), current_(driver, context) {
  driver.cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

ContextScope::~ContextScope() { driver_.cuThreadExchangeStreamCaptureMode(&capture_mode_); }

}  // namespace wpl::cuda
