#include "gpu/launch_memory.hpp"

namespace wpl {

LaunchMemory::OfStream& LaunchMemory::of_stream(const LaunchCounter& counter) noexcept {
  return streams_[static_cast<std::size_t>(counter.word - port_.handle().job_queue.ring->marks)];
}

MessageWords* LaunchMemory::words(const LaunchCounter& counter) {
  Pool::Lease& lease = of_stream(counter).words;
  if (lease.piece().data == nullptr) [[unlikely]] {
    lease = port_.gpu_memory().take_fresh(sizeof(MessageWords));
  }
  return lease.as<MessageWords>();
}

std::byte* LaunchMemory::table(const LaunchCounter& counter, std::size_t bytes) {
  Pool::Lease& lease = of_stream(counter).table;
  if (lease.piece().bytes < bytes) {
    // The stream's earlier launches may still need the old one.
    const auto other = std::make_shared<Pool::Lease>(port_.gpu_memory().take(bytes));
    keep(counter, other);
    std::swap(lease, *other);
  }
  return lease.piece().data;
}

void LaunchMemory::keep(const LaunchCounter& counter, std::shared_ptr<void> object) {
  const std::lock_guard lock(mutex_);
  kept_.emplace_back(counter, std::move(object));
}

void LaunchMemory::release_ended() noexcept {
  const std::lock_guard lock(mutex_);
  kept_.remove_if([](const auto& each) {
    return std::atomic_ref(*each.first.word).load(std::memory_order_acquire) >= each.first.number;
  });
}

}  // namespace wpl
