// `warpline doctor` and `warpline settings`. Each returns the status to exit with, and throws
// std::runtime_error on bad input.
#pragma once

#include <optional>
#include <string>

namespace warpline::doctor {

int diagnose(const std::optional<std::string>& root, bool json);

int list_settings(bool json);

}  // namespace warpline::doctor
