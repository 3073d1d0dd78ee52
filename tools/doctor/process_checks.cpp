#include <fmt/format.h>
#include <linux/capability.h>

#include "bench/quantities.hpp"
#include "doctor/findings.hpp"
#include "doctor/text.hpp"
#include "selftest/selftest.hpp"
#include "selftest/transfers.hpp"

namespace warpline::doctor {
namespace {

void check_settings(const Examination& found, Findings& findings) {
  constexpr const char* kFix =
      "Correct or unset the variable. `warpline settings` then lists them all.";
  if (!found.misspellings.failure.empty()) {
    findings.add({"settings", Status::kProblem, found.misspellings.failure,
                  "No program that uses Warpline can start, and the doctor tried no driver.",
                  kFix});
  } else if (found.misspellings.value && found.misspellings.value->empty()) {
    findings.add({"settings", Status::kOk, "every WARPLINE_ variable is understood"});
  }
  for (const std::string& warning : found.misspellings.value.value_or(std::vector<std::string>())) {
    findings.add({"settings", Status::kWarning, warning, "The variable has no effect.", kFix});
  }
}

/// For a list such as "0-3,8".
Number count_listed(const Text& list) {
  std::uint64_t count = 0;
  for (const std::string& range : tool::split(list.value_or(""), ",")) {
    const Number first = to_number(range);
    const Number last = to_number(range.substr(range.find('-') + 1));
    if (!first || last < first) {
      return std::nullopt;
    }
    count += *last - *first + 1;
  }
  return count != 0 ? Number(count) : std::nullopt;
}

/// The least that this control group, of version 2, and those above it allow, in processors.
std::optional<double> processor_quota(const Files& files) {
  std::vector<std::string> groups =
      tool::split(files.line("proc/self/cgroup", "0::").value_or(""), "/");
  groups.insert(groups.begin(), "sys/fs/cgroup");
  std::optional<double> least;
  for (; !groups.empty(); groups.pop_back()) {
    const std::string limit = files.line(tool::join(groups, "/") + "/cpu.max").value_or("");
    const Number allowed_us = to_number(limit);
    const Number period_us = to_number(limit.substr(limit.find(' ') + 1));
    if (allowed_us && period_us > 0U) {
      const double quota = static_cast<double>(*allowed_us) / static_cast<double>(*period_us);
      least = std::min(least.value_or(quota), quota);
    }
  }
  return least;
}

Finding judge_processors(const Files& files) {
  const Number count = count_listed(files.line("proc/self/status", "Cpus_allowed_list:"));
  const std::optional<double> quota = processor_quota(files);
  if (!count) {
    return {"processors", Status::kUnknown, "/proc/self/status does not list them"};
  }
  if (quota && *quota < static_cast<double>(*count)) {
    return {"processors", Status::kWarning,
            fmt::format("{} may be used, but the control group allows the time of {:g}", *count,
                        *quota),
            "Ranks that poll use up the quota, and are then all stopped until its next period.",
            "Run no more ranks than the quota, or raise it, or set WARPLINE_SPIN=off."};
  }
  if (*count == 1) {
    return {"processors", Status::kWarning, "only one may be used",
            "Ranks that are started from here take turns, so each message waits for the scheduler.",
            "Ask for a core for each rank: see taskset, or the scheduler's options."};
  }
  return {"processors", Status::kOk, fmt::format("{} may be used", *count)};
}

/// The kernel asks for it in the first user namespace, so a rootless container's does not count.
bool may_lock_any_memory(const Files& files) {
  const Number held = to_number(files.line("proc/self/status", "CapEff:"), 16);
  return (held.value_or(0) >> CAP_IPC_LOCK & 1) != 0 &&
         files.line("proc/self/uid_map") == "0 0 4294967295";
}

Finding judge_locked_memory(const Examination& found) {
  constexpr std::uint64_t kAmpleBytes = std::uint64_t{1} << 30;
  const Text limit = found.files.line("proc/self/limits", "Max locked memory");
  const Number bytes = to_number(limit);
  if (limit && limit->starts_with("unlimited")) {
    return {"locked_memory", Status::kOk, "there is no limit"};
  }
  if (may_lock_any_memory(found.files)) {
    return {"locked_memory", Status::kOk, "CAP_IPC_LOCK lifts the limit"};
  }
  if (!bytes) {
    return {"locked_memory", Status::kUnknown, "/proc/self/limits does not give the limit"};
  }
  const std::string summary = "the limit is " + bench::format_bytes(*bytes);
  if (found.devices.nics.empty() || *bytes >= kAmpleBytes) {
    return {"locked_memory", Status::kOk, summary + ", which only RDMA is bound by"};
  }
  return {
      "locked_memory", Status::kWarning, summary,
      "Beyond it, regions cannot be made and long RDMA messages are copied. Below about 300 KiB "
      "the network is TCP.",
      "Run `ulimit -l unlimited`, after allowing it in /etc/security/limits.conf, or start the "
      "container with --ulimit memlock=-1."};
}

/// Empty unless ranks of one machine tried it.
std::optional<bool> could_read_peer(const Examination& found) {
  for (const selftest::Result& result :
       found.transfers.value.value_or(std::vector<selftest::Result>())) {
    if (result.setup == selftest::kDefaultSetup && result.transfer == selftest::kDirectMessage) {
      if (result.note.find("process_vm_readv") != std::string::npos) {
        return false;
      }
      return result.paths.contains("shm/direct") ? std::optional(true) : std::nullopt;
    }
  }
  return std::nullopt;
}

Finding judge_ptrace(const Examination& found) {
  constexpr const char* kCost =
      "Long host messages cannot be read with process_vm_readv, so they move only while the sender "
      "is inside the library.";
  constexpr const char* kScopeFile = "proc/sys/kernel/yama/ptrace_scope";
  constexpr const char* kLower = "Run `sysctl kernel.yama.ptrace_scope=0` as root.";
  const Number scope = to_number(found.files.line(kScopeFile));
  const std::optional<bool> worked = could_read_peer(found);
  if (scope >= 2U && worked != true) {
    return {
        "ptrace", Status::kWarning, fmt::format("Yama's ptrace_scope is {}", *scope), kCost,
        scope == 2U ? kLower : "Set kernel.yama.ptrace_scope to 0 in /etc/sysctl.d, and reboot."};
  }
  if (worked == false) {
    return {
        "ptrace", Status::kWarning, "one rank was not allowed to read another's memory", kCost,
        "Allow process_vm_readv in the container's seccomp profile, or add --cap-add SYS_PTRACE."};
  }
  if (scope == 1U) {
    return {"ptrace", Status::kNote,
            "Yama's ptrace_scope is 1, which hinders ranks that `warpline run` did not start",
            kCost, kLower};
  }
  if (worked == true) {
    return {"ptrace", Status::kOk, "one rank has read another's memory"};
  }
  if (scope || (found.files.exists("proc/sys/kernel") && !found.files.exists(kScopeFile))) {
    return {"ptrace", Status::kOk, "Yama does not keep ranks from reading each other's memory"};
  }
  return {"ptrace", Status::kUnknown, "kernel.yama.ptrace_scope cannot be read"};
}

void check_transfers(const Examination& found, Findings& findings) {
  constexpr const char* kCost = "A program's transfers of that kind fail too.";
  constexpr const char* kFix = "`WARPLINE_LOG=info warpline selftest` shows more.";
  bool has_failure = false;
  for (const selftest::Result& result :
       found.transfers.value.value_or(std::vector<selftest::Result>())) {
    if (result.verdict == selftest::Verdict::kFailed) {
      has_failure = true;
      findings.add({"transfers", Status::kProblem, result.note, kCost, kFix},
                   fmt::format("{} ({})", result.transfer, result.setup));
    }
  }
  if (!has_failure && !found.transfers.failure.empty()) {
    findings.add({"transfers", Status::kProblem,
                  "a job of two ranks failed: " + found.transfers.failure, kCost, kFix});
  } else if (!has_failure && found.transfers.value) {
    findings.add({"transfers", Status::kOk, "those between two ranks arrived intact"});
  }
}

}  // namespace

void check_process(const Examination& found, Findings& findings) {
  check_settings(found, findings);
  findings.add(judge_processors(found.files));
  findings.add(judge_locked_memory(found));
  findings.add(judge_ptrace(found));
  check_transfers(found, findings);
}

}  // namespace warpline::doctor
