#pragma once

#include <fmt/format.h>

#include <cstdio>
#include <string>

namespace wpl {

enum class LogLevel { kOff, kWarn, kInfo };

/// Writes whole lines to stderr, and only at the level that the user asked for.
class Log {
 public:
  explicit Log(LogLevel level) : level_(level) {}

  template <class... Args>
  void warn(fmt::format_string<Args...> text, Args&&... args) const {
    write(LogLevel::kWarn, text, fmt::make_format_args(args...));
  }

  template <class... Args>
  void info(fmt::format_string<Args...> text, Args&&... args) const {
    write(LogLevel::kInfo, text, fmt::make_format_args(args...));
  }

 private:
  void write(LogLevel level, fmt::string_view text, fmt::format_args args) const {
    if (level <= level_) {
      const std::string line = "warpline: " + fmt::vformat(text, args) + "\n";
      std::fputs(line.c_str(), stderr);
    }
  }

  LogLevel level_;
};

}  // namespace wpl
