// CUDA's Launcher.
#include <algorithm>

#include "accel/cuda/cuda_accelerator.hpp"
#include "accel/cuda/kernel_shapes.hpp"
#include "accel/cuda/launch_order.hpp"

// NOLINTBEGIN: the build embeds these fatbins.
extern "C" const unsigned char warpline_op_kernels[];
extern "C" const unsigned char warpline_message_kernels[];
extern "C" const unsigned char warpline_drain_kernel[];
extern "C" const unsigned char warpline_collective_kernel[];
// NOLINTEND

namespace wpl::cuda {

/// The kernels of KernelId, loaded into one context for as long as it lasts.
struct StreamKernels {
  StreamKernels(const Driver& driver, const GpuContext& owner, CUdevice device);

  GpuContext context;
  std::array<CUfunction, 11> functions{};  ///< By KernelId.
  unsigned sms = 0;
  bool has_dependent_launch = false;  ///< The GPU has programmatic dependent launch.
};

namespace {

class CudaLauncher final : public Launcher {
 public:
  CudaLauncher(const Driver& driver, const StreamKernels& kernels)
      : driver_(driver), kernels_(kernels) {}

  [[nodiscard]] unsigned most_blocks() const noexcept override {
    return std::max(kernels_.sms / 2, 1U);
  }

  // A wait keeps what it needs of its event, which can therefore go at once.
  void wait_for(Stream waiter, Stream awaited) override {
    constexpr const char* kAction = "have one stream wait for another";
    const ContextScope scope(driver_, kernels_.context);
    CUevent event = nullptr;
    driver_.check(driver_.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "create a CUDA event");
    const std::unique_ptr<CUevent_st, decltype(driver_.cuEventDestroy)> owned(
        event, driver_.cuEventDestroy);
    driver_.check(driver_.cuEventRecord(event, awaited), kAction);
    driver_.check(driver_.cuStreamWaitEvent(waiter, event, 0), kAction);
  }

  // Querying a stream would break its capture.
  bool is_idle(Stream stream) override {
    const ContextScope scope(driver_, kernels_.context);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    return driver_.capture_info(stream, &status, nullptr, nullptr, nullptr, nullptr) ==
               CUDA_SUCCESS &&
           status == CU_STREAM_CAPTURE_STATUS_NONE && driver_.cuStreamQuery(stream) == CUDA_SUCCESS;
  }

  unsigned sms_of([[maybe_unused]] Stream stream) override {
#if CUDA_VERSION >= 12040
    const CurrentContext current(driver_, kernels_.context);
    CUgreenCtx green = nullptr;
    CUdevResource share{};
    if (driver_.green_context_of != nullptr &&
        driver_.green_context_of(stream, &green) == CUDA_SUCCESS && green != nullptr &&
        driver_.green_resource(green, &share, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS) {
      return share.sm.smCount;
    }
#endif
    return kernels_.sms;
  }

  std::optional<std::uint64_t> capture_of(Stream stream) override {
    const CurrentContext current(driver_, kernels_.context);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    driver_.check(driver_.capture_info(stream, &status, &id, nullptr, nullptr, nullptr),
                  "use the stream");
    if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
      driver_.check(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "use the stream");
    }
    return status != CU_STREAM_CAPTURE_STATUS_NONE ? std::optional(id) : std::nullopt;
  }

  void keep_with_graph(Stream stream, std::shared_ptr<void> token) override {
    constexpr const char* kAction = "follow the life of the graph";
    using Token = std::shared_ptr<void>;
    const ContextScope scope(driver_, kernels_.context);
    CUstreamCaptureStatus status{};
    CUgraph graph = nullptr;
    driver_.check(driver_.capture_info(stream, &status, nullptr, &graph, nullptr, nullptr),
                  kAction);
    auto kept = std::make_unique<Token>(std::move(token));
    CUuserObject object = nullptr;
    driver_.check(driver_.cuUserObjectCreate(
                      &object, kept.get(), [](void* gone) { delete static_cast<Token*>(gone); }, 1,
                      CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
                  kAction);
    static_cast<void>(kept.release());
    const CUresult retained = driver_.cuGraphRetainUserObject(graph, object, 1, 0);
    driver_.cuUserObjectRelease(object, 1);
    driver_.check(retained, kAction);
  }

  std::uint64_t identify(Stream stream) override {
    const CurrentContext current(driver_, kernels_.context);
    unsigned long long id = 0;  // NOLINT(google-runtime-int): the driver's type.
    driver_.check(driver_.cuStreamGetId(stream, &id), "use the stream");
    return id;
  }

  std::unique_ptr<LaunchOrder> make_order(bool orders_graphs) override {
    return std::make_unique<CudaOrder>(driver_, kernels_.context, orders_graphs);
  }

  Stream create_stream() override {
    const ContextScope scope(driver_, kernels_.context);
    return driver_.create_stream();
  }

  void destroy_stream(Stream stream) noexcept override {
    if (const ContextScope scope{driver_, kernels_.context, std::nothrow}) {
      driver_.cuStreamSynchronize(stream);
      driver_.cuStreamDestroy(stream);
    }
  }

  void copy(Stream stream, const Copy& copy) override {
    const ContextScope scope(driver_, kernels_.context);
    driver_.check(driver_.cuMemcpyAsync(to_device_pointer(copy.to), to_device_pointer(copy.from),
                                        copy.bytes, stream),
                  "start a GPU copy");
    driver_.check(driver_.cuStreamSynchronize(stream), "copy on the GPU");
  }

  void check(Stream stream) override {
    const ContextScope scope(driver_, kernels_.context);
    if (const CUresult result = driver_.cuStreamQuery(stream); result != CUDA_ERROR_NOT_READY) {
      driver_.check(result, "copy on the GPU");
    }
  }

  void synchronize() noexcept override {
    if (const ContextScope scope{driver_, kernels_.context, std::nothrow}) {
      driver_.cuCtxSynchronize();
    }
  }

  // CUDA has no call for just this wait, but unpinning a page makes it.
  void synchronize_to_free() noexcept override {
    try {
      const PinnedMemory page(driver_, kernels_.context, 1);
    } catch (const std::exception&) {
      synchronize();
    }
  }

 private:
  // Programmatic dependent launch saves a microsecond on the GPU, and half of one on the host. In a
  // graph it would make an edge that the driver's older calls refuse to list.
  void launch_kernel(Stream stream, KernelId kernel, const void* arguments, unsigned blocks,
                     bool may_overlap) override {
    const unsigned threads = kernel == KernelId::kCollective ? kCollectiveThreads : kOpThreads;
    CUlaunchAttribute overlap{};
    overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    overlap.value.programmaticStreamSerializationAllowed = 1;
    const unsigned attributes = kernels_.has_dependent_launch && may_overlap ? 1 : 0;
    const CUlaunchConfig how{blocks, 1, 1, threads, 1, 1, 0, stream, &overlap, attributes};
    const CurrentContext current(driver_, kernels_.context);
    void* parameter = const_cast<void*>(arguments);
    CUfunction function = kernels_.functions[static_cast<std::size_t>(kernel)];
    driver_.check(driver_.cuLaunchKernelEx(&how, function, &parameter, nullptr),
                  "launch a kernel on the stream, which must be of the port's GPU");
  }

  const Driver& driver_;
  const StreamKernels kernels_;
};

}  // namespace

StreamKernels::StreamKernels(const Driver& driver, const GpuContext& owner, CUdevice device)
    : context(owner) {
  const ContextScope scope(driver, context);
  const auto ask = [&](CUdevice_attribute attribute) {
    int value = 0;
    driver.check(driver.cuDeviceGetAttribute(&value, attribute, device), "query the GPU");
    return static_cast<unsigned>(value);
  };
  sms = ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  has_dependent_launch = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 9;
  CUmodule ops = driver.load_module(warpline_op_kernels);
  CUmodule messages = driver.load_module(warpline_message_kernels);
  CUmodule collectives = driver.load_module(warpline_collective_kernel);
  functions = {driver.load_kernel(ops, "warpline_op"),
               driver.load_kernel(ops, "warpline_group"),
               driver.load_kernel(messages, "warpline_message"),
               driver.load_kernel(messages, "warpline_wide_message"),
               driver.load_kernel(messages, "warpline_message_group"),
               driver.load_kernel(ops, "warpline_upload"),
               driver.load_kernel(driver.load_module(warpline_drain_kernel), "warpline_drain"),
               driver.load_kernel(collectives, "warpline_collective"),
               driver.load_kernel(collectives, "warpline_short_collective"),
               driver.load_kernel(collectives, "warpline_ll_collective"),
               driver.load_kernel(collectives, "warpline_collective_turn")};
}

std::unique_ptr<Launcher> CudaAccelerator::make_launcher(Device device) {
  const std::lock_guard lock(mutex_);
  ContextEntry& known = contexts_.at(static_cast<std::size_t>(device));
  if (!known.stream_kernels) {
    known.stream_kernels = std::make_shared<StreamKernels>(driver_, known.context, known.device);
  }
  return std::make_unique<CudaLauncher>(driver_, *known.stream_kernels);
}

}  // namespace wpl::cuda
