// The doctor's answer, for people and for programs.
#pragma once

#include <string>

#include "doctor/findings.hpp"

namespace warpline::doctor {

std::string diagnosis_text(const Examination& found, const Findings& findings);
std::string diagnosis_json(const Examination& found, const Findings& findings);

}  // namespace warpline::doctor
