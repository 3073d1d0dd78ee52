#include "memory/copier.hpp"

#include <algorithm>
#include <bit>
#include <optional>

namespace wpl {
namespace {

/// A list this long gains nothing by waiting for company, and is dear to copy.
constexpr std::size_t kLongList = 1024;

}  // namespace

// Its copies have ended. Destroying the engine may wait for a stream that waits for a recall, so it
// is not done under the lock.
Copier::Lane::~Lane() {
  std::unique_ptr<CopyEngine> unwatched;
  const auto held = lock();
  unwatched = std::move(watched->engine);
}

void Copier::prepare(Device device) {
  const auto index = static_cast<std::size_t>(device);
  if (lanes_.size() <= index) {
    lanes_.resize(index + 1);
  }
  if (!lanes_[index]) {
    auto lane = std::make_unique<Lane>();
    lane->watched->engine = accelerator_->make_copy_engine(device);
    lane->engine().set_burst(burst_);
    lanes_[index] = std::move(lane);
  }
}

std::span<Copy> Copier::reserve_list(Device device, std::size_t copies) {
  Lane& lane = *lanes_[static_cast<std::size_t>(device)];
  if (copies < kLongList || !lane.batch.empty() || !lane.updates.empty()) {
    return {};
  }
  const auto held = lane.lock();
  return lane.engine().reserve_list(copies);
}

void Copier::add(Device device, std::span<const Copy> copies, Completion& completion,
                 const WordUpdate* update, Destination destination) {
  Lane& lane = *lanes_[static_cast<std::size_t>(device)];
  const bool alone = copies.size() >= kLongList && lane.batch.empty();
  const std::size_t updates = lane.updates.size();
  lane.waiting.push_back({&completion, kUnsubmitted, nullptr});
  try {
    if (update != nullptr) {
      lane.updates.push_back(*update);
    }
    if (!alone) {
      lane.batch.insert(lane.batch.end(), copies.begin(), copies.end());
    }
  } catch (...) {
    lane.updates.resize(updates);
    lane.waiting.pop_back();
    throw;
  }
  ++waiting_;
  lane.destination = std::min(lane.destination, destination);
  if (alone) {
    const auto held = lane.lock();
    submit(lane, copies);
  }
}

void Copier::add(Device device, std::span<const Copy> copies, Completion& completion,
                 std::shared_ptr<Permit> permit, Destination destination) {
  Lane& lane = *lanes_[static_cast<std::size_t>(device)];
  lane.batch.reserve(std::bit_ceil(lane.batch.size() + copies.size()));
  lane.permitted.reserve(std::bit_ceil(lane.permitted.size() + 1));
  lane.waiting.push_back({&completion, kUnsubmitted, nullptr});
  ++waiting_;
  lane.destination = std::min(lane.destination, destination);
  const std::ptrdiff_t first = std::ssize(lane.batch);
  lane.batch.insert(lane.batch.end(), copies.begin(), copies.end());
  lane.permitted.push_back({std::move(permit), first, std::ssize(lane.batch)});
  lane.is_watched = true;
}

bool Copier::poll() {
  bool active = false;
  // By index, because a completion may prepare another device.
  for (std::size_t i = 0; i < lanes_.size(); ++i) {  // NOLINT(modernize-loop-convert)
    Lane* const lane = lanes_[i].get();
    if (lane == nullptr || lane->waiting.empty()) {
      continue;
    }
    if (lane->waiting.back().batch == kUnsubmitted) {
      const auto held = lane->lock();
      leave_out_revoked(*lane);
      submit(*lane, lane->batch);
      active = true;
    }
    active |= report(*lane);
  }
  return active;
}

void Copier::leave_out_revoked(Lane& lane) noexcept {
  for (; !lane.permitted.empty(); lane.permitted.pop_back()) {
    if (const Permitted& last = lane.permitted.back(); !last.permit->try_use(lane.watched)) {
      lane.batch.erase(lane.batch.begin() + last.first, lane.batch.begin() + last.end);
    }
  }
}

// The caller holds the lane's lock.
void Copier::submit(Lane& lane, std::span<const Copy> copies) {
  std::uint64_t batch = 0;
  std::optional<Error> failure;
  try {
    batch = lane.engine().submit(copies, lane.updates, lane.destination);
    lane.watched->submitted = batch;
  } catch (const Error& error) {
    failure = error;
  } catch (...) {
    lane.drop_batch();  // The comm is aborted, and a later poll would submit it without permits.
    throw;
  }
  lane.drop_batch();
  for (auto it = lane.waiting.rbegin(); it != lane.waiting.rend() && it->batch == kUnsubmitted;
       ++it) {
    it->batch = batch;
    it->failure = failure ? std::make_unique<Error>(*failure) : nullptr;
  }
}

bool Copier::report(Lane& lane) {
  const std::uint64_t completed = [&] {
    const auto held = lane.lock();
    return lane.engine().completed();
  }();
  bool reported = false;
  while (!lane.waiting.empty() && lane.waiting.front().batch <= completed) {
    const Waiting ended = std::move(lane.waiting.front());
    lane.waiting.pop_front();
    --waiting_;
    ended.completion->complete(ended.failure.get());
    reported = true;
  }
  return reported;
}

void Copier::check_devices() {
  for (const std::unique_ptr<Lane>& lane : lanes_) {
    if (!lane || lane->waiting.empty()) {
      continue;
    }
    try {
      const auto held = lane->lock();
      lane->engine().check();
    } catch (const Error& error) {
      lane->drop_batch();
      for (Waiting& waiting : lane->waiting) {
        waiting.batch = 0;
        waiting.failure = std::make_unique<Error>(error);
      }
    }
  }
}

}  // namespace wpl
