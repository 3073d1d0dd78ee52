#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <new>
#include <string_view>

#include "accel/device_ipc.hpp"
#include "sys/library.hpp"

namespace wpl::cuda {

/// A CUDA context. After cudaDeviceReset the same handle stands for a new context with another id.
/// Passing that the old one's streams, kernels or memory would crash, or free the application's
/// own.
struct GpuContext {
  CUcontext handle = nullptr;
  unsigned long long id = 0;  // NOLINT(google-runtime-int): the driver's type.
};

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
  WPL_FUNCTION(cuDeviceGetUuid_v2);
  WPL_FUNCTION(cuDeviceGetP2PAttribute);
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
  WPL_FUNCTION(cuMemHostRegister);
  WPL_FUNCTION(cuMemHostUnregister);
  WPL_FUNCTION(cuMemHostGetDevicePointer);
  WPL_FUNCTION(cuMemFree);
  WPL_FUNCTION(cuMemsetD32Async);
  WPL_FUNCTION(cuMemcpyAsync);
  WPL_FUNCTION(cuModuleLoadData);
  WPL_FUNCTION(cuModuleGetFunction);
  WPL_FUNCTION(cuLaunchKernel);
  WPL_FUNCTION(cuLaunchKernelEx);
  WPL_FUNCTION(cuStreamCreateWithPriority);
  WPL_FUNCTION(cuStreamDestroy);
  WPL_FUNCTION(cuStreamGetId);
  WPL_FUNCTION(cuStreamQuery);
  WPL_FUNCTION(cuStreamSynchronize);
  WPL_FUNCTION(cuStreamWaitEvent);
  WPL_FUNCTION(cuStreamWaitValue64);
  WPL_FUNCTION(cuEventCreate);
  WPL_FUNCTION(cuEventRecord);
  WPL_FUNCTION(cuEventDestroy);
  WPL_FUNCTION(cuUserObjectCreate);
  WPL_FUNCTION(cuUserObjectRelease);
  WPL_FUNCTION(cuGraphRetainUserObject);
  WPL_FUNCTION(cuGraphAddEventRecordNode);
  WPL_FUNCTION(cuGraphClone);
  WPL_FUNCTION(cuGraphDestroy);
  WPL_FUNCTION(cuGraphGetNodes);
  WPL_FUNCTION(cuGraphNodeGetType);

  // CUDA 13 gives these names other parameters. Every driver keeps the forms of CUDA 12.0.
#define WPL_FORM(member, type, symbol) \
  type member = library.find<std::remove_pointer_t<type>>(symbol)
  WPL_FORM(capture_info, PFN_cuStreamGetCaptureInfo_v11030, "cuStreamGetCaptureInfo_v2");
  WPL_FORM(update_capture_dependencies, PFN_cuStreamUpdateCaptureDependencies_v11030,
           "cuStreamUpdateCaptureDependencies");
  WPL_FORM(add_edges, PFN_cuGraphAddDependencies_v10000, "cuGraphAddDependencies");
  WPL_FORM(remove_edges, PFN_cuGraphRemoveDependencies_v10000, "cuGraphRemoveDependencies");
#undef WPL_FORM

#if CUDA_VERSION >= 12040
  // These are null with a driver that has no green contexts.
  decltype(::cuStreamGetGreenCtx)* green_context_of =
      library.try_find<decltype(::cuStreamGetGreenCtx)>("cuStreamGetGreenCtx");
  decltype(::cuGreenCtxGetDevResource)* green_resource =
      library.try_find<decltype(::cuGreenCtxGetDevResource)>("cuGreenCtxGetDevResource");
#endif
  // NOLINTEND(readability-identifier-naming,bugprone-macro-parentheses)
#undef WPL_FUNCTION
#undef WPL_QUOTE

  /// Throws "cannot <action>: <the driver's reason>".
  void check(CUresult result, std::string_view action) const {
    if (result != CUDA_SUCCESS) [[unlikely]] {
      fail(result, action);
    }
  }

  /// Unlike cuPointerGetAttribute, this leaves `value` zero for a pointer that CUDA does not know.
  CUresult pointer_attribute(CUpointer_attribute which, CUdeviceptr pointer,
                             void* value) const noexcept {
    return cuPointerGetAttributes(1, &which, &value, pointer);
  }

  [[nodiscard]] GpuContext identify(CUcontext handle) const;

  /// False once the context has been destroyed or reset, or the driver has shut down.
  [[nodiscard]] bool is_alive(const GpuContext& context) const noexcept;

  [[nodiscard]] GpuId::Uuid uuid_of(CUdevice gpu) const;

  /// The next three need a current context.
  [[nodiscard]] CUmodule load_module(const void* image) const;
  [[nodiscard]] CUfunction load_kernel(CUmodule module, const char* name) const;

  /// Creates a stream of the highest priority that does not synchronize with the legacy stream.
  [[nodiscard]] CUstream create_stream() const;

 private:
  [[noreturn]] void fail(CUresult result, std::string_view action) const;
};

/// Makes a context current on this thread, whatever the thread had.
class CurrentContext {
 public:
  /// Throws Error if the context is no longer alive.
  CurrentContext(const Driver& driver, const GpuContext& context);
  /// This form is for releasing resources. It converts to false if the context is no longer alive,
  /// in which case its resources have gone with it.
  CurrentContext(const Driver& driver, const GpuContext& context, std::nothrow_t /*tag*/) noexcept;
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext();

  explicit operator bool() const noexcept { return is_alive_; }

 protected:
  const Driver& driver_;

 private:
  const bool is_alive_;
  bool pushed_ = false;
};

/// A CurrentContext that also relaxes the thread's capture mode, so that our calls do not break a
/// graph capture of the application's. A launch never breaks one, and needs only a CurrentContext.
class ContextScope : public CurrentContext {
 public:
  using CurrentContext::CurrentContext;
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() { exchange_capture_mode(earlier_mode_); }

 private:
  CUstreamCaptureMode exchange_capture_mode(CUstreamCaptureMode mode) noexcept {
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
  }

  const CUstreamCaptureMode earlier_mode_ = exchange_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED);
};

[[nodiscard]] inline CUdeviceptr to_device_pointer(const void* address) noexcept {
  return reinterpret_cast<CUdeviceptr>(address);
}

[[nodiscard]] inline std::byte* to_address(CUdeviceptr pointer) noexcept {
  return reinterpret_cast<std::byte*>(pointer);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace wpl::cuda
