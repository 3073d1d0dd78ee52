#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/wireup/network_info.hpp"

namespace wpl {

/// One port of one rank.
struct RankPort {
  int rank;
  std::size_t port;
};

/// Two ports on different machines, between which a packet is to be sent.
struct PortTrial {
  RankPort first;
  RankPort second;
};

/// Sorts the RDMA ports of a comm's ranks into networks. Reaching is taken to be transitive, so two
/// ports are on one network if a chain of successful trials links them. Every rank records the same
/// trials, and so has the same map.
class PortMap {
 public:
  /// `machines` has an id for each rank's machine. What `ranks` views must outlive the map.
  PortMap(std::vector<RankPorts> ranks, std::vector<int> machines, bool on_one_host);

  void note_success(const PortTrial& trial);
  /// `why` may be empty.
  void note_failure(const PortTrial& trial, std::string why);

  /// A network is named by a number. One port that has reached no other is a network too.
  [[nodiscard]] std::size_t network_of(RankPort at) const noexcept;
  [[nodiscard]] bool has_failed(std::size_t network, std::size_t other) const noexcept;

  /// Whether two ranks have ports on one network.
  [[nodiscard]] bool are_joined(int first, int second) const noexcept;
  /// Two ranks on different machines that are not joined, if there are such.
  [[nodiscard]] std::optional<std::pair<int, int>> find_unjoined() const;
  /// Whether any two ranks on different machines are joined.
  [[nodiscard]] bool joins_any() const;

  /// Says why two ranks of the same fabric are not joined.
  [[nodiscard]] Error explain(int first, int second) const;

  [[nodiscard]] int size() const noexcept { return static_cast<int>(ranks_.size()); }
  [[nodiscard]] const RankPorts& of(int rank) const noexcept {
    return ranks_[static_cast<std::size_t>(rank)];
  }
  [[nodiscard]] const PortInfo& info_of(RankPort at) const noexcept {
    return of(at.rank).ports[at.port];
  }
  [[nodiscard]] int machine_of(int rank) const noexcept {
    return machines_[static_cast<std::size_t>(rank)];
  }

 private:
  struct Failure {
    PortTrial trial;
    std::string why;
  };

  [[nodiscard]] std::size_t node_of(RankPort at) const noexcept {
    return first_nodes_[static_cast<std::size_t>(at.rank)] + at.port;
  }
  [[nodiscard]] bool is_on(int rank, std::size_t network) const noexcept;

  std::vector<RankPorts> ranks_;
  std::vector<int> machines_;
  std::vector<std::size_t> first_nodes_;      ///< The index is a rank.
  mutable std::vector<std::size_t> parents_;  ///< A union-find forest, with a node for each port.
  std::vector<Failure> failures_;
};

}  // namespace wpl
