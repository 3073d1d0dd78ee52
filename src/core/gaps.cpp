#include "core/gaps.hpp"

#include <algorithm>

namespace wpl {

std::set<Gaps::Gap>::const_iterator Gaps::earliest(Space space, int source,
                                                   std::uint64_t tag) const noexcept {
  const auto first = all_.lower_bound({source, space, tag == WPL_ANY_TAG ? 0 : tag, 0});
  const auto last = all_.upper_bound({source, space, tag, UINT64_MAX});
  if (first == last) {
    return all_.end();
  }
  const auto is_earlier = [](const Gap& a, const Gap& b) { return a.number < b.number; };
  return tag != WPL_ANY_TAG ? first : std::min_element(first, last, is_earlier);
}

bool Gaps::precede(const Arrival& arrival, std::uint64_t tag) const noexcept {
  const auto gap = earliest(arrival.space, arrival.source, tag);
  return gap != all_.end() && gap->number < arrival.number;
}

void Gaps::pass(Space space, int source, std::uint64_t tag) noexcept {
  if (const auto gap = earliest(space, source, tag); gap != all_.end()) {
    all_.erase(gap);
  }
}

}  // namespace wpl
