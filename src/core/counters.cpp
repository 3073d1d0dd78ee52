#include "core/counters.hpp"

#include <algorithm>
#include <cstring>
#include <new>

namespace wpl {

[[gnu::cold, gnu::noinline]] void Counters::count_first(const char* path, bool is_sent,
                                                        std::uint64_t bytes) noexcept {
  try {
    others_.emplace_back().path = path;
    count(path, is_sent, bytes);
  } catch (const std::bad_alloc&) {
    // The operation itself has succeeded.
  }
}

void Counters::append_to(std::vector<wpl_counter>& list, int peer, const Link& link) const {
  const auto first = static_cast<std::ptrdiff_t>(list.size());
  const auto counter_for = [&](const char* path) -> wpl_counter& {
    const auto place = std::find_if(list.begin() + first, list.end(), [&](const wpl_counter& each) {
      return std::strcmp(each.path, path) >= 0;
    });
    const bool is_there = place != list.end() && std::strcmp(place->path, path) == 0;
    return is_there ? *place : *list.insert(place, {path, peer, 0, 0, 0, 0, 0, {}});
  };
  const auto merge_fast = [&](Fast fast, const char* path, bool is_sent) {
    if (operations_[fast] != 0) {
      wpl_counter& sum = counter_for(path);
      (is_sent ? sum.sends : sum.receives) += operations_[fast];
      (is_sent ? sum.sent_bytes : sum.received_bytes) += bytes_[fast];
    }
  };
  merge_fast(kSentInline, link.traits.inline_path, true);
  merge_fast(kReceivedInline, link.traits.inline_path, false);
  merge_fast(kSentBuffered, link.traits.buffered_path, true);
  merge_fast(kReceivedBuffered, link.traits.buffered_path, false);
  merge_fast(kSentMapped, kMappedPath, true);
  merge_fast(kReceivedMapped, kMappedPath, false);
  for (const wpl_counter& other : others_) {
    wpl_counter& sum = counter_for(other.path);
    sum.sends += other.sends;
    sum.sent_bytes += other.sent_bytes;
    sum.receives += other.receives;
    sum.received_bytes += other.received_bytes;
  }
}

}  // namespace wpl
