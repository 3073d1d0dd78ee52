#pragma once

#include <string>

namespace warpline::nccl {

/// Returns a variable's value without the spaces around it, which is empty if it is not set. As in
/// NCCL, one of its own that the environment lacks is looked for in NCCL_CONF_FILE, or without that
/// in ~/.nccl.conf, and then in /etc/nccl.conf. The files are read once.
[[nodiscard]] std::string variable(const char* name);

/// Has the next call of variable() read the files again.
void forget_variable_files() noexcept;

}  // namespace warpline::nccl
