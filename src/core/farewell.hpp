// A farewell is the text with which a rank closes its links. It completes the sentence "rank 3 ..."
// in each peer's error, and is all that a link says of how a peer has gone. So its fixed words are
// a part of the protocol, and only this module writes and reads them.
#pragma once

#include <string>
#include <string_view>

#include "base/error.hpp"

namespace wpl {

inline constexpr std::string_view kFarewellAtExit = "exited without closing the comm";
inline constexpr std::string_view kFarewellOfFailure = "failed, and aborted the comm";

/// It has room for any farewell without the heap, which may have run out when a comm closes.
using FarewellBuffer = fmt::basic_memory_buffer<char, 512>;

[[nodiscard]] FarewellBuffer farewell_of_closing(std::string_view reason);

/// `is_troubled` says that the rank has unfinished operations, or knows of a failure.
[[nodiscard]] std::string farewell_of_abort(std::string_view reason, bool is_troubled);

/// Returns how a peer has gone, given the error with which its link has reported the loss.
[[nodiscard]] wpl_departure departure_of(int peer, const Error& loss);

}  // namespace wpl
