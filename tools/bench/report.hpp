// The page of `warpline bench --report`. All of these throw std::runtime_error, naming the cause.
#pragma once

#include <string>

namespace warpline::bench {

/// `lines` are those of `--json`. A row may name its "contender" and the "placement" of its cores,
/// and an object with a "note" is a line of text for the page.
void write_report(const std::string& file, const std::string& lines);

/// Notes on this machine, and on the settings that are not at their defaults.
std::string describe_this_run();

std::string read_rows(const std::string& file);

/// So that a report which cannot be written fails before the measuring.
void require_writable(const std::string& file);

}  // namespace warpline::bench
