#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "buffer.hpp"

namespace binding {

/// A transfer in flight, with all that must live until it ends.
struct Operation {
  enum class Kind {
    kOther,
    kSend,        ///< It takes bytes to another rank: a send, a put, or a sending channel's firing.
    kSendToSelf,  ///< Only this rank can receive it.
    kReceive,     ///< A receive, or a receiving channel's firing.
    kCollective,
  };

  [[nodiscard]] bool sends() const { return kind == Kind::kSend || kind == Kind::kSendToSelf; }

  /// True until its outcome has been collected, whether or not the operation has ended.
  [[nodiscard]] bool is_active() const { return handle != nullptr; }

  /// If the operation has ended, this takes its outcome and releases its handle. It needs no GIL.
  wpl_status collect() {
    if (!is_active()) {
      return result.status;
    }
    const wpl_status status = wpl_test(&handle, &result);
    if (status < 0) {
      error = wpl_last_error();
    }
    return status;
  }

  [[nodiscard]] bool owns_anything() const {
    return owner.is_valid() || input.owns_memory() || output.owns_memory() ||
           std::ranges::any_of(others, &Buffer::owns_memory);
  }

  /// Lets go of all but the outcome.
  void release() noexcept {
    input.release();
    output.release();
    others.clear();
    owner.reset();
  }

  wpl_request* handle = nullptr;
  wpl_completion result{.status = WPL_OK, .peer = WPL_ANY_SOURCE, .tag = WPL_ANY_TAG, .path = ""};
  std::string error;  ///< Why it failed.
  Kind kind = Kind::kOther;

  /// The buffer, source and tag of a receive that has room for bytes.
  using Pattern = std::tuple<const void*, int, std::uint64_t>;
  std::optional<Pattern> pattern;

  /// For one that an event loop may await: where to say that it has ended.
  wpl_queue* queue = nullptr;
  void* cookie = nullptr;

  Buffer input;
  Buffer output;
  std::list<Buffer> others;  ///< A collective's lists or factor, or a StreamOperation's buffers.
  nb::object owner;          ///< Its windows or its channel.
};

}  // namespace binding
