#include "memory/copier.hpp"

namespace wpl {
namespace {

/// A list this long gains nothing by waiting for company, and is dear to copy.
constexpr std::size_t kLongList = 1024;

}  // namespace

void Copier::prepare(Device device) {
  const auto index = static_cast<std::size_t>(device);
  if (lanes_.size() <= index) {
    lanes_.resize(index + 1);
  }
  if (!lanes_[index]) {
    lanes_[index] =
        std::make_unique<Lane>(Lane{accelerator_->make_copy_engine(device), {}, {}, {}});
    lanes_[index]->engine->set_burst(burst_);
  }
}

std::span<Copy> Copier::reserve_list(Device device, std::size_t copies) {
  Lane& lane = *lanes_[static_cast<std::size_t>(device)];
  return copies >= kLongList && lane.batch.empty() && lane.updates.empty()
             ? lane.engine->reserve_list(copies)
             : std::span<Copy>();
}

void Copier::add(Device device, std::span<const Copy> copies, Completion& completion,
                 const WordUpdate* update) {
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
  if (alone) {
    submit(lane, copies);
  }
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
      submit(*lane, lane->batch);
      active = true;
    }
    active |= report(*lane);
  }
  return active;
}

void Copier::submit(Lane& lane, std::span<const Copy> copies) {
  std::uint64_t batch = 0;
  std::unique_ptr<Error> failure;
  try {
    batch = lane.engine->submit(copies, lane.updates);
  } catch (const Error& error) {
    failure = std::make_unique<Error>(error);
  }
  lane.batch.clear();
  lane.updates.clear();
  for (auto it = lane.waiting.rbegin(); it != lane.waiting.rend() && it->batch == kUnsubmitted;
       ++it) {
    it->batch = batch;
    it->failure = failure ? std::make_unique<Error>(*failure) : nullptr;
  }
}

bool Copier::report(Lane& lane) {
  const std::uint64_t completed = lane.engine->completed();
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
      lane->engine->check();
    } catch (const Error& error) {
      lane->batch.clear();
      lane->updates.clear();
      for (Waiting& waiting : lane->waiting) {
        waiting.batch = 0;
        waiting.failure = std::make_unique<Error>(error);
      }
    }
  }
}

}  // namespace wpl
