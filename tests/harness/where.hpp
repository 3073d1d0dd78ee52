#pragma once

#include <string>

namespace suite {

/// As a default argument, the place of the call. Clang 14 has no std::source_location.
class Where {
 public:
  Where(const char* file = __builtin_FILE(), int line = __builtin_LINE())
      : file_(file), line_(line) {}

  /// Fails the current test at this place, and returns.
  void fail(const std::string& text) const;

 private:
  const char* file_;
  int line_;
};

}  // namespace suite
