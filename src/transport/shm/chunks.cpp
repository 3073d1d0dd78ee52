#include "transport/shm/chunks.hpp"

#include <utility>

namespace wpl::shm {

Chunks::Chunks(const std::vector<const std::atomic<std::uint32_t>*>& consumed)
    : chunks_(shared_chunks(consumed.size()) + consumed.size()),
      holders_(consumed.size()),
      shared_bytes_(shared_chunks(consumed.size()) * kChunkBytes) {
  for (std::uint32_t i = 0; i < chunks_.size(); ++i) {
    chunks_[i].offset = i * kChunkBytes;
    (chunks_[i].offset < shared_bytes_ ? free_ : reserve_).push_back(chunks_[i]);
  }
  for (std::size_t peer = 0; peer < consumed.size(); ++peer) {
    holders_[peer].consumed = consumed[peer];
  }
}

bool Chunks::try_open(Holder& holder) noexcept {
  if (holder.count == kMostForOnePeer) {
    reclaim(holder);
    if (holder.count == kMostForOnePeer) {
      return false;
    }
  }
  if (free_.empty()) {
    for (Holder& other : holders_) {
      reclaim(other);
    }
  }
  if (free_.empty() && std::exchange(holder.has_reserve, true)) {
    return false;
  }
  Chunk* const chunk = (free_.empty() ? reserve_ : free_).pop_front();
  holder.held.push_back(*chunk);
  ++holder.count;
  holder.open = chunk;
  holder.room = kChunkBytes;
  return true;
}

void Chunks::reclaim(Holder& holder) noexcept {
  if (holder.held.empty()) {
    return;
  }
  // Acquires the release in ShmLink::drain, so the peer has finished reading.
  const std::uint32_t consumed = holder.consumed->load(std::memory_order_acquire);
  // Numbers wrap. An unconsumed frame is at most a ring ahead, and anything else is behind.
  constexpr std::uint32_t kLongestRing = 4096;
  while (!holder.held.empty() && holder.held.front()->last_frame - consumed - 1 >= kLongestRing) {
    give_back_oldest(holder);
  }
}

void Chunks::give_back_oldest(Holder& holder) noexcept {
  Chunk& chunk = *holder.held.pop_front();
  if (--holder.count == 0) {
    holder.room = 0;
  }
  if (chunk.offset < shared_bytes_) {
    free_.push_back(chunk);
  } else {
    reserve_.push_front(chunk);
    holder.has_reserve = false;
  }
}

void Chunks::release(int peer) noexcept {
  Holder& holder = holders_[static_cast<std::size_t>(peer)];
  while (!holder.held.empty()) {
    give_back_oldest(holder);
  }
}

}  // namespace wpl::shm
