// On one machine each rank reduces its own part. Across machines the parts go round a ring.
#include "coll/host/reducing.hpp"

namespace wpl::coll {

StageInfo plan_reduce_scatter(const Task& task, std::uint64_t stage, Plan& plan) {
  const Topology& topology = task.topology;
  const int size = topology.size();
  const std::uint64_t count = task.call.arithmetic_count();
  const bool is_direct = topology.machines() == 1;
  ReducePlanner planner(task, plan);
  const std::uint64_t scratch_for_each =
      (is_direct ? planner.bytes(size) + planner.bytes(1, true) : planner.bytes(size, true) * 2) +
      planner.contribution_scratch(size);
  const Span slab = Span{0, count}.chunk(stage, planner.most_owned(scratch_for_each, 1));
  const Values to = planner.at({task.call.output}, slab.first);
  const auto span_of = [&](int place) {
    return Span{topology.ring()[place] * count + slab.first, slab.count};
  };
  if (is_direct) {
    planner.on_machine(size, span_of, to, [](Span /*segment*/) {});
  } else {
    const int own = topology.place_in_ring();
    planner.by_ring(
        {own, size, topology.ring()[(own + size - 1) % size], topology.ring()[(own + 1) % size],
         false},
        [&](Span span) { return planner.contribution(span); }, span_of, to.place);
  }
  return {is_direct ? "collective/direct" : "collective/ring", slab.first + slab.count == count};
}

}  // namespace wpl::coll
