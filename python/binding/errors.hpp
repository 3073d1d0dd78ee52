// Raising warpline.Error and its subclasses.
#pragma once

#include <warpline/warpline.h>

#include <string>

namespace binding {

[[noreturn]] void fail(wpl_status status, const std::string& text);

[[noreturn]] inline void refuse(const std::string& text) { fail(WPL_ERR_INVALID, text); }

/// For the status of this thread's latest call to the library.
inline void check(wpl_status status) {
  if (status < 0) [[unlikely]] {
    fail(status, wpl_last_error());
  }
}

}  // namespace binding
