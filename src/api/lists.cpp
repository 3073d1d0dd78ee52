// The queries of settings and counters.
#include "api/boundary.hpp"

namespace wpl {
namespace {

static_assert(sizeof(wpl_counter) == 64 && sizeof(wpl_setting) == 352, "they come in arrays");

template <class Entry>
void hand_over(const std::vector<Entry>& list, std::span<Entry> room, std::size_t& count) {
  std::copy_n(list.begin(), std::min(list.size(), room.size()), room.begin());
  count = list.size();
}

std::vector<wpl_setting> list_settings(const Settings& settings) {
  std::vector<wpl_setting> list(setting_table().size());
  for (std::size_t i = 0; i < list.size(); ++i) {
    const Setting& setting = setting_table()[i];
    setting.variable().copy(list[i].name, sizeof list[i].name - 1);
    settings.texts[i].copy(list[i].value, sizeof list[i].value - 1);
    list[i].default_value = setting.default_value.data();
    list[i].meaning = setting.meaning.data();
  }
  return list;
}

}  // namespace
}  // namespace wpl

using namespace wpl;

wpl_status wpl_settings_query(wpl_context* context, wpl_setting* settings, size_t capacity,
                              size_t* count) {
  return guarded("query the settings", [&] {
    const std::span room = checked_span(settings, capacity, "settings");
    hand_over(list_settings(shared(context)->settings()), room, required(count, "count"));
  });
}

wpl_status wpl_setting_time(wpl_context* context, const char* name, int64_t* time_us) {
  return guarded("query a setting", [&] {
    const std::string_view wanted = &required(name, "name");
    const std::span table = setting_table();
    const auto found = std::ranges::find(table, wanted, &Setting::variable);
    if (found == table.end() || found->time == nullptr) {
      throw Error(WPL_ERR_INVALID, "{} is not a setting whose value is a time", wanted);
    }
    const Duration time = shared(context)->settings().*found->time;
    required(time_us, "time_us") = time < kForever ? time.count() : WPL_FOREVER;
  });
}

wpl_status wpl_counters_query(wpl_comm* comm, wpl_counter* counters, size_t capacity,
                              size_t* count) {
  return guarded("query the counters", [&] {
    Comm& owner = required(unwrap(comm), "comm");
    const std::span room = checked_span(counters, capacity, "counters");
    const Comm::QuietLock comm_lock(owner);
    hand_over(owner.counters(), room, required(count, "count"));
  });
}
