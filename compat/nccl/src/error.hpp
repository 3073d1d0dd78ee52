// Failures are thrown, and become NCCL's result and last error at the entry point.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "abi.hpp"
#include "text.hpp"

namespace warpline::nccl {

class Error : public std::runtime_error {
 public:
  Error(ncclResult_t result, const std::string& text) : std::runtime_error(text), result_(result) {}

  [[nodiscard]] ncclResult_t result() const noexcept { return result_; }

 private:
  ncclResult_t result_;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ncclResult_t result, Parts... parts) {
  throw Error(result, concatenate(parts...));
}

[[noreturn]] void throw_unsupported(std::string_view feature);

/// The error for a status that a call of Warpline has just returned on this thread.
[[nodiscard]] Error error_of(wpl_status status);

inline void check(wpl_status status) {
  if (status != WPL_OK) [[unlikely]] {
    throw error_of(status);
  }
}

/// Dereferences an argument, and throws if it is NULL.
template <class Value>
Value& required(Value* pointer, const char* name) {
  if (pointer == nullptr) [[unlikely]] {
    fail(ncclInvalidArgument, name, " is NULL");
  }
  return *pointer;
}

/// The exception that is being handled.
[[nodiscard]] Error current_error() noexcept;

/// Makes "<call>: <error>" the last error.
void set_last_error(const char* call, const Error& error) noexcept;

/// Does that, logs it, and returns the error's result.
ncclResult_t report(const char* call, const Error& error) noexcept;

/// The calling thread's latest error, or the process's if the thread has had none.
[[nodiscard]] const char* last_error() noexcept;

/// Runs an entry point's body, and turns what it throws into a result.
template <class Body>
ncclResult_t guarded(const char* call, Body body) noexcept {
  try {
    body();
    return ncclSuccess;
  } catch (...) {
    return report(call, current_error());
  }
}

}  // namespace warpline::nccl
