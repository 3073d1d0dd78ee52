// `warpline preload`, which runs a program on one of Warpline's stand-ins for another library.
#pragma once

#include <span>
#include <string>

namespace warpline::tool {

/// Replaces this process by `command`. Throws if `library` is unknown or was not built, and returns
/// a shell's exit status if the command cannot be run.
[[nodiscard]] int preload(const std::string& library, std::span<char*> command);

}  // namespace warpline::tool
