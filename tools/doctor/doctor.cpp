#include "doctor/doctor.hpp"

#include <stdexcept>

#include "doctor/diagnosis.hpp"
#include "doctor/text.hpp"

namespace warpline::doctor {

int diagnose(const std::optional<std::string>& root, bool json) {
  if (root && (root->empty() || !(Files(*root).exists("sys/") || Files(*root).exists("proc/")))) {
    throw std::runtime_error("--sysroot takes a folder that holds sys or proc, not '" + *root +
                             "'");
  }
  const Examination found = examine(root);
  Findings findings;
  check_process(found, findings);
  check_gpus(found, findings);
  check_nics(found, findings);
  check_bus(found, findings);
  tool::print(json ? diagnosis_json(found, findings) : diagnosis_text(found, findings));
  return findings.count(Status::kProblem) != 0 ? 1 : 0;
}

}  // namespace warpline::doctor
