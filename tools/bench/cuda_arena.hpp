// The counterpart of work/host_arena.hpp in GPU memory.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "bench/cuda_driver.hpp"

namespace warpline::bench {

/// The CPU never dereferences the messages. Every member returns with its GPU work finished.
class CudaArena {
 public:
  /// CUDA must be initialised. Ranks take the GPUs in turn, and this thread stays on its rank's.
  CudaArena(std::size_t bytes, int rank);

  [[nodiscard]] std::byte* data() const { return memory_.get(); }

  /// Touching: the GPU fills the message.
  void produce(std::span<std::byte> message, std::uint64_t number);
  /// Touching: the GPU reads the message, by copying it elsewhere.
  void consume(std::span<const std::byte> message, std::uint64_t number);

  /// Validation: the pattern is made and checked on the host.
  void write(std::span<std::byte> message, std::uint64_t number);
  void check(std::span<const std::byte> message, std::uint64_t number);

 private:
  void enter_gpu(int rank);
  std::span<std::byte> stage(std::size_t bytes);
  void finish();

  const CudaDriver& driver_ = CudaDriver::get();
  std::size_t bytes_;
  CudaOwner<CUstream> stream_;
  CudaOwner<std::byte*> memory_;
  CudaOwner<std::byte*> copy_;  ///< Where consume() puts a message.
  std::vector<std::byte> staged_;
};

}  // namespace warpline::bench
