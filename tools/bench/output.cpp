#include "bench/output.hpp"

#include <fmt/format.h>

#include <cerrno>
#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <optional>
#include <system_error>

#include "bench/quantities.hpp"

namespace warpline::bench {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kColumns = "{:>12}  {:<20} {:>12} {:>12} {:>12} {:>9} {:>9} {:>6}\n";
constexpr std::string_view kStartupColumns = "{:<15} {:>10} {:>10} {:>14}\n";

std::string_view meaning_of(Test test) {
  switch (test) {
    case Test::kLatency:
    case Test::kPutLatency:
      return "half a round trip";
    case Test::kBandwidth:
      return "time for each message of a window";
    case Test::kPut:
    case Test::kGet:
      return "time for each operation before a flush";
    case Test::kPaged:
      return "time for each scattered page of one get";
    case Test::kMatch:
      return "time for each match";
    case Test::kHalo:
      return "time for each step of 26 messages each way";
    case Test::kStartup:
      return "launch to first message";
    default:
      return "time for each collective";
  }
}

std::string_view size_heading(Test test) {
  return test == Test::kMatch ? "depth" : test == Test::kHalo ? "cells" : "size";
}

/// Six digits, which is more than any measurement here holds.
double rounded(double value) { return std::stod(fmt::format("{:.6g}", value)); }

Json rounded_or_null(std::optional<double> value) {
  return value ? Json(rounded(*value)) : Json(nullptr);
}

std::string probe_text(const Row& row) {
  if (!row.probe_before_ns || !row.probe_after_ns) {
    return "-";
  }
  return fmt::format("{:.0f}/{:.0f}", *row.probe_before_ns, *row.probe_after_ns);
}

std::string cpu_text(const Row& row) {
  return row.cpu_share ? fmt::format("{:.0f}", *row.cpu_share * 100) : "-";
}

/// Empty for tagged messages that the host starts, with nothing between them.
std::string starter_text(const Settings& settings) {
  std::string text = settings.channel ? ", channels" : "";
  if (settings.starter != Starter::kHost) {
    text += fmt::format(", from a {}", name_of(settings.starter));
  }
  if (settings.starter == Starter::kGraph) {
    text += fmt::format(" of {}", settings.graph_steps);
  }
  if (settings.compute_s) {
    text += fmt::format(", computing for {:g} us", *settings.compute_s * 1e6);
  }
  return text;
}

}  // namespace

void Output::print(const Row& row) {
  std::string text = settings_.json ? json_line(row) : table_line(row);
  if (!settings_.json && !has_heading_) {
    text.insert(0, heading());
    has_heading_ = true;
  }
  if (settings_.kept_rows != nullptr) {
    *settings_.kept_rows += json_line(row);
  }
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write the results");
  }
}

double Output::messages_per_s(const Row& row) const {
  const int at_once = is_collective(settings_.plan.test) ? 1 : ranks_ / 2;
  return at_once * 1e6 / row.median_us;
}

double Output::bytes_per_s(const Row& row) const {
  const Test test = settings_.plan.test;
  const std::size_t bytes = test == Test::kMatch  ? kMatchBytes
                            : test == Test::kHalo ? halo_bytes(row.size)
                                                  : row.size;
  return static_cast<double>(bytes) * messages_per_s(row);
}

std::string Output::json_line(const Row& row) const {
  const Plan& plan = settings_.plan;
  Json object{{"format_version", kFormatVersion},
              {"test", name_of(plan.test)},
              {"bytes", row.size},
              {"path", row.path},
              {"median_us", rounded(row.median_us)},
              {"p99_us", rounded(row.p99_us)},
              {"messages_per_s", rounded(messages_per_s(row))},
              {"bytes_per_s", rounded(bytes_per_s(row))},
              {"memory", settings_.cuda ? "cuda" : "host"},
              {"payload", name_of(plan.handling)},
              {"protocol", protocol_name(settings_.protocol)},
              {"from", name_of(settings_.starter)},
              {"channel", settings_.channel},
              {"ranks", ranks_},
              {"window", row.window},
              {"batches", row.batches},
              {"probe_before_ns", rounded_or_null(row.probe_before_ns)},
              {"probe_after_ns", rounded_or_null(row.probe_after_ns)},
              {"cpu_share", rounded_or_null(row.cpu_share)}};
  if (settings_.compute_s) {
    object["compute_s"] = rounded(*settings_.compute_s);
  }
  if (settings_.starter == Starter::kGraph) {
    object["steps"] = settings_.graph_steps;
  }
  if (plan.quiet_s > 0) {
    object["quiet_s"] = plan.quiet_s;
  }
  if (plan.test == Test::kMatch) {
    object["depth"] = row.size;
  }
  if (plan.test == Test::kStartup) {
    object["resident_bytes"] = row.resident_bytes;
  }
  return object.dump() + "\n";
}

std::string Output::heading() const {
  const Plan& plan = settings_.plan;
  std::string text =
      fmt::format("{}: {}; {} ranks", name_of(plan.test), meaning_of(plan.test), ranks_);
  if (ranks_ > 2 && !is_collective(plan.test)) {
    text += fmt::format(" ({} at once{})", ranks_ / 2 > 1 ? "all pairs" : "one pair",
                        ranks_ % 2 != 0 ? ", the last rank idle" : "");
  }
  if (plan.test == Test::kStartup) {
    return text + "\n" +
           fmt::format(kStartupColumns, "path", "median ms", "p99 ms", "resident MiB");
  }
  text += starter_text(settings_);
  if (plan.quiet_s > 0) {
    text += fmt::format(", after {:g} ms of quiet", plan.quiet_s * 1e3);
  }
  text +=
      fmt::format(", {} memory, {}\n", settings_.cuda ? "CUDA" : "host", name_of(plan.handling));
  return text + fmt::format(kColumns, size_heading(plan.test), "path", "median us", "p99 us",
                            "messages/s", "GB/s", "probe ns", "CPU %");
}

std::string Output::table_line(const Row& row) const {
  const auto fixed = [](double value, int places) { return fmt::format("{:.{}f}", value, places); };
  const Test test = settings_.plan.test;
  if (test == Test::kStartup) {
    return fmt::format(kStartupColumns, row.path, fixed(row.median_us / 1e3, 2),
                       fixed(row.p99_us / 1e3, 2),
                       fixed(static_cast<double>(row.resident_bytes) / kMiB, 1));
  }
  const double rate = messages_per_s(row);
  return fmt::format(kColumns, has_counts(test) ? fmt::to_string(row.size) : format_bytes(row.size),
                     row.path, fixed(row.median_us, 3), fixed(row.p99_us, 3),
                     fixed(rate, rate < 100 ? 2 : 0), fixed(bytes_per_s(row) / 1e9, 3),
                     probe_text(row), cpu_text(row));
}

Row read_startup_row(std::string_view json_line) {
  const Json object = Json::parse(json_line);
  Row row;
  object.at("bytes").get_to(row.size);
  object.at("path").get_to(row.path);
  object.at("median_us").get_to(row.median_us);
  object.at("resident_bytes").get_to(row.resident_bytes);
  return row;
}

}  // namespace warpline::bench
