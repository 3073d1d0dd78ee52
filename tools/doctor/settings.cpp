#include <fmt/format.h>

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <warpline/warpline.hpp>

#include "doctor/doctor.hpp"
#include "doctor/text.hpp"

namespace warpline::doctor {
namespace {

/// Rises when a field goes or changes its meaning, and not when one is added.
constexpr int kSettingsVersion = 1;

std::string settings_json(const std::vector<Setting>& settings) {
  nlohmann::json document{{"format_version", kSettingsVersion}};
  for (const Setting& setting : settings) {
    document["settings"].push_back({{"name", std::string(setting.name)},
                                    {"value", std::string(setting.value)},
                                    {"default", setting.default_value},
                                    {"meaning", setting.meaning}});
  }
  return document.dump(1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

std::string settings_text(const std::vector<Setting>& settings) {
  std::string text;
  for (const Setting& setting : settings) {
    const bool is_default = std::string_view(setting.value) == setting.default_value;
    text += fmt::format("{} = {}{}\n", setting.name, tool::printable(setting.value),
                        is_default ? "" : fmt::format("  (default: {})", setting.default_value));
    text += tool::wrap("    ", setting.meaning);
  }
  return text;
}

}  // namespace

int list_settings(bool json) {
  const Context context;
  const std::vector<Setting> settings = context.settings();
  if (const char* log = std::getenv("WARPLINE_LOG"); log == nullptr || *log == '\0') {
    const Context that_reports_misspellings("log = warn");
  }
  tool::print(json ? settings_json(settings) : settings_text(settings));
  return 0;
}

}  // namespace warpline::doctor
