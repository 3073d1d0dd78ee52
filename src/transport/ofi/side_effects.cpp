#include "transport/ofi/side_effects.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <list>
#include <string_view>

namespace wpl::ofi {
namespace {

/// Another thread of the application may install a handler of its own meanwhile.
bool is_a_providers(const struct sigaction& action) noexcept {
  Dl_info place{};
  if (::dladdr(reinterpret_cast<void*>(action.sa_handler), &place) == 0) {
    return false;
  }
  std::string_view file = place.dli_fname;
  file.remove_prefix(file.rfind('/') + 1);
  return file.starts_with("libfabric.") || file.starts_with("libpsm") ||
         file.starts_with("libinfinipath.") || file.ends_with("-fi.so");
}

}  // namespace

SignalKeeper::SignalKeeper() noexcept {
  for (int signal = 1; signal < kStandardSignals; ++signal) {
    ::sigaction(signal, nullptr, &before_[static_cast<std::size_t>(signal)]);
  }
}

SignalKeeper::~SignalKeeper() {
  for (int signal = 1; signal < kStandardSignals; ++signal) {
    const struct sigaction& before = before_[static_cast<std::size_t>(signal)];
    struct sigaction now {};
    if (::sigaction(signal, nullptr, &now) == 0 && now.sa_handler != before.sa_handler &&
        is_a_providers(now)) {
      ::sigaction(signal, &before, nullptr);
    }
  }
}

TemporaryDefaults::TemporaryDefaults(std::initializer_list<const char*> assignments) {
  for (const char* assignment : assignments) {
    add(assignment);
  }
}

// setenv may free the list under another thread's getenv. These lists are never freed.
void TemporaryDefaults::add(const char* assignment) {
  static auto& lists = *new std::list<std::vector<char*>>;
  const std::string_view text = assignment;
  std::string name(text.substr(0, text.find('=')));
  if (std::getenv(name.c_str()) != nullptr) {
    return;
  }
  names_.push_back(std::move(name));
  // The last list has room again if its default has been unset, and nothing has been set since.
  if (!lists.empty() && environ == lists.back().data() && lists.back().end()[-2] == nullptr) {
    std::atomic_ref(*std::ranges::find(lists.back(), nullptr)).store(const_cast<char*>(assignment));
    return;
  }
  std::vector<char*>& list = lists.emplace_back();
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    list.push_back(*entry);
  }
  list.insert(list.end(), {const_cast<char*>(assignment), nullptr});
  std::atomic_ref(environ).store(list.data());
}

// From the last, so that no other entry moves.
TemporaryDefaults::~TemporaryDefaults() {
  std::for_each(names_.rbegin(), names_.rend(),
                [](const std::string& name) { ::unsetenv(name.c_str()); });
}

}  // namespace wpl::ofi
