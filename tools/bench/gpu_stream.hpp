// A CUDA stream, and the kernels of kernels.cu to put on it.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "bench/cuda_driver.hpp"
#include "bench/kernels.hpp"

namespace warpline::bench {

/// It is on the calling thread's GPU. Members only enqueue, unless they say that they wait.
class GpuStream {
 public:
  /// Loads every kernel, since a later load would wait for a stream that waits. Each pair's
  /// payloads have numbers of their own.
  explicit GpuStream(int pair);

  [[nodiscard]] CUstream handle() const { return stream_.get(); }
  [[nodiscard]] Ledger* ledger() const { return reinterpret_cast<Ledger*>(ledgers_.get()); }

  /// For what arrives, when both ranks send at once.
  [[nodiscard]] Ledger* second_ledger() const { return ledger() + 1; }

  void compute(double seconds);

  /// These two do nothing with a payload that is not validated.
  void write(Payload payload);
  void check(Payload payload);

  void run_loop(KernelLoop loop, bool by_channel);

  /// Makes a graph of what `enqueue` puts on this stream.
  CudaOwner<CUgraphExec> capture(const std::function<void()>& enqueue);
  void replay(CUgraphExec graph);

  /// Two ways to wait. The first is quick and is CUDA's default, and the second frees the CPU.
  void spin_until_done();
  void sleep_until_done();

  /// Waits, and throws std::runtime_error if a check has found a wrong byte.
  void require_valid();

 private:
  using Ledgers = std::array<Ledger, 2>;

  struct LoopKernels {
    CUfunction thread = nullptr;
    CUfunction block = nullptr;
  };

  void load_kernels();
  void launch(CUfunction kernel, unsigned threads, void* argument);

  const CudaDriver& driver_ = CudaDriver::get();
  CudaOwner<CUstream> stream_ = make_stream();
  CudaOwner<std::byte*> ledgers_ = allocate_on_gpu(sizeof(Ledgers));
  CudaOwner<CUevent> done_;
  CUfunction compute_ = nullptr;
  CUfunction write_ = nullptr;
  CUfunction check_ = nullptr;
  LoopKernels on_port_;
  LoopKernels on_channels_;
};

std::uint64_t to_nanoseconds(double seconds);

}  // namespace warpline::bench
