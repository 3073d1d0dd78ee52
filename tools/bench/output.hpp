// Prints the rows of `warpline bench`, as a table or as lines of JSON.
#pragma once

#include <string>
#include <string_view>

#include "bench/settings.hpp"
#include "bench/work/plan.hpp"

namespace warpline::bench {

/// Rises when a field goes or changes its meaning, and not when one is added.
inline constexpr int kFormatVersion = 1;

class Output {
 public:
  Output(const Settings& settings, int ranks) : settings_(settings), ranks_(ranks) {}

  /// Writes the row to stdout at once, and a table's heading before its first row. Throws if
  /// stdout takes no more.
  void print(const Row& row);

 private:
  [[nodiscard]] double messages_per_s(const Row& row) const;
  [[nodiscard]] double bytes_per_s(const Row& row) const;
  [[nodiscard]] std::string json_line(const Row& row) const;
  [[nodiscard]] std::string heading() const;
  [[nodiscard]] std::string table_line(const Row& row) const;

  const Settings& settings_;
  int ranks_;
  bool has_heading_ = false;
};

/// Reads back the path, median and resident memory of a startup row that was printed as JSON.
Row read_startup_row(std::string_view json_line);

}  // namespace warpline::bench
