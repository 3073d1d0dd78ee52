#pragma once

#include <fmt/format.h>
#include <warpline/warpline.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace wpl {

/// A status and the text that explains it. Thrown by set-up code and rare paths, and caught at the
/// C boundary or where a comm makes progress.
class Error : public std::runtime_error {
 public:
  // Inlined into a flattened function, the formatting would take a minute to compile.
  template <class... Args>
  [[gnu::noinline]] Error(wpl_status status, fmt::format_string<Args...> text, Args&&... args)
      : std::runtime_error(fmt::vformat(text, fmt::make_format_args(args...))), status_(status) {}

  [[nodiscard]] wpl_status status() const noexcept { return status_; }

 private:
  wpl_status status_;
};

/// Throws "cannot <action>: <errno's text>", with a remedy where errno suggests one.
[[noreturn]] void throw_errno(std::string_view action);

/// The exception being handled, as an Error.
[[nodiscard]] Error current_error() noexcept;

/// "48 B", "64 KiB", "1.5 MiB".
[[nodiscard]] std::string format_bytes(std::uint64_t bytes);

}  // namespace wpl
