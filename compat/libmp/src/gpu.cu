#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

#include "error.hpp"
#include "gpu.hpp"

namespace mp {
namespace {

using warpline::device::Block;
using warpline::device::Port;

/// A block that waits does the library's copies meanwhile, and is as wide as the library's own.
constexpr unsigned kThreads = 256;

/// A launch costs more as its parameters grow, and most have one step.
constexpr size_t kStepsInLaunch = 16;

constexpr std::chrono::milliseconds kWatchPeriod{250};

struct Launch {
  Port port;
  size_t count;
  Step steps[kStepsInLaunch];
};

/// Returns false if a wait has failed.
__device__ bool try_wait(const Port& port, const Step& step) {
  if (step.action == Action::kWait) {
    return detail::await(Block(), port, step.wait.ended, WPL_WORD_AT_LEAST, step.wait.number) ==
           MP_SUCCESS;
  }
  return step.action != Action::kWaitWord ||
         detail::await(Block(), port, step.word, step.condition) == MP_SUCCESS;
}

__device__ void announce(const Step& step) {
  if (step.action == Action::kSend) {
    device::mlx5::send(step.send);
  } else if (step.action == Action::kWait) {
    device::mlx5::signal(step.wait);
  } else if (step.action == Action::kWriteWord) {
    device::mlx5::release(step.word);
  }
}

__global__ void __launch_bounds__(kThreads) run_steps(const __grid_constant__ Launch launch) {
  for (size_t i = 0; i < launch.count && try_wait(launch.port, launch.steps[i]); ++i) {
    if (threadIdx.x == 0) {
      announce(launch.steps[i]);
    }
  }
}

void check_cuda(cudaError_t result, const char* purpose) {
  if (result != cudaSuccess) {
    throw Refusal(text("cannot %s: %s", purpose, cudaGetErrorString(result)));
  }
}

cudaPointerAttributes attributes_of(const void* address) {
  cudaPointerAttributes attributes{};
  check_cuda(cudaPointerGetAttributes(&attributes, address), "identify a pointer");
  return attributes;
}

class CudaGpu final : public Gpu {
 public:
  CudaGpu() {
    check_cuda(cudaFree(nullptr), "start CUDA");
    check_cuda(cudaGetDevice(&device_), "find the thread's GPU");
    // Loading it at its first launch could wait for a kernel that depends on it.
    cudaFuncAttributes unused{};
    check_cuda(cudaFuncGetAttributes(&unused, run_steps), "load the layer's kernel");
    check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream");
  }

  ~CudaGpu() override {
    if (watcher_.joinable()) {
      {
        const std::lock_guard lock(mutex_);
        is_stopping_ = true;
      }
      stop_.notify_one();
      watcher_.join();
    }
    for (void* const word : pinned_) {
      cudaHostUnregister(word);
    }
    cudaStreamDestroy(stream_);
  }

  void attach(wpl_comm* comm) override {
    // With the handle given out, Warpline closes no mapping in the proxy's calls, which would
    // block.
    wpl_device_port handle{};
    check(wpl_port_device_handle(comm, WPL_DEVICE_VERSION, &handle));
    port_ = handle;
    port_on_gpu_ = allocate(sizeof port_, true);
    finish(cudaMemcpyAsync(port_on_gpu_.get(), &port_, sizeof port_, cudaMemcpyDefault, stream_));
    watcher_ = std::thread([this, comm] { watch_for_faults(comm); });
  }

  const Port* port() const override { return static_cast<const Port*>(port_on_gpu_.get()); }

  std::shared_ptr<void> allocate(size_t bytes, bool on_gpu) override {
    void* data = nullptr;
    if (!on_gpu) {
      check_cuda(cudaMallocHost(&data, bytes), "allocate pinned memory");
      return {std::memset(data, 0, bytes), [](void* gone) { cudaFreeHost(gone); }};
    }
    check_cuda(cudaMalloc(&data, bytes), "allocate GPU memory");
    std::shared_ptr<void> memory(data, [](void* gone) { cudaFree(gone); });
    finish(cudaMemsetAsync(data, 0, bytes, stream_));
    return memory;
  }

  bool is_gpu_memory(const void* address) const override {
    return attributes_of(address).type == cudaMemoryTypeDevice;
  }

  // Only the word is registered, since CUDA refuses a copy of a range that is pinned in part.
  void* reach(const void* word) override {
    cudaPointerAttributes attributes = attributes_of(word);
    if (attributes.type == cudaMemoryTypeUnregistered) {
      void* const pair = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(word) / 8 * 8);
      check_cuda(cudaHostRegister(pair, 8, cudaHostRegisterMapped), "pin the word");
      pinned_.push_back(pair);
      attributes = attributes_of(word);
    }
    if (attributes.devicePointer == nullptr) {
      throw Refusal(text("GPU %d cannot reach the word at %p", device_, word));
    }
    return attributes.devicePointer;
  }

  void check_stream(cudaStream_t stream) const override {
    // A launch on another GPU would succeed, and then fault on the port.
    int current = 0;
    check_cuda(cudaGetDevice(&current), "find the thread's GPU");
    if (current != device_) {
      throw Refusal(text("the thread's GPU is %d, but it was %d in mp_init", current, device_));
    }
    cudaStreamCaptureStatus status{};
    check_cuda(cudaStreamIsCapturing(stream, &status), "use the stream");
    if (status != cudaStreamCaptureStatusNone) {
      throw Refusal("the stream is being captured, but a request runs only once; use wpl_enqueue");
    }
  }

  void launch(cudaStream_t stream, const Step* steps, size_t count) override {
    for (size_t first = 0; first < count; first += kStepsInLaunch) {
      Launch part{port_, std::min(count - first, kStepsInLaunch), {}};
      std::copy_n(steps + first, part.count, part.steps);
      void* parameter = &part;
      check_cuda(cudaLaunchKernel(run_steps, 1, kThreads, &parameter, 0, stream),
                 "launch on the stream, which must be of the GPU that mp_init found");
    }
  }

  void watch(Watch how) override {
    const std::lock_guard lock(mutex_);
    watch_ = how;
  }

 private:
  void finish(cudaError_t started) const {
    check_cuda(started, "write GPU memory");
    check_cuda(cudaStreamSynchronize(stream_), "write GPU memory");
  }

  // It has a thread of its own because a call of CUDA may block, and nothing else may wait for it.
  void watch_for_faults(wpl_comm* comm) {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // Or it would spoil a capture.
    cudaThreadExchangeStreamCaptureMode(&mode);
    std::unique_lock lock(mutex_);
    while (!stop_.wait_for(lock, kWatchPeriod, [this] { return is_stopping_; })) {
      if (watch_ == Watch::kOff) {
        continue;
      }
      lock.unlock();
      cudaSetDevice(device_);
      const cudaError_t result = cudaStreamQuery(stream_);
      lock.lock();
      if (watch_ != Watch::kOff && result != cudaSuccess && result != cudaErrorNotReady) {
        wpl_comm_abort(comm, text("the GPU has failed: %s", cudaGetErrorString(result)).c_str());
      }
      watch_ = watch_ == Watch::kOnce ? Watch::kOff : watch_;
    }
  }

  int device_ = 0;
  cudaStream_t stream_ = nullptr;
  Port port_;
  std::shared_ptr<void> port_on_gpu_;
  std::vector<void*> pinned_;

  std::mutex mutex_;
  std::condition_variable stop_;
  bool is_stopping_ = false;
  Watch watch_ = Watch::kOff;  ///< Unless it is off, the comm is alive.
  std::thread watcher_;
};

}  // namespace

std::unique_ptr<Gpu> open_gpu() {
  int count = 0;
  const bool has_one = cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
  return has_one ? std::make_unique<CudaGpu>() : nullptr;
}

}  // namespace mp
