// The launcher's messages.
#pragma once

#include <fmt/format.h>

#include <cstdio>
#include <string>
#include <utility>

namespace warpline::tool {

/// Writes a line to stderr in one piece, so that the ranks' output cannot split it. Unlike
/// fmt::print it does not throw: a closed stderr must not keep the launcher from cleaning up.
template <class... Args>
void report(fmt::format_string<Args...> format, Args&&... args) {
  const std::string text = fmt::format(format, std::forward<Args>(args)...);
  std::fputs(("warpline: " + text + "\n").c_str(), stderr);
}

}  // namespace warpline::tool
