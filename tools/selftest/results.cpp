#include "selftest/results.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "doctor/text.hpp"

namespace warpline::selftest {
namespace {

using Json = nlohmann::json;

/// Rises when a field goes or changes its meaning, and not when one is added.
constexpr int kResultsVersion = 1;

constexpr std::array<std::string_view, 3> kVerdicts{"passed", "skipped", "failed"};
constexpr std::size_t kNoteIndent = 14;

constexpr std::array kAllPaths{
    "shm/inline",   "shm/buffered",    "shm/direct",       "shm/mapped",   "shm/staged",
    "shm/gdrcopy",  "cuda_ipc/direct", "cuda_ipc/channel", "tcp/inline",   "tcp/buffered",
    "tcp/stream",   "tcp/staged",      "tcp/gdrcopy",      "verbs/inline", "verbs/buffered",
    "verbs/stream", "verbs/get",       "verbs/put",        "verbs/staged", "verbs/gdrcopy",
    "mlx5/channel", "ofi/inline",      "ofi/buffered",     "ofi/stream",   "ofi/get",
    "ofi/put",      "ofi/staged",      "ofi/gdrcopy"};

std::string table_columns(std::string_view setup, std::string_view transfer,
                          std::string_view outcome) {
  return fmt::format("{:<11} {:<29} {}\n", setup, transfer, outcome);
}

}  // namespace

std::string outcome_text(const Result& result) {
  if (result.verdict == Verdict::kPassed) {
    return tool::join(result.paths);
  }
  return result.verdict == Verdict::kSkipped ? "skipped" : "FAILED";
}

std::string table_heading() { return table_columns("setup", "transfer", "passed on"); }

std::string table_line(const Result& result) {
  return table_columns(result.setup, result.transfer, outcome_text(result)) +
         tool::wrap(std::string(kNoteIndent, ' '), result.note);
}

std::string summary(const std::vector<Result>& results) {
  std::array<int, kVerdicts.size()> counts{};
  std::set<std::string> proved;
  for (const Result& result : results) {
    ++counts.at(static_cast<std::size_t>(result.verdict));
    proved.insert(result.paths.begin(), result.paths.end());
  }
  std::vector<std::string> unreached;
  std::copy_if(kAllPaths.begin(), kAllPaths.end(), std::back_inserter(unreached),
               [&](const char* path) { return !proved.contains(path); });
  return "\n" + tool::wrap("Passed on:   ", tool::join(proved)) +
         tool::wrap("Not proved:  ", tool::join(unreached)) +
         fmt::format("{} passed, {} failed, {} skipped\n", counts[0], counts[2], counts[1]);
}

std::string json_line(const Result& result) {
  const Json object{{"format_version", kResultsVersion},
                    {"setup", result.setup},
                    {"transfer", result.transfer},
                    {"result", kVerdicts.at(static_cast<std::size_t>(result.verdict))},
                    {"paths", result.paths},
                    {"note", result.note}};
  return object.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::optional<Result> read_result(std::string_view line) {
  const Json object = Json::parse(std::string(line), nullptr, false);
  if (!object.contains("transfer")) {
    return std::nullopt;
  }
  const auto verdict =
      std::find(kVerdicts.begin(), kVerdicts.end(), object.at("result").get<std::string>());
  return Result{object.at("setup"), object.at("transfer"),
                static_cast<Verdict>(verdict - kVerdicts.begin()),
                object.at("paths").get<std::set<std::string>>(), object.at("note")};
}

}  // namespace warpline::selftest
