#include "memory/cuda/copy_engine.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "memory/cuda/copy_kernel.hpp"

extern "C" const unsigned char warpline_copy_kernels[];  // NOLINT: made by the build.

namespace wpl::cuda {
namespace {

/// From here on the driver's own copy is worth its slower completion when the two addresses are so
/// misaligned that the kernel would move single bytes.
constexpr std::uint64_t kDriverCopyBytes = std::uint64_t{4} << 20;

/// Enough blocks to keep the memory system full, and few enough to count quickly at the end.
constexpr unsigned kBlocksPerMultiprocessor = 8;

bool suits_driver(const Copy& copy) {
  return copy.bytes >= kDriverCopyBytes &&
         (to_device_pointer(copy.to) ^ to_device_pointer(copy.from)) % 16 != 0;
}

class KernelCopyEngine final : public CopyEngine {
 public:
  KernelCopyEngine(const Driver& driver, const CopyKernels& kernels)
      : driver_(driver), kernels_(kernels) {}
  KernelCopyEngine(const KernelCopyEngine&) = delete;
  KernelCopyEngine& operator=(const KernelCopyEngine&) = delete;

  /// Apart from the constructor, so that the destructor frees what a failure leaves.
  void allocate() {
    const ContextScope scope(driver_, kernels_.context);
    int least = 0;
    int greatest = 0;
    driver_.check(driver_.cuCtxGetStreamPriorityRange(&least, &greatest), "query the GPU");
    driver_.check(driver_.cuStreamCreateWithPriority(&stream_, CU_STREAM_NON_BLOCKING, greatest),
                  "create a CUDA stream");
    void* flag = nullptr;
    driver_.check(driver_.cuMemHostAlloc(&flag, sizeof *flag_, CU_MEMHOSTALLOC_DEVICEMAP),
                  "allocate pinned memory");
    flag_ = new (flag) std::uint64_t{0};
    driver_.check(driver_.cuMemAlloc(&finished_blocks_, sizeof(unsigned)), "allocate GPU memory");
    driver_.check(driver_.cuMemsetD32Async(finished_blocks_, 0, 1, stream_), "clear GPU memory");
  }

  ~KernelCopyEngine() override {
    const ContextScope scope(driver_, kernels_.context);
    if (stream_ != nullptr) {
      driver_.cuStreamSynchronize(stream_);
      driver_.cuStreamDestroy(stream_);
    }
    if (finished_blocks_ != 0) {
      driver_.cuMemFree(finished_blocks_);
    }
    if (flag_ != nullptr) {
      driver_.cuMemFreeHost(flag_);
    }
  }

  std::uint64_t submit(std::span<const Copy> copies,
                       std::span<const WordUpdate> /*updates*/) override {
    const ContextScope scope(driver_, kernels_.context);
    try {
      unsigned count = 0;
      for (const Copy& copy : copies) {
        if (suits_driver(copy)) {
          driver_.check(driver_.cuMemcpyAsync(to_device_pointer(copy.to),
                                              to_device_pointer(copy.from), copy.bytes, stream_),
                        "start a GPU copy");
          continue;
        }
        if (count == kMostCopies) {
          launch(std::exchange(count, 0), nullptr);
        }
        list_.copies[count++] = {reinterpret_cast<char*>(copy.to),
                                 reinterpret_cast<const char*>(copy.from), copy.bytes};
      }
      launch(count, flag_);
    } catch (const Error&) {
      driver_.cuStreamSynchronize(stream_);  // The caller will hand the buffers back.
      throw;
    }
    return ++submitted_;
  }

  std::uint64_t completed() noexcept override {
    return std::atomic_ref(*flag_).load(std::memory_order_acquire);
  }

  void check() override {
    const ContextScope scope(driver_, kernels_.context);
    if (const CUresult result = driver_.cuStreamQuery(stream_); result != CUDA_ERROR_NOT_READY) {
      driver_.check(result, "copy on the GPU");
    }
  }

 private:
  void launch(unsigned count, std::uint64_t* flag) {
    if (count == 0) {
      list_.copies[count++] = {};
    }
    std::uint64_t longest = 1;
    for (unsigned i = 0; i < count; ++i) {
      longest = std::max(longest, list_.copies[i].bytes);
    }
    const unsigned most_blocks = kBlocksPerMultiprocessor * kernels_.multiprocessors;
    const auto blocks = static_cast<unsigned>(
        std::min<std::uint64_t>((longest + kCopyTileBytes - 1) / kCopyTileBytes, most_blocks));
    KernelSignal signal{flag, submitted_ + 1,
                        reinterpret_cast<unsigned*>(to_address(finished_blocks_))};
    std::array<void*, 2> parameters{&signal, &list_};
    driver_.check(
        driver_.cuLaunchKernel(count == 1 ? kernels_.copy_one : kernels_.copy_list, blocks, count,
                               1, kCopyThreads, 1, 1, 0, stream_, parameters.data(), nullptr),
        "launch the copy kernel");
  }

  const Driver& driver_;
  const CopyKernels kernels_;
  CUstream stream_ = nullptr;
  std::uint64_t* flag_ = nullptr;
  CUdeviceptr finished_blocks_ = 0;
  std::uint64_t submitted_ = 0;
  KernelCopyList list_{};
};

}  // namespace

CopyKernels::CopyKernels(const Driver& driver, CUcontext owner, CUdevice device) : context(owner) {
  const ContextScope scope(driver, context);
  int count = 0;
  driver.check(
      driver.cuDeviceGetAttribute(&count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device),
      "query the GPU");
  multiprocessors = static_cast<unsigned>(count);
  CUmodule module = nullptr;
  driver.check(driver.cuModuleLoadData(&module, warpline_copy_kernels),
               fmt::format("load the copy kernels, which need a Turing or later GPU and a driver "
                           "for CUDA {}",
                           CUDA_VERSION / 1000));
  driver.check(driver.cuModuleGetFunction(&copy_one, module, "warpline_copy_one"),
               "load the copy kernel");
  driver.check(driver.cuModuleGetFunction(&copy_list, module, "warpline_copy_list"),
               "load the copy kernel");
}

std::unique_ptr<CopyEngine> make_copy_engine(const Driver& driver, const CopyKernels& kernels) {
  auto engine = std::make_unique<KernelCopyEngine>(driver, kernels);
  engine->allocate();
  return engine;
}

}  // namespace wpl::cuda
