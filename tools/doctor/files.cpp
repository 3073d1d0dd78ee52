#include "doctor/files.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "doctor/text.hpp"
#include "run/descriptor.hpp"

namespace warpline::doctor {

Number to_number(const Text& text, int base) {
  const std::string digits =
      text ? text->substr(base == 16 && text->starts_with("0x") ? 2 : 0) : "";
  std::uint64_t value = 0;
  const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
  return parsed.ec == std::errc() ? Number(value) : std::nullopt;
}

bool Files::exists(const std::string& path) const {
  return ::access(whole(path).c_str(), F_OK) == 0;
}

Text Files::bytes(const std::string& path) const {
  constexpr std::size_t kMostBytes = 64 * 1024;
  struct stat status {};
  if (::stat(whole(path).c_str(), &status) != 0 || !S_ISREG(status.st_mode)) {
    return std::nullopt;
  }
  const tool::Descriptor file(::open(whole(path).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> part{};
  ssize_t got = 0;
  while (text.size() < kMostBytes && (got = ::read(file.get(), part.data(), part.size())) > 0) {
    text.append(part.data(), static_cast<std::size_t>(got));
  }
  return got < 0 ? std::nullopt : Text(text);
}

Text Files::line(const std::string& path, std::string_view key) const {
  for (const std::string& each : tool::split(bytes(path).value_or(""), "\n")) {
    if (each.starts_with(key)) {
      const std::string rest = tool::join(tool::split(each.substr(key.size()), " \t\r"), " ");
      return rest.empty() ? std::nullopt : Text(tool::printable(rest));
    }
  }
  return std::nullopt;
}

std::vector<std::string> Files::list(const std::string& path) const {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(whole(path), error);
       !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  std::sort(names.begin(), names.end(), [](const std::string& a, const std::string& b) {
    return ::strverscmp(a.c_str(), b.c_str()) < 0;
  });
  return names;
}

Text Files::link_name(const std::string& path) const {
  std::error_code error;
  const std::filesystem::path target = std::filesystem::read_symlink(whole(path), error);
  return error ? std::nullopt : Text(tool::printable(target.filename()));
}

std::string Files::resolved(const std::string& path) const {
  std::error_code error;
  return std::filesystem::canonical(whole(path), error);
}

}  // namespace warpline::doctor
