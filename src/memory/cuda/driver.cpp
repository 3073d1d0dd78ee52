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

// If the context is gone, the calls made in the scope say so.
ContextScope::ContextScope(const Driver& driver, CUcontext context) noexcept : driver_(driver) {
  CUcontext current = nullptr;
  driver.cuCtxGetCurrent(&current);
  pushed_ = current != context && driver.cuCtxPushCurrent(context) == CUDA_SUCCESS;
  driver.cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

ContextScope::~ContextScope() {
  driver_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
  if (pushed_) {
    CUcontext popped = nullptr;
    driver_.cuCtxPopCurrent(&popped);
  }
}

}  // namespace wpl::cuda
