#include "log.hpp"

#include <strings.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <optional>

#include "abi.hpp"
#include "text.hpp"
#include "variable.hpp"

namespace warpline::nccl {
namespace {

struct LogState {
  std::mutex mutex;
  std::optional<Level> level;  ///< It is empty until the variables have been read.
  std::FILE* file = nullptr;   ///< It is null for stdout.
  std::array<char, HOST_NAME_MAX + 1> host{};
};
constinit LogState log_state;

/// NCCL takes any other word for none, so a job that has one must still run.
Level parse_level(const std::string& word) noexcept {
  const auto is = [&](const char* name) { return ::strcasecmp(word.c_str(), name) == 0; };
  if (is("INFO") || is("ABORT") || is("TRACE")) {
    return Level::kInfo;
  }
  if (is("WARN")) {
    return Level::kWarn;
  }
  return is("VERSION") ? Level::kVersion : Level::kNone;
}

/// Puts the host's name in place of %h, and the process's number in place of %p.
std::string expand_path(std::string_view pattern) {
  std::string path;
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    const char next = pattern[i] == '%' && i + 1 < pattern.size() ? pattern[i + 1] : '\0';
    if (next == 'h') {
      path += log_state.host.data();
    } else if (next == 'p') {
      path += std::to_string(::getpid());
    } else {
      path += pattern[i];
    }
    i += next == 'h' || next == 'p' || next == '%' ? 1 : 0;
  }
  return path;
}

void open_log_file(const std::string& pattern) {
  const std::string path = expand_path(pattern);
  log_state.file = std::fopen(path.c_str(), "we");
  if (log_state.file == nullptr) {
    std::fprintf(stderr, "warpline: cannot write NCCL_DEBUG_FILE, %s: %s; logging to stdout\n",
                 path.c_str(), std::strerror(errno));
  }
}

/// The caller holds the mutex.
Level read_level_once() noexcept try {
  if (!log_state.level) {
    log_state.level = parse_level(variable("NCCL_DEBUG"));
    ::gethostname(log_state.host.data(), log_state.host.size() - 1);
    const std::string pattern = variable("NCCL_DEBUG_FILE");
    if (log_state.level > Level::kVersion && !pattern.empty()) {
      open_log_file(pattern);
    }
  }
  return *log_state.level;
} catch (const std::bad_alloc&) {
  return Level::kNone;
}

}  // namespace

Level log_level() noexcept {
  const std::lock_guard lock(log_state.mutex);
  return read_level_once();
}

void log(Level level, std::string_view text) noexcept {
  const std::lock_guard lock(log_state.mutex);
  if (level > read_level_once()) {
    return;
  }
  std::FILE* const file = log_state.file != nullptr ? log_state.file : stdout;
  const int length = static_cast<int>(text.size());
  if (level == Level::kVersion) {
    std::fprintf(file, "%.*s\n", length, text.data());
  } else {
    std::fprintf(file, "%s:%d:%d NCCL %s %.*s\n", log_state.host.data(), ::getpid(), ::gettid(),
                 level == Level::kWarn ? "WARN" : "INFO", length, text.data());
  }
  std::fflush(file);
}

void log_version() {
  static std::atomic<bool> has_logged{false};
  if (log_level() != Level::kNone && !has_logged.exchange(true)) {
    log(Level::kVersion,
        concatenate("NCCL version ", kVersionCode / 10000, '.', kVersionCode / 100 % 100, '.',
                    kVersionCode % 100, "+warpline", wpl_version()));
  }
}

void reset_log() noexcept {
  const std::lock_guard lock(log_state.mutex);
  log_state.level.reset();
  if (log_state.file != nullptr) {
    std::fclose(log_state.file);
    log_state.file = nullptr;
  }
}

}  // namespace warpline::nccl
