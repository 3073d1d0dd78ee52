#include "core/farewell.hpp"

#include "transport/quiet_exit.hpp"

namespace wpl {
namespace {

constexpr std::string_view kClosedWords = "closed the comm";
constexpr std::string_view kAbortedWords = "aborted the comm";
constexpr std::string_view kTroubleWords = " (with work unfinished or failed)";

/// Every link carries a farewell of this length whole.
constexpr std::size_t kWholeFarewellBytes = 256;

}  // namespace

FarewellBuffer farewell_of_closing(std::string_view reason) {
  FarewellBuffer farewell;
  fmt::format_to(std::back_inserter(farewell), "{}{}{}", kClosedWords, reason.empty() ? "" : ": ",
                 reason.substr(0, kWholeFarewellBytes));
  return farewell;
}

std::string farewell_of_abort(std::string_view reason, bool is_troubled) {
  const std::string farewell =
      fmt::format("{}{}{}", kAbortedWords, reason.empty() ? "" : ": ", reason);
  return is_troubled
             ? farewell.substr(0, kWholeFarewellBytes - kTroubleWords.size()).append(kTroubleWords)
             : farewell;
}

wpl_departure departure_of(int peer, const Error& loss) {
  const std::string subject = fmt::format("rank {} ", peer);
  const std::string_view text = loss.what();
  const std::string_view farewell = text.starts_with(subject) ? text.substr(subject.size()) : "";
  if (farewell.starts_with(kAbortedWords)) {
    return farewell.ends_with(kTroubleWords) ? WPL_DEPARTURE_ABORTED : WPL_DEPARTURE_ORDERLY;
  }
  if (farewell.starts_with(kClosedWords) || farewell == kFarewellAtExit ||
      farewell.ends_with(kQuietExitWords)) {
    return WPL_DEPARTURE_ORDERLY;
  }
  return farewell == kFarewellOfFailure ? WPL_DEPARTURE_ABORTED : WPL_DEPARTURE_DIED;
}

}  // namespace wpl
