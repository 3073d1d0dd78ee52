#pragma once

#include <cuda.h>

#include <string_view>

#include "sys/library.hpp"

namespace wpl::cuda {

/// The driver's functions. cuda.h renames many with macros (cuMemAlloc is cuMemAlloc_v2), and the
/// member, its type and the symbol that is looked up all follow the renaming together.
struct Driver {
  Library library{"libcuda.so.1"};

#define WPL_QUOTE(name) #name
#define WPL_FUNCTION(name) decltype(::name)* name = library.find<decltype(::name)>(WPL_QUOTE(name))
  // NOLINTBEGIN(readability-identifier-naming,bugprone-macro-parentheses)
  WPL_FUNCTION(cuGetErrorName);
  WPL_FUNCTION(cuGetErrorString);
  WPL_FUNCTION(cuDeviceGet);
  WPL_FUNCTION(cuDeviceGetAttribute);
  WPL_FUNCTION(cuDeviceGetPCIBusId);
  WPL_FUNCTION(cuDeviceGetUuid);
  WPL_FUNCTION(cuDevicePrimaryCtxRetain);
  WPL_FUNCTION(cuCtxGetDevice);
  WPL_FUNCTION(cuCtxGetCurrent);
  WPL_FUNCTION(cuCtxGetId);
  WPL_FUNCTION(cuCtxSynchronize);
  WPL_FUNCTION(cuCtxPushCurrent);
  WPL_FUNCTION(cuCtxPopCurrent);
  WPL_FUNCTION(cuCtxGetStreamPriorityRange);
  WPL_FUNCTION(cuThreadExchangeStreamCaptureMode);
  WPL_FUNCTION(cuPointerGetAttributes);
  WPL_FUNCTION(cuPointerSetAttribute);
  WPL_FUNCTION(cuIpcGetMemHandle);
  WPL_FUNCTION(cuIpcOpenMemHandle);
  WPL_FUNCTION(cuIpcCloseMemHandle);
  WPL_FUNCTION(cuDeviceCanAccessPeer);
  WPL_FUNCTION(cuCtxEnablePeerAccess);
  WPL_FUNCTION(cuMemRetainAllocationHandle);
  WPL_FUNCTION(cuMemExportToShareableHandle);
  WPL_FUNCTION(cuMemImportFromShareableHandle);
  WPL_FUNCTION(cuMemRelease);
  WPL_FUNCTION(cuMemAddressReserve);
  WPL_FUNCTION(cuMemAddressFree);
  WPL_FUNCTION(cuMemMap);
  WPL_FUNCTION(cuMemUnmap);
  WPL_FUNCTION(cuMemGetAccess);
  WPL_FUNCTION(cuMemSetAccess);
  WPL_FUNCTION(cuMemGetAddressRange);
  WPL_FUNCTION(cuMemGetHandleForAddressRange);
  WPL_FUNCTION(cuFlushGPUDirectRDMAWrites);
  WPL_FUNCTION(cuMemAlloc);
  WPL_FUNCTION(cuMemHostAlloc);
  WPL_FUNCTION(cuMemHostRegister);
  WPL_FUNCTION(cuMemHostUnregister);
  WPL_FUNCTION(cuMemHostGetDevicePointer);
  WPL_FUNCTION(cuMemFreeHost);
  WPL_FUNCTION(cuMemFree);
  WPL_FUNCTION(cuMemsetD32Async);
  WPL_FUNCTION(cuMemcpyAsync);
  WPL_FUNCTION(cuModuleLoadData);
  WPL_FUNCTION(cuModuleGetFunction);
  WPL_FUNCTION(cuLaunchKernel);
  WPL_FUNCTION(cuLaunchKernelEx);
  WPL_FUNCTION(cuStreamCreateWithPriority);
  WPL_FUNCTION(cuStreamDestroy);
  WPL_FUNCTION(cuStreamIsCapturing);
  WPL_FUNCTION(cuStreamQuery);
  WPL_FUNCTION(cuStreamSynchronize);
  // NOLINTEND(readability-identifier-naming,bugprone-macro-parentheses)
#undef WPL_FUNCTION
#undef WPL_QUOTE

  /// Throws "cannot <action>: <the driver's reason>".
  void check(CUresult result, std::string_view action) const {
    if (result != CUDA_SUCCESS) [[unlikely]] {
      fail(result, action);
    }
  }

  /// These two need a context.
  [[nodiscard]] CUmodule load_module(const void* image) const;
  [[nodiscard]] CUfunction load_kernel(CUmodule module, const char* name) const;

  /// One that is free of the legacy stream, and whose kernels go first.
  [[nodiscard]] CUstream create_stream() const;

 private:
  [[noreturn]] void fail(CUresult result, std::string_view action) const;
};

/// Makes a context current on this thread, whatever the thread had.
class CurrentContext {
 public:
  CurrentContext(const Driver& driver, CUcontext context) noexcept;
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext();

 private:
  const Driver& driver_;
  bool pushed_ = false;
};

/// The same, and keeps our calls from breaking a graph capture that the application has under way.
/// A launch never does.
class ContextScope {
 public:
  ContextScope(const Driver& driver, CUcontext context) noexcept;
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  const Driver& driver_;
  const CurrentContext current_;
  CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

[[nodiscard]] inline CUdeviceptr to_device_pointer(const void* address) noexcept {
  return reinterpret_cast<CUdeviceptr>(address);
}

[[nodiscard]] inline std::byte* to_address(CUdeviceptr pointer) noexcept {
  return reinterpret_cast<std::byte*>(pointer);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace wpl::cuda
