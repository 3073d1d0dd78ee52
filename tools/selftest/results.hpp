// The outcomes of `warpline selftest`, as a table or as lines of JSON.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace warpline::selftest {

/// From best to worst. A job's is the worst of its ranks'.
enum class Verdict { kPassed, kSkipped, kFailed };

struct Result {
  std::string setup;
  std::string transfer;
  Verdict verdict = Verdict::kPassed;
  std::set<std::string> paths;
  std::string note;
};

/// The paths if it passed, and otherwise "skipped" or "FAILED".
std::string outcome_text(const Result& result);

std::string table_heading();
std::string table_line(const Result& result);

/// Which paths have been proved and which have not, and the counts.
std::string summary(const std::vector<Result>& results);

std::string json_line(const Result& result);

/// Reads that back. Empty if the line is something else.
std::optional<Result> read_result(std::string_view line);

}  // namespace warpline::selftest
