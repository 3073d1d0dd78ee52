#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/small_copy.hpp"
#include "core/progress/progress_hook.hpp"

namespace wpl {

struct Peer;

/// Tracks which collective of one space is this rank's next to end, and what peers have sent about
/// that one and later ones. A collective's number, which is also the tag of its messages, is its
/// place in the order times kSteps, plus a step: a split takes several steps but one place.
///
/// Its frames (kArgumentCheck and kGaveUp) need no credit. No rank gets through a collective before
/// we have sent our argument check for it, so of the checks that a peer sends ahead of us only the
/// last matters, and two buffers for each peer are enough. The class is in the core because those
/// frames may come before this rank's first collective has attached a hook.
class CollectiveOrder {
 public:
  static constexpr std::uint64_t kSteps = 8;

  /// The argument checks that one peer has sent, for the current collective and for a later one.
  class PeerSlot {
   public:
    /// The peer's check for that collective, or nothing if it has not arrived.
    [[nodiscard]] std::span<const std::byte> argument_check(std::uint64_t number) const noexcept {
      const Stored& stored = stored_[stored_[0].number == number ? 0 : 1];
      return {stored.storage.data(), stored.number == number ? stored.bytes : 0};
    }

   private:
    friend class CollectiveOrder;

    struct Stored {
      std::uint64_t number = UINT64_MAX;
      std::size_t bytes = 0;
      std::vector<std::byte> storage;
    };

    /// The buffer that does not hold the current collective's check.
    [[nodiscard]] Stored& spare(std::uint64_t current) noexcept {
      return stored_[stored_[0].number == current ? 1 : 0];
    }

    std::array<Stored, 2> stored_;
  };

  [[nodiscard]] std::uint64_t current() const noexcept { return current_; }

  /// The reference is valid for the life of the comm.
  [[nodiscard]] PeerSlot& slot(int peer);

  [[nodiscard]] const std::optional<Error>& failure() const noexcept { return failure_; }

  void move_on(bool to_next_step) noexcept {
    current_ = to_next_step ? current_ + 1 : place_of(current_) + kSteps;
    if ((failure_ || !later_.empty()) && !to_next_step) [[unlikely]] {
      adopt_later_failure();
    }
  }

  // A collective can fail on some ranks and succeed on others. If only the former call it again,
  // each of their later collectives would be paired with a peer's next. So each argument check
  // carries its rank's history, and ranks whose histories differ fail.

  /// How many collectives have failed since the ranks were last aligned, modulo kOutOfStep. It is
  /// kOutOfStep from when this rank learns that histories differ, until a barrier aligns them
  /// again.
  [[nodiscard]] std::uint8_t history() const noexcept { return history_; }
  static constexpr std::uint8_t kOutOfStep = 63;

  /// The failure that later collectives repeat: a lost rank, for good, or being out of step.
  [[nodiscard]] const std::optional<Error>& standing_failure() const noexcept { return standing_; }

  /// These two record the current collective's outcome, before move_on().
  void note_success() noexcept {
    if (history_ == kOutOfStep) [[unlikely]] {
      history_ = 0;
      standing_.reset();
    }
  }
  void note_failure(const Error& why) noexcept;

  /// Records that the caller has abandoned a collective which had already succeeded.
  void note_undone(std::uint64_t number);

  /// Skips the collectives before `place`, which the GPU ran without the host. None is under way.
  void skip_to(std::uint64_t place) noexcept;

  /// The fast path of on_argument_check(), for a short check of the current collective.
  [[nodiscard, gnu::always_inline]] bool try_keep_now(int peer, std::uint64_t number,
                                                      const std::byte* payload,
                                                      std::size_t bytes) noexcept {
    const auto index = static_cast<std::size_t>(peer);
    if (number != current_ || index >= slots_.size() || !slots_[index] ||
        !slots_[index]->argument_check(number).empty()) {
      return false;
    }
    PeerSlot::Stored& stored = slots_[index]->spare(current_);
    if (bytes - 1 >= std::min<std::size_t>(stored.storage.size(), WPL_MAX_INLINE_BYTES)) {
      return false;
    }
    copy_small(stored.storage.data(), payload, bytes);
    stored.bytes = bytes;
    stored.number = number;
    return true;
  }

  /// Both throw on a malformed frame.
  void on_argument_check(int peer, std::uint64_t number, std::span<const std::byte> payload);
  void on_gave_up(std::uint64_t number, std::span<const std::byte> payload,
                  const std::vector<Peer>& peers);

  /// Returns the payload of a kGaveUp frame: the status, the lost rank or -1, and the text.
  [[nodiscard]] static std::vector<std::byte> describe(const Error& why);

  ProgressHook* runner = nullptr;  ///< The hook that runs the current collective, if one has begun.
  bool awaits_gpu = false;         ///< The current collective waits for a kernel.

 private:
  [[nodiscard]] static std::uint64_t place_of(std::uint64_t number) noexcept {
    return number / kSteps * kSteps;
  }
  void count_failure() noexcept;
  void adopt_later_failure() noexcept;

  std::uint64_t current_ = 0;
  std::uint8_t history_ = 0;
  std::optional<Error> standing_;
  std::vector<std::unique_ptr<PeerSlot>> slots_;
  std::optional<Error> failure_;
  /// Why later collectives have been given up, by place. Only some reasons are kept: a collective
  /// before the last entry that has none of its own fails with the next one.
  std::map<std::uint64_t, Error> later_;
};

}  // namespace wpl
