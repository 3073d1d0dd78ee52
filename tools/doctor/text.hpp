// Text for a terminal.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace warpline::tool {

/// The parts between any of `separators`, without the empty ones.
std::vector<std::string> split(std::string_view text, std::string_view separators);

template <class Texts>
std::string join(const Texts& texts, std::string_view separator = ", ") {
  std::string joined;
  for (const auto& text : texts) {
    joined.append(joined.empty() ? "" : separator).append(text);
  }
  return joined;
}

/// With a question mark for each control character.
std::string printable(std::string text);

/// Lines of at most 100 columns, unless a word is longer. The first begins with `lead`, and the
/// others with as many spaces. Empty if `text` is.
std::string wrap(std::string_view lead, std::string_view text);

/// Writes to stdout at once. Throws if it takes no more.
void print(std::string_view text);

}  // namespace warpline::tool
