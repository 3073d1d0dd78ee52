// The text of a relayed id, which is short enough for the fixed-size ids of other interfaces.
#pragma once

#include <string>
#include <string_view>

#include "bootstrap/bootstrap.hpp"

namespace wpl {

[[nodiscard]] bool is_relayed_id(std::string_view text) noexcept;

/// Writes the password, and as many of the endpoints as fit WPL_RELAYED_ID_BYTES: all the IPv4
/// ones, or four of IPv6. There must be at least one, and they must have one port.
[[nodiscard]] std::string relayed_id_text(const CommId& relay);

/// Reads that text. The result has no name.
[[nodiscard]] CommId parse_relayed_id(std::string_view text);

}  // namespace wpl
