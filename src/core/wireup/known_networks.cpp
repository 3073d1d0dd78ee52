#include "core/wireup/known_networks.hpp"

#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace wpl {
namespace {

struct KnownNetworks {
  struct Entry {
    NetworkLabel label = 0;
    int ranks = 0;
  };

  [[nodiscard]] Entry& of(std::string_view fabric, std::string_view address) {
    return entries[{std::string(fabric), std::string(address)}];
  }

  std::mutex mutex;
  std::map<std::pair<std::string, std::string>, Entry> entries;
};

// It is never destroyed, since a thread may be making a comm while the process exits.
KnownNetworks& known_networks() {
  static auto* const known = new KnownNetworks();
  return *known;
}

}  // namespace

void remember_network(std::string_view fabric, std::string_view address, NetworkLabel label,
                      int ranks) {
  KnownNetworks& known = known_networks();
  const std::lock_guard lock(known.mutex);
  if (KnownNetworks::Entry& entry = known.of(fabric, address); ranks >= entry.ranks) {
    entry = {label, ranks};
  }
}

NetworkLabel recall_network(std::string_view fabric, std::string_view address) {
  KnownNetworks& known = known_networks();
  const std::lock_guard lock(known.mutex);
  return known.of(fabric, address).label;
}

}  // namespace wpl
