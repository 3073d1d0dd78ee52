#include "api/boundary.hpp"

#include <algorithm>
#include <array>

#include "bootstrap/launcher_report.hpp"
#include "core/progress/await.hpp"

namespace wpl {
namespace {

/// A plain array, so that reporting needs no memory and works while a thread is ending.
thread_local std::array<char, 1024> last_error{};

void copy_text(std::string_view text, std::span<char> to) {
  to[text.copy(to.data(), to.size() - 1)] = '\0';
}

}  // namespace

wpl_status report(std::string_view operation, const Error& error) noexcept {
  *fmt::format_to_n(last_error.data(), last_error.size() - 1, "{}: {}", operation, error.what())
       .out = '\0';
  report_loss_to_launcher(error);
  return error.status();
}

wpl_status report(Verb verb, int peer, std::uint64_t tag, const Error& error) noexcept {
  try {
    return report(name_operation(verb, peer, tag), error);
  } catch (...) {
    return report("operation", error);
  }
}

std::shared_ptr<Context> shared(wpl_context* context) {
  if (context == nullptr) {
    return Context::shared_default();
  }
  // A forked child lacks the threads that its parent had started, so it gets a context of its own.
  // The parent's copy can only be leaked.
  if (const pid_t process = ::getpid(); context->process != process) {
    const std::lock_guard lock(context->mutex);
    if (context->process != process && context->shared->watchdog().has_started()) {
      auto own = std::make_shared<Context>(context->shared->settings());
      std::construct_at(&context->shared, std::move(own));
    }
    context->process = process;
  }
  return context->shared;
}

void fill_path_info(const PathQuery& answer, wpl_path_info& info) {
  info.is_fallback = answer.is_fallback;
  info.path = answer.path;
  copy_text(answer.rejected.text(), info.rejected);
  copy_text(answer.assumed, info.assumed);
}

Duration checked_timeout(std::int64_t timeout_us) {
  if (timeout_us == WPL_NO_WAIT) {
    throw Error(WPL_ERR_INVALID, "this call does not take the timeout WPL_NO_WAIT");
  }
  if (timeout_us < WPL_DEFAULT_TIMEOUT) {
    throw Error(WPL_ERR_INVALID, "the timeout is {} us; for none, use WPL_FOREVER", timeout_us);
  }
  return std::min(Duration(timeout_us), kForever);
}

Duration timeout_without_queue(const wpl_collective& given) {
  if (given.queue != nullptr) {
    throw Error(WPL_ERR_INVALID, "only wpl_collective_start takes a `queue`");
  }
  return given.timeout_us == 0 ? Duration(WPL_DEFAULT_TIMEOUT) : checked_timeout(given.timeout_us);
}

void drive_if_watched(Comm& comm, const Queue* queue) {
  if (queue != nullptr && queue->is_watched()) {
    drive_in_background(comm);
  }
}

void check_struct_bytes(const void* options, std::size_t given, std::size_t known) {
  constexpr std::size_t kMostStructBytes = 4096;
  if (given < known || given > kMostStructBytes) {
    throw Error(WPL_ERR_INVALID, "the options' struct_bytes is {}; set it to their sizeof, {}",
                given, known);
  }
  const auto* bytes = static_cast<const unsigned char*>(options);
  if (std::any_of(bytes + known, bytes + given, [](unsigned char byte) { return byte != 0; })) {
    throw Error(
        WPL_ERR_UNSUPPORTED,
        "the options use a field that Warpline {} does not have (struct_bytes is {}, not {})",
        wpl_version(), given, known);
  }
}

wpl_op_options checked_op_options(const wpl_op_options* options) {
  const wpl_op_options checked = checked_options(options);
  check_enum(checked.protocol, WPL_PROTOCOL_DIRECT, "protocol");
  check_enum(checked.memory, WPL_MEMORY_HOST, "memory kind");
  return checked;
}

}  // namespace wpl

const char* wpl_last_error(void) { return wpl::last_error.data(); }

const char* wpl_version(void) {
#define WPL_DOTTED(major, minor, patch) #major "." #minor "." #patch
#define WPL_VERSION_TEXT(major, minor, patch) WPL_DOTTED(major, minor, patch)
  return WPL_VERSION_TEXT(WPL_VERSION_MAJOR, WPL_VERSION_MINOR, WPL_VERSION_PATCH);
}

const char* wpl_status_name(wpl_status status) {
  static constexpr std::array kNames{
      "pending",      "ok",           "invalid argument", "truncated",   "timeout",
      "cancelled",    "peer lost",    "aborted",          "unsupported", "out of resources",
      "system error", "device error", "protocol error",   "out of step"};
  static_assert(kNames.size() == WPL_PENDING - WPL_ERR_OUT_OF_STEP + 1);
  const bool known = status <= WPL_PENDING && status >= WPL_ERR_OUT_OF_STEP;
  return known ? kNames[static_cast<std::size_t>(WPL_PENDING - status)] : "unknown status";
}
