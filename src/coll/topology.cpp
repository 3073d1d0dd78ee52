#include "coll/topology.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace wpl::coll {

Topology::Topology(int own_rank, std::span<const int> machine_of)
    : rank(own_rank), ring_(machine_of.size()), places_in_ring_(machine_of.size()) {
  std::iota(ring_.begin(), ring_.end(), 0);
  std::stable_sort(ring_.begin(), ring_.end(),
                   [&](int a, int b) { return machine_of[a] < machine_of[b]; });
  for (int at = 0; at < size(); ++at) {
    places_in_ring_[ring_[at]] = at;
    if (machine_of[ring_[at]] == ring_[at]) {
      starts_.push_back(at);
    }
  }
  starts_.push_back(size());
  std::tie(machine, local_rank) = find(rank);
  fewest_ranks = size();
  for (int index = 0; index < machines(); ++index) {
    fewest_ranks = std::min(fewest_ranks, starts_[index + 1] - starts_[index]);
    most_ranks = std::max(most_ranks, starts_[index + 1] - starts_[index]);
  }
}

std::pair<int, int> Topology::find(int other) const noexcept {
  const int at = places_in_ring_[other];
  const auto start = std::upper_bound(starts_.begin(), starts_.end(), at) - 1;
  return {static_cast<int>(start - starts_.begin()), at - *start};
}

}  // namespace wpl::coll
