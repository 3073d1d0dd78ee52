// Asking which path a transfer takes, what each has carried, and what the settings are.
#include "queries.hpp"

#include "module.hpp"

namespace binding {
namespace {

/// A text that the library has cut short may end within a character.
nb::object to_str(const char* text) { return nb::bytes(text).attr("decode")("utf-8", "replace"); }

/// `query` is called as wpl_settings_query is, until the list has stopped growing.
template <class Entry, class Query>
std::vector<Entry> list_all(Query query) {
  std::vector<Entry> entries;
  std::size_t count = 0;
  do {
    entries.resize(count);
    check(query(entries.data(), entries.size(), &count));
  } while (count > entries.size());
  entries.resize(count);
  return entries;
}

nb::list counters(Comm& comm) {
  const auto query = [&](auto... list) {
    return comm.call([&] { return wpl_counters_query(comm.handle(), list...); });
  };
  nb::list all;
  for (const wpl_counter& each : list_all<wpl_counter>(query)) {
    all.append(call_package("warpline._queries", "Counter", each.peer, each.path, each.sends,
                            each.sent_bytes, each.receives, each.received_bytes));
  }
  return all;
}

nb::dict settings() {
  const auto query = [](auto... list) {
    return without_gil([&] { return wpl_settings_query(nullptr, list...); });
  };
  nb::dict values;
  for (const wpl_setting& each : list_all<wpl_setting>(query)) {
    values[to_str(each.name)] = to_str(each.value);
  }
  return values;
}

nb::object query_path(Comm& comm, const BufferArg& buf, const IntArg& dest,
                      const TextArg& receiver) {
  wpl_path_info info{.struct_bytes = sizeof info,
                     .receiver = to_choice(receiver, "receiver", {"alike", "host", "gpu"})};
  const int peer = to_int(dest, "dest");
  Buffer buffer;
  buffer.acquire(buf, "buf", Access::kRead);
  check(comm.call([&] {
    return wpl_path_query(comm.handle(), buffer.data(), buffer.bytes(), peer, nullptr, &info);
  }));
  return to_python(info);
}

}  // namespace

nb::object to_python(const wpl_path_info& info) {
  return call_package("warpline._queries", "PathInfo", info.path, info.is_fallback != 0,
                      to_str(info.rejected), to_str(info.assumed));
}

void bind_queries(nb::module_& module, CommClass& comm) {
  module.def("_setting_texts", settings);
  comm.def("query_path", query_path, "buf"_a, "dest"_a, nb::kw_only(), "receiver"_a = "alike",
           "Returns the PathInfo of a send of `buf`, and sends nothing. The receiver's buffer is "
           "in the same kind of memory, unless `receiver` is 'host' or 'gpu'.")
      .def("counters", counters,
           "Returns a Counter for each peer and path that has carried anything. What the GPU "
           "moves without the CPU is not counted.");
}

}  // namespace binding
