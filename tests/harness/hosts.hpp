// Network namespaces that stand for machines. They are cabled only to each other and to a private
// outer namespace, so nothing in them can reach or be reached from the real network.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "harness/job.hpp"
#include "harness/system.hpp"

namespace suite {

/// Two hosts, 0 and 1, that start with nothing but loopback.
class Hosts {
 public:
  /// Only for on_hosts, since it needs the private outer namespace.
  Hosts();

  /// Gives both hosts an interface `name`, with a cable between them. Addresses have a /prefix.
  void cable(const std::string& name, const std::string& address_0,
             const std::string& address_1) const;
  /// Gives one host an interface that silently drops whatever is sent through it.
  void black_hole(int host, const std::string& name, const std::string& address) const;

  /// Runs a shell command on a host, and throws if it fails.
  void shell(int host, const std::string& command) const;

  /// Runs the job with rank r on host `placement[r]`. Its comm ids are network ids.
  void run(const std::vector<int>& placement, Job job, const Body& body) const;

 private:
  void bring_up(int host, const std::string& name, const std::string& address) const;

  Descriptor outer_;
  std::vector<Descriptor> hosts_;
};

/// Runs `scene` in a child process, or skips the test if namespaces are not allowed.
void on_hosts(const std::function<void(const Hosts& hosts)>& scene);

/// The hosts' addresses on "eth0" in on_cabled_hosts.
inline constexpr const char* kHost0 = "192.0.2.1";
inline constexpr const char* kHost1 = "192.0.2.2";

void on_cabled_hosts(const std::function<void(const Hosts& hosts)>& scene);
/// For a test with one job.
void run_on_cabled_hosts(const std::vector<int>& placement, const Job& job, const Body& body);

// These are for a rank on one of the hosts.

struct TcpSocket {
  bool on_loopback;
  std::uint16_t port;
  ino_t inode;
};

/// All on the caller's host, of any process.
[[nodiscard]] std::vector<TcpSocket> tcp_listeners();
[[nodiscard]] std::vector<TcpSocket> tcp_connections();

/// Connects to an IPv4 address, trying until somebody listens there.
[[nodiscard]] Descriptor dial(const char* address, std::uint16_t port);

}  // namespace suite
