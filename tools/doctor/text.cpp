#include "doctor/text.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

namespace warpline::tool {

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  for (std::size_t start = 0; (start = text.find_first_not_of(separators, start)) != text.npos;) {
    const std::size_t end = std::min(text.find_first_of(separators, start), text.size());
    parts.emplace_back(text.substr(start, end - start));
    start = end;
  }
  return parts;
}

std::string printable(std::string text) {
  std::replace_if(
      text.begin(), text.end(), [](unsigned char c) { return c < ' ' || c == '\x7f'; }, '?');
  return text;
}

std::string wrap(std::string_view lead, std::string_view text) {
  constexpr std::size_t kColumns = 100;
  std::string lines;
  std::string line(lead);
  for (const std::string& word : split(text, " \n")) {
    if (line.size() > lead.size() && line.size() + 1 + word.size() > kColumns) {
      lines += line + "\n";
      line.assign(lead.size(), ' ');
    }
    line += (line.size() > lead.size() ? " " : "") + printable(word);
  }
  return line.size() > lead.size() ? lines + line + "\n" : lines;
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write the results");
  }
}

}  // namespace warpline::tool
