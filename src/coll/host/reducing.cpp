#include "coll/host/reducing.hpp"

#include "transport/link.hpp"

namespace wpl::coll {
namespace {

/// On one machine, a stage's frames stay in L2.
constexpr std::uint64_t kMostOwnedOnMachineBytes = 128 * 1024;
constexpr std::uint64_t kMachineScratchBytes = 2 << 20;

/// A message of this length fills a fast network.
constexpr std::uint64_t kHopBytes = 512 * 1024;

}  // namespace

// A host segment is one frame, so that it is reduced where it lies in shared memory.
ReducePlanner::ReducePlanner(const Task& task, Plan& plan)
    : task_(task),
      plan_(plan),
      arithmetic_(*task.call.arithmetic),
      segment_count_((task.any_is_on_gpu() ? task.gpu_scratch_bytes : kFrameBytes) /
                     arithmetic_.element_bytes) {}

std::uint64_t ReducePlanner::most_owned(std::uint64_t scratch_for_each, std::uint64_t hops) const {
  // The last quarter of the scratch memory is left for rounding.
  std::uint64_t most = task_.scratch_bytes() * 3 / 4 / scratch_for_each;
  if (!task_.any_is_on_gpu() && task_.topology.machines() == 1) {
    most = std::min(kMachineScratchBytes / scratch_for_each,
                    kMostOwnedOnMachineBytes / arithmetic_.element_bytes);
  } else if (!task_.any_is_on_gpu()) {
    most = std::min(most, hops * kHopBytes / arithmetic_.element_bytes);
  }
  return most > 64 ? most / 64 * 64 : most;
}

Values ReducePlanner::contribution(Span span) {
  const Values input = at({task_.call.input}, span.first);
  if (!task_.call.signature.premultiplies()) {
    return input;
  }
  const Place products = plan_.take_scratch(bytes(span.count));
  plan_.premultiply({products, input.place, span.count});
  return {products};
}

void ReducePlanner::on_machine(int owners, const std::function<Span(int place)>& span_of, Values to,
                               const std::function<void(Span segment)>& then) {
  const std::span<const int> ranks = task_.topology.local_ranks();
  const int size = static_cast<int>(ranks.size());
  const int place = task_.topology.local_rank;
  const std::uint64_t segments = span_of(0).chunks(segment_count_);
  for (std::uint64_t index = 0; index < segments; ++index) {
    for (int distance = 1; distance < size; ++distance) {
      if (const int owner = (place + distance) % size; owner < owners) {
        const Span segment = span_of(owner).chunk(index, segment_count_);
        plan_.send(ranks[owner], contribution(segment).place, bytes(segment.count));
      }
    }
  }
  if (place >= owners) {
    return;
  }
  // A GPU combines in the order of ranks, and so gets the same bits as the collective kernel.
  const bool is_on_gpu = task_.call.input.is_on_gpu();
  const Span own = span_of(place);
  const Place between = plan_.take_scratch(bytes(own.chunk(0, segment_count_).count, true));
  for (std::uint64_t index = 0; index < segments; ++index) {
    const Span segment = own.chunk(index, segment_count_);
    const std::uint64_t stride = (bytes(segment.count) + 63) / 64 * 64;
    const Place first = plan_.take_scratch(stride * (ranks.size() - 1));
    const std::size_t first_receive = plan_.receives.size();
    for (int distance = 1; distance < size; ++distance) {
      const int source =
          is_on_gpu ? distance - (distance <= place ? 1 : 0) : (place + size - distance) % size;
      plan_.receive(ranks[source], first + (distance - 1) * stride, bytes(segment.count));
    }
    plan_.reduce({at(to, segment.first - own.first),
                  contribution(segment),
                  {first},
                  stride,
                  first_receive,
                  ranks.size() - 1,
                  segment.count,
                  between,
                  static_cast<std::uint64_t>(is_on_gpu ? place : 0)});
    then(segment);
  }
}

void ReducePlanner::by_ring(const Ring& ring, const std::function<Values(Span span)>& values_of,
                            const std::function<Span(int member)>& span_of, Place to) {
  const auto span_behind = [&](int distance) {
    return span_of((ring.own + ring.members - distance) % ring.members);
  };
  Values outgoing = values_of(span_behind(1));
  for (int hop = 1; hop < ring.members; ++hop) {
    plan_.send(ring.next_rank, outgoing.place, bytes(span_behind(hop).count, outgoing.is_partial));
    const Span span = span_behind(hop + 1);
    const bool comes_partial = hop != 1 || ring.previous_has_partials;
    const Values incoming{plan_.take_scratch(bytes(span.count, comes_partial)), comes_partial};
    const std::size_t receive =
        plan_.receive(ring.previous_rank, incoming.place, bytes(span.count, comes_partial));
    outgoing = hop + 1 == ring.members ? Values{to}
                                       : Values{plan_.take_scratch(bytes(span.count, true)), true};
    plan_.reduce({outgoing, values_of(span), incoming, 0, receive, 1, span.count, {}});
  }
}

}  // namespace wpl::coll
