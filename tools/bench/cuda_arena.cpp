#include "bench/cuda_arena.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "bench/work/pattern.hpp"
#include "bench/work/plan.hpp"

namespace warpline::bench {
namespace {

/// Patterns cross to and from the GPU in parts of this size, so any message needs little host
/// memory.
constexpr std::size_t kStagedBytes = 4 * kMiB;

}  // namespace

CudaArena::CudaArena(std::size_t bytes, int rank) : bytes_(bytes) {
  enter_gpu(rank);
  // A stream that waits for no other: a check then sees only what a completion has promised, and
  // does not wait for a kernel that the library keeps running.
  stream_ = make_stream();
  memory_ = allocate_on_gpu(bytes);
  produce({data(), bytes}, 0);
}

// Like the CUDA runtime, this keeps the primary context until the process ends.
void CudaArena::enter_gpu(int rank) {
  int count = 0;
  driver_.check(driver_.device_count(&count), "count the GPUs");
  const int ordinal = rank % count;
  const std::string action = fmt::format("use GPU {}", ordinal);
  CUdevice device = 0;
  CUcontext context = nullptr;
  driver_.check(driver_.device(&device, ordinal), action);
  driver_.check(driver_.retain_context(&context, device), action);
  driver_.check(driver_.set_context(context), action);
}

void CudaArena::produce(std::span<std::byte> message, std::uint64_t number) {
  if (message.empty()) {
    return;
  }
  driver_.check(driver_.fill(address_of(message.data()), static_cast<unsigned char>(number),
                             message.size(), stream_.get()),
                "fill GPU memory");
  finish();
}

void CudaArena::consume(std::span<const std::byte> message, std::uint64_t /*number*/) {
  if (message.empty()) {
    return;
  }
  if (!copy_) {
    copy_ = allocate_on_gpu(bytes_);
  }
  driver_.check(driver_.copy_on_device(address_of(copy_.get()), address_of(message.data()),
                                       message.size(), stream_.get()),
                "read GPU memory");
  finish();
}

void CudaArena::write(std::span<std::byte> message, std::uint64_t number) {
  for (std::size_t offset = 0; offset < message.size(); offset += kStagedBytes) {
    const std::span<std::byte> part = stage(message.size() - offset);
    write_pattern(part, offset, number);
    driver_.check(driver_.copy_to_device(address_of(message.data()) + offset, part.data(),
                                         part.size(), stream_.get()),
                  "copy to the GPU");
    finish();
  }
}

void CudaArena::check(std::span<const std::byte> message, std::uint64_t number) {
  for (std::size_t offset = 0; offset < message.size(); offset += kStagedBytes) {
    const std::span<std::byte> part = stage(message.size() - offset);
    driver_.check(driver_.copy_to_host(part.data(), address_of(message.data()) + offset,
                                       part.size(), stream_.get()),
                  "copy from the GPU");
    finish();
    check_pattern(part, offset, number);
  }
}

/// Host memory for the next part of a message that has `bytes` left.
std::span<std::byte> CudaArena::stage(std::size_t bytes) {
  staged_.resize(kStagedBytes);
  return std::span(staged_).first(std::min(bytes, kStagedBytes));
}

void CudaArena::finish() { driver_.check(driver_.synchronise(stream_.get()), "wait for the GPU"); }

}  // namespace warpline::bench
