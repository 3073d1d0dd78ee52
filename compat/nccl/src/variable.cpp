#include "variable.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

namespace warpline::nccl {
namespace {

std::string trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return std::string(text.substr(0, text.find_last_not_of(kSpaces) + 1));
}

using FileValues = std::map<std::string, std::string>;

/// It has no destructor, since programs make calls in the destructors of static objects.
struct VariableFiles {
  std::mutex mutex;
  const FileValues* values = nullptr;  ///< It is null until the files have been read.
};
constinit VariableFiles variable_files;

/// The file has lines of NAME=VALUE, and a name's first value stands. A comment begins with #, and
/// so matches no name.
void read_file(const std::string& path, FileValues& values) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (const std::size_t equals = line.find('='); equals != std::string::npos) {
      values.emplace(trimmed(line.substr(0, equals)), trimmed(line.substr(equals + 1)));
    }
  }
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
  const std::lock_guard lock(variable_files.mutex);
  if (variable_files.values == nullptr) {
    auto values = std::make_unique<FileValues>();
    read_file(users_file(), *values);
    read_file("/etc/nccl.conf", *values);
    variable_files.values = values.release();
  }
  const auto found = variable_files.values->find(name);
  return found != variable_files.values->end() ? found->second : "";
}

void forget_variable_files() noexcept {
  const std::lock_guard lock(variable_files.mutex);
  delete std::exchange(variable_files.values, nullptr);
}

}  // namespace warpline::nccl
