#pragma once

#include <array>
#include <list>
#include <memory>
#include <mutex>

#include "gpu/kernels/messages.hpp"
#include "gpu/port_resources.hpp"

namespace wpl {

/// The GPU memory through which the blocks of a launch talk, when its messages are in its
/// arguments. It starts as zeros, and each launch leaves it fit for the next of the same port.
struct MessageWords {
  std::array<on_gpu::Turn, WideMessageLaunch::kMostMessages> turns;
  std::array<on_gpu::Scratch, WideMessageLaunch::kMostMessages> scratch;
};

/// What a port keeps for the batches that are launched outside any capture. A stream's launches
/// never overlap, so they all use the same GPU memory.
class LaunchMemory {
 public:
  explicit LaunchMemory(PortResources& port) : port_(port) {}

  // These two return the memory of the counter's stream. The caller holds that stream's lock from
  // JobQueue::begin_launch, and no comm lock.

  [[nodiscard]] MessageWords* words(const LaunchCounter& counter);
  [[nodiscard]] std::byte* table(const LaunchCounter& counter, std::size_t bytes);

  // These two are thread-safe.

  /// Keeps the object until the counter shows that its launch has ended.
  void keep(const LaunchCounter& counter, std::shared_ptr<void> object);
  void release_ended() noexcept;

 private:
  struct OfStream {
    Pool::Lease words;
    Pool::Lease table;
  };

  [[nodiscard]] OfStream& of_stream(const LaunchCounter& counter) noexcept;

  PortResources& port_;
  std::array<OfStream, on_gpu::kMarks> streams_;  ///< By their mark.
  std::mutex mutex_;
  std::list<std::pair<LaunchCounter, std::shared_ptr<void>>> kept_;
};

}  // namespace wpl
