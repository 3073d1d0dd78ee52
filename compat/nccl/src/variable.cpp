#include "variable.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string_view>

namespace warpline::nccl {
namespace {

std::string trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return std::string(text.substr(0, text.find_last_not_of(kSpaces) + 1));
}

/// The file has lines of NAME=VALUE. A comment begins with #, and so matches no name.
std::optional<std::string> find_in_file(const std::string& path, std::string_view name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const std::size_t equals = line.find('=');
    if (equals != std::string::npos && trimmed(line.substr(0, equals)) == name) {
      return trimmed(line.substr(equals + 1));
    }
  }
  return std::nullopt;
}

std::string users_file() {
  const char* const named = std::getenv("NCCL_CONF_FILE");
  const char* const home = std::getenv("HOME");
  if (named != nullptr && *named != '\0') {
    return named;
  }
  return home != nullptr ? std::string(home) + "/.nccl.conf" : "";
}

}  // namespace

std::string variable(const char* name) {
  if (const char* const value = std::getenv(name)) {
    return trimmed(value);
  }
  if (!std::string_view(name).starts_with("NCCL_")) {
    return "";
  }
  const std::optional<std::string> own = find_in_file(users_file(), name);
  return own ? *own : find_in_file("/etc/nccl.conf", name).value_or("");
}

}  // namespace warpline::nccl
