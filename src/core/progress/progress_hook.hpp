#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>

#include "base/deadline.hpp"
#include "core/request.hpp"

namespace wpl {

/// The one way for a higher layer to be polled by a comm, like a progress callback of a UCX worker.
/// Its members are called with the comm lock and never from inside ProgressEngine::progress, except
/// where they say otherwise. Throwing aborts the comm.
///
/// A derived class has a constant `kLevel`, which is one more than that of the hook that it builds
/// on. A comm has at most one hook at each level, and polls and closes them from the top down.
class ProgressHook {
 public:
  virtual ~ProgressHook() = default;

  /// The fast poll, at every turn of a wait. While the hook is busy (see ProgressHooks::count_busy)
  /// every ProgressEngine::progress calls it too, even one of its own. True if it did anything.
  virtual bool poll() = 0;

  /// The slow poll, about once a millisecond and before a wait sleeps. True if it did anything.
  virtual bool tend(Clock::time_point now) = 0;

  /// How long the progress thread may sleep. Zero if it is to keep polling.
  [[nodiscard]] virtual Duration longest_sleep(Clock::time_point /*now*/) const noexcept {
    return kForever;
  }

  /// Whether a busy hook waits for something whose end no descriptor will announce.
  [[nodiscard]] virtual bool must_poll() const noexcept { return false; }

  /// Shows a busy hook the message for one of its receives, from inside ProgressEngine::progress.
  /// True if the hook has consumed it in the link's buffer, so that it need not be copied.
  [[nodiscard]] virtual bool try_take(const Request& /*receive*/,
                                      std::span<const std::byte> /*message*/) noexcept {
    return false;
  }

  /// May be called from inside ProgressEngine::progress. An abort loses every rank.
  virtual void on_peer_lost(int /*peer*/) noexcept {}

  /// The application has aborted or closed the comm, which has shut down. See
  /// WPL_COMM_HOLD_ON_FAILURE.
  virtual void release_held_streams() noexcept {}

  /// Called without the comm lock, once the comm has shut down and no other thread uses it. All
  /// hooks close before any is destroyed.
  virtual void close() noexcept {}

  /// Whether the application has work here that is unfinished, or that has failed.
  [[nodiscard]] virtual bool is_troubled() const noexcept { return false; }

  /// A failure that the application has not cleared, which closing the comm reports.
  [[nodiscard]] virtual std::optional<Error> unread_failure() { return std::nullopt; }

 private:
  friend class ProgressHooks;
  int busy_ = 0;
};

/// The hooks of one comm. Its members need the comm lock, except for finding an attached hook.
class ProgressHooks {
 public:
  [[nodiscard]] bool empty() const noexcept { return empty_; }

  /// Null until it is attached.
  template <class Derived>
  [[nodiscard]] Derived* find() const noexcept {
    return static_cast<Derived*>(std::get<kTopLevel - Derived::kLevel>(all_).get());
  }
  template <class Derived>
  Derived& attach(std::unique_ptr<Derived> made) noexcept {
    std::get<kTopLevel - Derived::kLevel>(all_) = std::move(made);
    empty_ = false;
    return *find<Derived>();
  }
  void destroy() noexcept {
    for (std::unique_ptr<ProgressHook>& hook : all_) {
      hook.reset();
    }
  }

  /// A hook is busy while its count is above zero. Whoever raises it sets CommState::has_work.
  void count_busy(ProgressHook& hook, int change) noexcept {
    hook.busy_ += change;
    busy_ += change;
  }
  [[nodiscard]] bool is_busy() const noexcept { return busy_ != 0; }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const std::unique_ptr<ProgressHook>& hook : all_) {
      if (hook) {
        visit(*hook);
      }
    }
  }

  /// These two call the member of every hook, or of every busy one. True if any call returned true.
  template <class Member, class... Args>
  bool ask_all(Member member, Args... args) const {
    bool any = false;
    for_each([&](ProgressHook& hook) { any |= (hook.*member)(args...); });
    return any;
  }
  template <class Member>
  bool ask_busy(Member member) const {
    bool any = false;
    if (is_busy()) {
      for_each([&](ProgressHook& hook) { any |= hook.busy_ != 0 && (hook.*member)(); });
    }
    return any;
  }

 private:
  static constexpr std::size_t kTopLevel = 2;  ///< A hook above it does not compile, so raise it.

  bool empty_ = true;
  int busy_ = 0;
  std::array<std::unique_ptr<ProgressHook>, kTopLevel + 1> all_;
};

}  // namespace wpl
