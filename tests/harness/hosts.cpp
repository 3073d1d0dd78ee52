#include "harness/hosts.hpp"

#include <arpa/inet.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <gtest/gtest.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <fstream>
#include <sstream>

namespace suite {
namespace {

/// Not closed on exec, so that `ip` can be given it.
Descriptor current_namespace() {
  return Descriptor(checked(open("/proc/thread-self/ns/net", O_RDONLY), "open the namespace"));
}

void enter(const Descriptor& network) { checked(setns(network.get(), CLONE_NEWNET), "setns"); }

bool succeeds_in(const Descriptor& network, const std::string& command) {
  const std::string script = "PATH=$PATH:/usr/sbin:/sbin; " + command;
  const pid_t child = checked(fork(), "fork");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (setns(network.get(), CLONE_NEWNET) == 0) {
      execl("/bin/sh", "sh", "-c", script.c_str(), nullptr);
    }
    _exit(127);
  }
  int status = 0;
  checked(waitpid(child, &status, 0), "waitpid");
  return status == 0;
}

void run_in(const Descriptor& network, const std::string& command) {
  if (!succeeds_in(network, command)) {
    throw std::runtime_error("this failed: " + command);
  }
}

bool try_write(const char* path, const std::string& text) {
  return static_cast<bool>(std::ofstream(path) << text << std::flush);
}

bool try_leave_real_network() {
  if (unshare(CLONE_NEWNET) == 0) {
    return true;
  }
  // A program keeps its powers in a user namespace only if it is root there.
  const std::string users = fmt::format("0 {} 1", geteuid());
  const std::string groups = fmt::format("0 {} 1", getegid());
  return unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0 && try_write("/proc/self/setgroups", "deny") &&
         try_write("/proc/self/uid_map", users) && try_write("/proc/self/gid_map", groups);
}

std::vector<TcpSocket> tcp_sockets(int state) {
  std::vector<TcpSocket> sockets;
  for (const char* path : {"/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"}) {
    std::ifstream table(path);
    std::string line;
    std::getline(table, line);
    while (std::getline(table, line)) {
      std::istringstream row(line);
      std::array<std::string, 10> columns;
      for (std::string& column : columns) {
        row >> column;
      }
      const std::string& local = columns[1];  // Such as 0100007F:1B58 for 127.0.0.1:7000.
      if (std::stoi(columns[3], nullptr, 16) == state) {
        const int port = std::stoi(local.substr(local.find(':') + 1), nullptr, 16);
        sockets.push_back({local.find("0100007F:") != std::string::npos,
                           static_cast<std::uint16_t>(port), std::stoul(columns[9])});
      }
    }
  }
  return sockets;
}

}  // namespace

Hosts::Hosts() : outer_(current_namespace()) {
  for (int host = 0; host < 2; ++host) {
    checked(unshare(CLONE_NEWNET), "unshare");
    hosts_.push_back(current_namespace());
    shell(host, "ip link set lo up");
  }
  enter(outer_);
}

void Hosts::shell(int host, const std::string& command) const { run_in(hosts_.at(host), command); }

void Hosts::bring_up(int host, const std::string& name, const std::string& address) const {
  const bool ipv6 = address.find(':') != std::string::npos;
  shell(host, fmt::format("ip address add {1} dev {0} {2} && ip link set {0} up", name, address,
                          ipv6 ? "nodad" : ""));
}

void Hosts::cable(const std::string& name, const std::string& address_0,
                  const std::string& address_1) const {
  shell(0, fmt::format("ip link add name {0} type veth peer name {0} netns /proc/self/fd/{1}", name,
                       hosts_.at(1).get()));
  bring_up(0, name, address_0);
  bring_up(1, name, address_1);
}

// Without ARP there is no neighbour to be found missing, so no error comes back either.
void Hosts::black_hole(int host, const std::string& name, const std::string& address) const {
  const std::string far_end = fmt::format("{}-{}", name, host);
  shell(host,
        fmt::format("ip link add name {} arp off type veth peer name {} netns /proc/self/fd/{}",
                    name, far_end, outer_.get()));
  run_in(outer_, fmt::format("ip link set {} up", far_end));
  bring_up(host, name, address);
}

void Hosts::run(const std::vector<int>& placement, Job job, const Body& body) const {
  job.ranks = static_cast<int>(placement.size());
  const bool connected = std::exchange(job.connected, false);
  suite::run(job, [&](Rank& self) {
    enter(hosts_.at(placement.at(self.rank())));
    self.use_network_ids();
    if (connected) {
      self.reconnect(job.settings);
    }
    body(self);
  });
}

void on_hosts(const std::function<void(const Hosts& hosts)>& scene) {
  run({.ranks = 1, .connected = false, .deadline = 120s}, [&](Rank& /*self*/) {
    if (!try_leave_real_network()) {
      GTEST_SKIP() << "cannot make a network namespace, even in a user namespace";
    }
    if (!succeeds_in(current_namespace(), "ip link add type veth 2>/dev/null")) {
      GTEST_SKIP() << "cannot make a veth pair: it needs `ip` and the kernel's support";
    }
    scene(Hosts());
  });
}

void on_cabled_hosts(const std::function<void(const Hosts& hosts)>& scene) {
  on_hosts([&](const Hosts& hosts) {
    hosts.cable("eth0", fmt::format("{}/24", kHost0), fmt::format("{}/24", kHost1));
    scene(hosts);
  });
}

void run_on_cabled_hosts(const std::vector<int>& placement, const Job& job, const Body& body) {
  on_cabled_hosts([&](const Hosts& hosts) { hosts.run(placement, job, body); });
}

std::vector<TcpSocket> tcp_listeners() { return tcp_sockets(TCP_LISTEN); }

std::vector<TcpSocket> tcp_connections() { return tcp_sockets(TCP_ESTABLISHED); }

Descriptor dial(const char* address, std::uint16_t port) {
  const sockaddr_in to{AF_INET, htons(port), {inet_addr(address)}, {}};
  std::optional<Descriptor> connection;
  sleep_until([&] {
    connection.emplace(checked(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"));
    return connect(connection->get(), reinterpret_cast<const sockaddr*>(&to), sizeof to) == 0;
  });
  return std::move(*connection);
}

}  // namespace suite
