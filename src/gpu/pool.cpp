#include "gpu/pool.hpp"

#include <bit>

namespace wpl {
namespace {

std::size_t size_class(std::size_t bytes) {
  return std::max<std::size_t>(std::bit_ceil(bytes), 128);
}

}  // namespace

Pool::Lease::~Lease() {
  if (pool_ == nullptr) {
    return;
  }
  const std::lock_guard lock(pool_->spare_mutex_);
  try {
    pool_->spare_.emplace(piece_.bytes, piece_);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it goes with the pool.
  }
}

Pool::~Pool() {
  if (kind_ == Kind::kPinned) {
    for (const Allocation& chunk : chunks_) {
      accelerator_->free_pinned(device_, chunk.base);
    }
  }
}

void Pool::keep(std::shared_ptr<KeptAllocation> memory) {
  const std::lock_guard lock(spare_mutex_);
  kept_.insert(std::move(memory));
}

Allocation Pool::allocate_chunk(std::size_t bytes) {
  if (kind_ == Kind::kPinned) {
    return {kHost, accelerator_->allocate_pinned(device_, bytes), bytes};
  }
  const auto made = KeptAllocation::make(accelerator_, device_, bytes);
  keep(made);
  return made->allocation();
}

Pool::Lease Pool::take(std::size_t bytes) {
  {
    const std::lock_guard lock(spare_mutex_);
    if (const auto found = spare_.find(size_class(bytes)); found != spare_.end()) {
      return {*this, spare_.extract(found).mapped()};
    }
  }
  return take_fresh(bytes);
}

Pool::Lease Pool::take_fresh(std::size_t bytes) {
  const std::size_t whole = size_class(bytes);
  const std::lock_guard lock(growth_mutex_);
  if (chunks_.empty() || whole > chunks_.back().bytes - used_bytes_) {
    chunks_.reserve(chunks_.size() + 1);
    chunks_.push_back(allocate_chunk(std::max(whole, kChunkBytes)));
    used_bytes_ = 0;
  }
  used_bytes_ += whole;
  return {*this, {chunks_.back().base + used_bytes_ - whole, whole, 0, chunks_.back()}};
}

}  // namespace wpl
