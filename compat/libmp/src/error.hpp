#pragma once

#include <warpline/warpline.h>

#include <array>
#include <cstdarg>
#include <cstdio>
#include <stdexcept>
#include <string>

namespace mp {

/// The call is refused, and has changed nothing.
struct Refusal : std::runtime_error {
  using runtime_error::runtime_error;
};

/// The session has failed, and the cause has been reported.
struct Broken {};

[[gnu::format(printf, 1, 2)]] inline std::string text(const char* format, ...) {
  std::array<char, 1024> line{};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(line.data(), line.size(), format, arguments);
  va_end(arguments);
  return line.data();
}

/// libmp's interface has no other way to give a cause.
inline void report(const char* subject, const char* cause) noexcept {
  std::fprintf(stderr, "warpline mp: %s: %s\n", subject, cause);
}

inline void check(wpl_status status) {
  if (status < 0) {
    throw Refusal(wpl_last_error());
  }
}

template <class Pointee>
Pointee& required(Pointee* pointer, const char* name) {
  if (pointer == nullptr) {
    throw Refusal(text("`%s` is NULL", name));
  }
  return *pointer;
}

}  // namespace mp
