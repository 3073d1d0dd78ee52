// An allreduce, as a reduce-scatter and then an allgather; or a reduce. Each stage handles one
// slab, which is a range of elements that fits the scratch memory. Each element is finished by one
// rank, so all ranks get the same bits.
//
// A slab is cut into as many stripes as the smallest machine has ranks. On each machine one rank
// owns a stripe, and reduces that machine's input for it. Across machines, a stripe's owners then
// form a ring. The results go back the same way, or straight to the root.
#include "coll/host/reducing.hpp"

namespace wpl::coll {
namespace {

class Slab {
 public:
  Slab(const Task& task, std::uint64_t stage, Plan& plan)
      : topology_(task.topology),
        call_(task.call),
        plan_(plan),
        planner_(task, plan),
        stripes_(topology_.fewest_ranks),
        to_all_(call_.signature.kind == WPL_COLLECTIVE_ALLREDUCE),
        has_output_(to_all_ || topology_.rank == call_.signature.root),
        span_(Span{0, call_.arithmetic_count()}.chunk(
            stage, stripes_ * planner_.most_owned(planner_.bytes(topology_.most_ranks) +
                                                      planner_.bytes(4, true) +
                                                      planner_.contribution_scratch(stripes_),
                                                  topology_.machines()))) {}

  [[nodiscard]] bool is_last() const {
    return span_.first + span_.count == call_.arithmetic_count();
  }

  void plan_on_one_machine() {
    const Span own = stripe(topology_.local_rank);
    const Values results{place_for(own)};
    planner_.on_machine(
        stripes_, [&](int place) { return stripe(place); }, results,
        [&](Span segment) {
          share(planner_.at(results, segment.first - own.first).place, segment);
        });
    const std::uint64_t most = planner_.segment_count();
    for (std::uint64_t index = 0; index < stripe(0).chunks(most); ++index) {
      for (int place = 0; place < stripes_; ++place) {
        collect(topology_.local_ranks()[place], stripe(place).chunk(index, most));
      }
    }
  }

  void plan_across_machines() {
    const bool owns = topology_.local_rank < stripes_;
    const Span own = owns ? stripe(topology_.local_rank) : Span{0, 0};
    const bool has_neighbours = topology_.local_ranks().size() > 1;
    const Values values = has_neighbours
                              ? Values{plan_.take_scratch(planner_.bytes(own.count, true)), true}
                              : planner_.contribution(own);
    if (has_neighbours) {
      planner_.on_machine(
          stripes_, [&](int place) { return stripe(place); }, values, [](Span /*segment*/) {});
    }
    if (owns) {
      plan_ring(own, values);
    }
    for (int place = 0; place < stripes_; ++place) {
      if (to_all_) {
        collect(topology_.local_ranks()[place], stripe(place));
        continue;
      }
      for (int machine = 0; machine < topology_.machines(); ++machine) {
        collect(topology_.ranks_of(machine)[place],
                stripe(place).share(machine, topology_.machines()));
      }
    }
  }

 private:
  [[nodiscard]] Span stripe(int place) const { return span_.share(place, stripes_); }
  [[nodiscard]] Place output(Span span) const {
    return planner_.at({call_.output}, span.first).place;
  }
  [[nodiscard]] Place place_for(Span results) const {
    return has_output_ ? output(results) : plan_.take_scratch(planner_.bytes(results.count));
  }

  /// Sends results to this machine's other ranks, or to the root.
  void share(Place results, Span span) {
    const std::span<const int> ranks = topology_.local_ranks();
    for (std::size_t distance = 1; to_all_ && distance < ranks.size(); ++distance) {
      plan_.send(ranks[(topology_.local_rank + distance) % ranks.size()], results,
                 planner_.bytes(span.count));
    }
    if (!has_output_) {
      plan_.send(call_.signature.root, results, planner_.bytes(span.count));
    }
  }

  void collect(int owner, Span span) {
    if (has_output_ && owner != topology_.rank) {
      plan_.receive(owner, output(span), planner_.bytes(span.count));
    }
  }

  void plan_ring(Span own, Values values) {
    const int machines = topology_.machines();
    const auto behind = [&](int distance) {
      return (topology_.machine + machines - distance) % machines;
    };
    const ReducePlanner::Ring ring{topology_.machine, machines,
                                   topology_.ranks_of(behind(1))[topology_.local_rank],
                                   topology_.ranks_of(behind(-1))[topology_.local_rank],
                                   topology_.ranks_of(behind(1)).size() > 1};
    const Span finished = own.share(topology_.machine, machines);
    const Place results = place_for(finished);
    planner_.by_ring(
        ring, [&](Span span) { return planner_.at(values, span.first); },
        [&](int machine) {
          return Span{0, own.count}.share(machine, machines);
        },
        results);
    if (!to_all_) {
      share(results, finished);
      return;
    }
    for (int hop = 1; hop < machines; ++hop) {
      const Span out = own.share(behind(hop - 1), machines);
      const Span in = own.share(behind(hop), machines);
      plan_.send(ring.next_rank, output(out), planner_.bytes(out.count));
      plan_.await_receive(plan_.receive(ring.previous_rank, output(in), planner_.bytes(in.count)));
    }
    share(output(own), own);
  }

  const Topology& topology_;
  const Call& call_;
  Plan& plan_;
  ReducePlanner planner_;
  const int stripes_;
  const bool to_all_;
  const bool has_output_;
  const Span span_;
};

}  // namespace

StageInfo plan_allreduce(const Task& task, std::uint64_t stage, Plan& plan) {
  Slab slab(task, stage, plan);
  if (task.topology.machines() == 1) {
    slab.plan_on_one_machine();
    return {"collective/direct", slab.is_last()};
  }
  slab.plan_across_machines();
  return {task.topology.most_ranks == 1 ? "collective/ring" : "collective/two-level",
          slab.is_last()};
}

}  // namespace wpl::coll
