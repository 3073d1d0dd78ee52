#include "sys/identity.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

namespace wpl {

Secret process_identity() {
  static const Secret kInherited = Secret::random();
  Secret identity = kInherited;
  identity.words[0] += static_cast<std::uint64_t>(::getpid());
  return identity;
}

Secret machine_identity() {
  std::string name;
  if (!std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), name)) {
    std::array<char, 256> host{};
    ::gethostname(host.data(), host.size() - 1);
    name = host.data();
  }
  return Secret::from_phrase(name);
}

Secret host_identity() {
  struct stat network_namespace {};
  if (::stat("/proc/thread-self/ns/net", &network_namespace) != 0) {
    ::stat("/proc/self/ns/net", &network_namespace);
  }
  Secret identity = machine_identity();
  identity.words[0] ^= network_namespace.st_ino;
  identity.words[1] ^= ::geteuid();
  return identity;
}

}  // namespace wpl
