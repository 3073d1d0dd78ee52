#include "memory/permit.hpp"

#include <unordered_map>

namespace wpl {
namespace {

/// A copy that takes longer is on a GPU that has failed or is held up, and a send must still end.
constexpr Duration kLongestRecall = std::chrono::seconds(5);

struct IssuedPermits {
  std::mutex mutex;
  std::uint64_t last_number = 0;
  std::unordered_map<std::uint64_t, std::weak_ptr<Permit>> by_number;
};

IssuedPermits& issued_permits() {
  static auto* const issued = new IssuedPermits;  // Other threads may use it during exit.
  return *issued;
}

}  // namespace

std::shared_ptr<Permit> Permit::issue() {
  IssuedPermits& issued = issued_permits();
  auto permit = std::make_shared<Permit>();
  const std::lock_guard lock(issued.mutex);
  issued.by_number.emplace(++issued.last_number, permit);
  permit->number_ = issued.last_number;
  return permit;
}

Permit::~Permit() {
  if (number_ != 0) {
    IssuedPermits& issued = issued_permits();
    const std::lock_guard lock(issued.mutex);
    issued.by_number.erase(number_);
  }
}

std::shared_ptr<Permit> Permit::find(std::uint64_t number) {
  IssuedPermits& issued = issued_permits();
  const std::lock_guard lock(issued.mutex);
  const auto found = issued.by_number.find(number);
  return found != issued.by_number.end() ? found->second.lock() : nullptr;
}

bool Permit::try_use(const std::shared_ptr<WatchedEngine>& engine) noexcept {
  const std::lock_guard lock(mutex_);
  if (!is_revoked_) {
    user_ = engine;
  }
  return !is_revoked_;
}

void Permit::revoke() noexcept {
  const std::lock_guard lock(mutex_);
  is_revoked_ = true;
}

Recall Permit::recall() noexcept {
  if (!patience_) {
    revoke();
    patience_.emplace(kLongestRecall);
  }
  if (!user_ || have_copies_ended()) {
    return Recall::kDone;
  }
  return patience_->passed() ? Recall::kGivenUp : Recall::kPending;
}

bool Permit::have_copies_ended() noexcept {
  // Its holder may be blocked in the driver.
  const std::unique_lock lock(user_->mutex, std::try_to_lock);
  if (!lock) {
    return false;
  }
  last_batch_ = last_batch_.value_or(user_->submitted);
  return !user_->engine || user_->engine->completed() >= *last_batch_;
}

}  // namespace wpl
