#include "gpu/peers/urgent_copy.hpp"

#include <cassert>

namespace wpl {

std::byte* PinnedArena::take(std::size_t bytes) noexcept {
  constexpr std::size_t kLineBytes = 128;
  const std::size_t whole = (bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
  assert(whole <= rest_.size());
  return std::exchange(rest_, rest_.subspan(whole)).data();
}

UrgentCopy::UrgentCopy(JobQueue& job_queue, PinnedArena& arena, std::size_t most_bytes)
    : job_queue_(job_queue),
      zero_(arena.take(1)),
      jobs_landing_(arena.take(most_bytes)),
      engines_landing_(arena.take(most_bytes)) {
  *zero_ = std::byte{0};
}

void UrgentCopy::start_reading(const void* from, std::size_t bytes) noexcept {
  step_ = {nullptr, static_cast<const std::byte*>(from), bytes};
  started_ = Clock::now();
  has_job_ = has_engine_ = false;
}

void UrgentCopy::start_clearing(void* byte) noexcept {
  start_reading(zero_, 1);
  step_.to = static_cast<std::byte*>(byte);
}

Copy UrgentCopy::copy_for(std::byte* landing) const noexcept {
  return {step_.to != nullptr ? step_.to : landing, step_.from, step_.bytes};
}

const std::byte* UrgentCopy::poll() {
  // A drain kernel that finds a free SM has done the job well within this time.
  constexpr Duration kJobPatience{500};
  const bool is_job_free = is_job_done();
  if (has_job_ && is_job_free) {
    return jobs_landing_;
  }
  if (has_engine_ && *is_engine_done_) {
    return engines_landing_;
  }
  if (is_job_free) {
    const Copy copy = copy_for(jobs_landing_);
    job_ = job_queue_.try_post({on_gpu::Job::kCopy, reinterpret_cast<std::uintptr_t>(copy.to),
                                reinterpret_cast<std::uintptr_t>(copy.from), copy.bytes, 0});
    has_job_ = job_ != 0;
  }
  if (!has_engine_ && *is_engine_done_ && (!has_job_ || Clock::now() - started_ > kJobPatience)) {
    *is_engine_done_ = false;
    job_queue_.copy_later(copy_for(engines_landing_), is_engine_done_);
    has_engine_ = true;
  }
  return nullptr;
}

}  // namespace wpl
