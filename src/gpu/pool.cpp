#include "gpu/pool.hpp"

#include <bit>

#include "base/error.hpp"

namespace wpl {
namespace {

std::size_t size_class(std::size_t bytes) {
  if (bytes > Pool::kChunkBytes) {
    throw Error(WPL_ERR_RESOURCE, "a table of {} for the GPU is more than the limit of {}",
                format_bytes(bytes), format_bytes(Pool::kChunkBytes));
  }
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

Allocation Pool::allocate_chunk() {
  if (kind_ == Kind::kPinned) {
    return {kHost, accelerator_->allocate_pinned(device_, kChunkBytes), kChunkBytes};
  }
  const auto made = KeptAllocation::make(accelerator_, device_, kChunkBytes);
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
  if (whole > kChunkBytes - used_bytes_) {
    chunks_.reserve(chunks_.size() + 1);
    chunks_.push_back(allocate_chunk());
    used_bytes_ = 0;
  }
  used_bytes_ += whole;
  return {*this, {chunks_.back().base + used_bytes_ - whole, whole, 0, chunks_.back()}};
}

}  // namespace wpl
