// Curves on logarithmic axes, in SVG, and their figures as a table.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace warpline::bench {

struct Point {
  double value = 0;  ///< Finite. Only those above 0 are drawn.
  std::string path;
};

struct Curve {
  std::string name;
  std::size_t style = 0;                ///< 0 stands out.
  std::map<std::size_t, Point> points;  ///< By size.
};

struct Chart {
  std::string unit;
  const char* counted = nullptr;  ///< What the sizes count, if not bytes.
  std::vector<Curve> curves;
};

/// The rules for what chart_html makes.
extern const char* const kChartStyle;

std::string chart_html(const Chart& chart);

/// So that it shows as it is, in an element or in a quoted attribute.
std::string escaped(std::string_view text);

}  // namespace warpline::bench
