// What every C entry point shares: handles, the last error, and the checks of common arguments.
#pragma once

#include <warpline/warpline.h>

#include <cstddef>
#include <cstring>
#include <memory>
#include <string_view>

#include "base/deadline.hpp"
#include "base/error.hpp"
#include "core/comm.hpp"
#include "core/progress/queue.hpp"

struct wpl_context {  // NOLINT(readability-identifier-naming): the C header's name.
  std::shared_ptr<wpl::Context> shared;
  std::atomic<pid_t> process;  ///< A forked child has no threads to stop, and no mappings to close.
  std::mutex mutex{};          ///< Only a forked child takes it.
};

namespace wpl {

[[nodiscard]] inline Comm* unwrap(wpl_comm* comm) { return reinterpret_cast<Comm*>(comm); }
[[nodiscard]] inline Queue* unwrap(wpl_queue* queue) { return reinterpret_cast<Queue*>(queue); }
[[nodiscard]] inline Request* unwrap(wpl_request* request) {
  return reinterpret_cast<Request*>(request);
}
[[nodiscard]] inline wpl_request* wrap(Request* request) {
  return reinterpret_cast<wpl_request*>(request);
}

/// Sets this thread's last error to "<operation>: <error>", and returns the error's status.
/// Every error for the application passes here, so this also tells the launcher of a lost peer.
wpl_status report(std::string_view operation, const Error& error) noexcept;
wpl_status report(Verb verb, int peer, std::uint64_t tag, const Error& error) noexcept;

/// Runs an entry point's body, and turns what it throws into a status. A body that returns nothing
/// gives WPL_OK.
template <class Body>
wpl_status guarded(std::string_view operation, Body body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return WPL_OK;
    } else {
      return body();
    }
  } catch (...) {
    return report(operation, current_error());
  }
}

/// Dereferences an argument, and throws if it is NULL.
template <class T>
[[gnu::always_inline]] inline T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) [[unlikely]] {
    throw Error(WPL_ERR_INVALID, "`{}` is NULL", name);
  }
  return *pointer;
}

/// An array argument, which may be NULL only if it is empty.
template <class T>
std::span<T> checked_span(T* first, std::size_t count, std::string_view name) {
  return {count == 0 ? first : &required(first, name), count};
}

inline Request& checked_request(wpl_request* handle) {
  if (unwrap(handle)->stage() == Stage::kFree) {
    throw Error(WPL_ERR_INVALID, "the request has already been released");
  }
  return *unwrap(handle);
}

/// The context behind a handle, or the default context for NULL.
[[nodiscard]] std::shared_ptr<Context> shared(wpl_context* context);

/// Throws unless a struct that the library is to fill in is large enough.
template <class Info>
void check_info(const Info& info) {
  if (info.struct_bytes < sizeof info) {
    throw Error(WPL_ERR_INVALID, "the info's struct_bytes is {}; set it to its sizeof, {}",
                info.struct_bytes, sizeof info);
  }
}

void fill_path_info(const PathQuery& answer, wpl_path_info& info);

/// Checks a wait's timeout argument. The result is negative for the default.
[[nodiscard]] Duration checked_timeout(std::int64_t timeout_us);

/// Checks the timeout in an options struct, where zero means the default.
[[nodiscard]] inline Duration checked_option_timeout(std::int64_t timeout_us) {
  return checked_timeout(timeout_us == 0 ? WPL_DEFAULT_TIMEOUT : timeout_us);
}

/// Checks the timeout of a call that accepts WPL_NO_WAIT, which alone gives a result of zero.
[[nodiscard]] inline Duration checked_timeout_or_no_wait(std::int64_t timeout_us) {
  return timeout_us == WPL_NO_WAIT ? Duration::zero()
                                   : checked_timeout(timeout_us == 0 ? 1 : timeout_us);
}

/// Checks the timeout of a collective that is run or enqueued, and that it has no queue.
[[nodiscard]] Duration timeout_without_queue(const wpl_collective& given);

/// Has the progress thread drive the comm, if the queue is not null and an event loop watches it.
/// Call it before starting an operation, when a failure can still refuse that, and again
/// afterwards, since the thread may have let go of the comm meanwhile.
void drive_if_watched(Comm& comm, const Queue* queue);

void check_struct_bytes(const void* options, std::size_t given, std::size_t known);

/// The size of a struct in release 0.1.0, whose binaries still pass it.
template <class Options>
inline constexpr std::size_t kFirstBytes = sizeof(Options);
template <>
inline constexpr std::size_t kFirstBytes<wpl_operation> = offsetof(wpl_operation, max_sms);
template <>
inline constexpr std::size_t kFirstBytes<wpl_collective> = offsetof(wpl_collective, element_bytes);

/// The size that a struct had between that and today's, if it has grown twice.
template <class Options>
inline constexpr std::size_t kSecondBytes = sizeof(Options);
template <>
inline constexpr std::size_t kSecondBytes<wpl_operation> = offsetof(wpl_operation, source);

/// A copy of the caller's options, or the defaults for NULL. A struct from a newer header is
/// accepted as long as it uses nothing new.
template <class Options>
[[nodiscard]] Options checked_options(const Options* options) {
  if (options == nullptr) {
    return {};
  }
  if (options->struct_bytes != sizeof(Options)) [[unlikely]] {
    for (const std::size_t old_bytes : {kFirstBytes<Options>, kSecondBytes<Options>}) {
      if (options->struct_bytes == old_bytes) {
        Options grown{};
        std::memcpy(&grown, options, old_bytes);
        return grown;
      }
    }
    check_struct_bytes(options, options->struct_bytes, sizeof(Options));
  }
  return *options;
}

/// Returns the kind of a collective that has not been checked, or 0 if that cannot be read.
[[nodiscard]] inline wpl_collective_kind collective_kind_of(
    const wpl_collective* collective) noexcept {
  const bool is_whole =
      collective != nullptr && collective->struct_bytes >= kFirstBytes<wpl_collective>;
  return is_whole ? collective->kind : 0;
}

/// Applies checked_options() to an element of an array, whose stride is the first's `struct_bytes`.
template <class Options>
[[nodiscard]] Options checked_element(const Options& first, std::size_t index) {
  return checked_options(reinterpret_cast<const Options*>(
      reinterpret_cast<const std::byte*>(&first) + index * first.struct_bytes));
}

template <class Options>
[[nodiscard]] std::vector<Options> checked_list(const Options* first, std::size_t count,
                                                std::string_view name) {
  std::vector<Options> list;
  for (std::size_t i = 0; i < count; ++i) {
    list.push_back(checked_element(required(first, name), i));
  }
  return list;
}

[[nodiscard]] wpl_op_options checked_op_options(const wpl_op_options* options);

}  // namespace wpl
