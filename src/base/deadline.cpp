#include "base/deadline.hpp"

#include <fmt/format.h>

namespace wpl {

std::string format_duration(Duration duration) {
  const auto us = static_cast<double>(duration.count());
  if (us < 1e3) {
    return fmt::format("{:g} us", us);
  }
  return us < 1e6 ? fmt::format("{:g} ms", us / 1e3) : fmt::format("{:g} s", us / 1e6);
}

}  // namespace wpl
