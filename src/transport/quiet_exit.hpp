#pragma once

#include <string_view>

namespace wpl {

/// A link ends its report of a loss with these words if the peer has left no farewell, but is known
/// to have called _exit(0). That is how a forked worker of Python's ends when all is well.
inline constexpr std::string_view kQuietExitWords = ", with status 0";

}  // namespace wpl
