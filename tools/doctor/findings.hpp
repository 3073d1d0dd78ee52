// What the doctor makes of an examination.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "doctor/examination.hpp"

namespace warpline::doctor {

enum class Status {
  kOk,
  kNote,     ///< It matters only for some programs.
  kWarning,  ///< Transfers are slower than the hardware allows.
  kProblem,  ///< Something fails.
  kUnknown,
};

struct Finding {
  const char* check;
  Status status;
  std::string summary;
  std::string cost = {};
  std::string fix = {};
  std::vector<std::string> subjects = {};  ///< The devices that it is about.
};

class Findings {
 public:
  /// One that says the same of another subject is joined to the earlier one.
  void add(const Finding& finding, const std::string& subject = "") {
    auto same = std::find_if(all_.begin(), all_.end(), [&](const Finding& earlier) {
      return std::string_view(earlier.check) == finding.check && earlier.status == finding.status &&
             earlier.summary == finding.summary;
    });
    std::vector<std::string>& subjects =
        (same != all_.end() ? *same : all_.emplace_back(finding)).subjects;
    if (!subject.empty() && std::count(subjects.begin(), subjects.end(), subject) == 0) {
      subjects.push_back(subject);
    }
  }

  [[nodiscard]] const std::vector<Finding>& all() const { return all_; }

  [[nodiscard]] std::ptrdiff_t count(Status status) const {
    return std::count_if(all_.begin(), all_.end(),
                         [&](const Finding& finding) { return finding.status == status; });
  }

 private:
  std::vector<Finding> all_;
};

/// Settings, limits, the right to trace, and the trial transfers.
void check_process(const Examination& found, Findings& findings);

void check_gpus(const Examination& found, Findings& findings);
void check_nics(const Examination& found, Findings& findings);

/// What lies between GPUs and NICs: links, distances, the IOMMU and ACS.
void check_bus(const Examination& found, Findings& findings);

}  // namespace warpline::doctor
