#include "transport/peer_mapping.hpp"

namespace wpl {

bool PeerMapping::try_start(Duration pause) {
  if (mapped_ || attempt_.valid() || (refusal_ && Clock::now() < refused_at_ + pause)) {
    return false;
  }
  attempt_ = sharing_.start_mapping(owner_, device_, range_, bytes_);
  refusal_.reset();
  return true;
}

PeerMapping::State PeerMapping::poll(Duration patience) {
  if (attempt_.valid() && attempt_.wait_for(patience) == std::future_status::ready) {
    try {
      const std::shared_ptr<const MappedRange> result = std::exchange(attempt_, {}).get();
      // A misaligned atomic operation would fail all of this process's work on the GPU.
      const std::uint64_t shift = reinterpret_cast<std::uintptr_t>(result->data) - range_.address;
      if (shift % sizeof(std::uint64_t) != 0) {
        throw Error(WPL_ERR_PROTOCOL, "its key gives a misaligned GPU allocation");
      }
      mapped_ = result;
    } catch (const Error& error) {
      refuse(error);
    }
  }
  return mapped_ ? State::kMapped : refusal_ ? State::kRefused : State::kPending;
}

// A mapping times out while its owner is stopped or our GPU is busy. Each pause is twice the last.
bool PeerMapping::try_finish() {
  constexpr int kMostTimeouts = 8;
  constexpr Duration kFirstPause = std::chrono::milliseconds(20);
  try_start(kFirstPause * (1 << refusal_count_));
  if (poll() == State::kRefused &&
      (refusal_->status() != WPL_ERR_TIMEOUT || refusal_count_ == kMostTimeouts)) {
    throw Error(*refusal_);
  }
  return mapped_ != nullptr;
}

void PeerMapping::refuse(const Error& why) noexcept {
  refusal_ = why;
  refused_at_ = Clock::now();
  ++refusal_count_;
}

}  // namespace wpl
