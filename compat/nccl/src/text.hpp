#pragma once

#include <sstream>
#include <string>

namespace warpline::nccl {

/// Writes the parts one after another, as a stream does.
template <class... Parts>
[[nodiscard]] std::string concatenate(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

}  // namespace warpline::nccl
