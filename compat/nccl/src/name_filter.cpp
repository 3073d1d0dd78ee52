#include "name_filter.hpp"

#include <algorithm>

namespace warpline::nccl {
namespace {

constexpr std::string_view kEntrySeparators = ", \t\r\n";

bool take_mark(std::string_view& list, char mark) {
  list.remove_prefix(std::min(list.find_first_not_of(kEntrySeparators), list.size()));
  const bool has_mark = list.starts_with(mark);
  list.remove_prefix(has_mark ? 1 : 0);
  return has_mark;
}

std::vector<std::string_view> entries_of(std::string_view list) {
  std::vector<std::string_view> entries;
  while (!list.empty()) {
    const std::size_t end = std::min(list.find_first_of(kEntrySeparators), list.size());
    if (end != 0) {
      entries.push_back(list.substr(0, end));
    }
    list.remove_prefix(std::min(end + 1, list.size()));
  }
  return entries;
}

/// Returns a name's device and its port, which may be empty. NCCL allows more fields after those.
std::pair<std::string_view, std::string_view> device_and_port(std::string_view name) {
  const std::size_t colon = name.find(':');
  const std::string_view rest = colon != std::string_view::npos ? name.substr(colon + 1) : "";
  return {name.substr(0, colon), rest.substr(0, rest.find(':'))};
}

bool matches(std::string_view entry, std::string_view name, bool is_exact) {
  const auto [wanted_device, wanted_port] = device_and_port(entry);
  const auto [device, port] = device_and_port(name);
  return (is_exact ? device == wanted_device : device.starts_with(wanted_device)) &&
         (wanted_port.empty() || wanted_port == port);
}

}  // namespace

std::vector<std::string> filter_names(std::string_view list, std::span<const std::string> names) {
  const bool excludes = take_mark(list, '^');
  const bool is_exact = take_mark(list, '=');
  std::vector<std::string> listed;
  for (const std::string_view entry : entries_of(list)) {
    for (const std::string& name : names) {
      if (matches(entry, name, is_exact) && std::ranges::count(listed, name) == 0) {
        listed.push_back(name);
      }
    }
  }
  if (!excludes) {
    return listed;
  }
  std::vector<std::string> others(names.begin(), names.end());
  std::erase_if(others, [&](const auto& name) { return std::ranges::count(listed, name) != 0; });
  return others;
}

}  // namespace warpline::nccl
