#include "coll/device/enqueue.hpp"

#include "coll/device/short_kernel.hpp"
#include "coll/device/turn_kernel.hpp"
#include "gpu/launch.hpp"

namespace wpl {
namespace {

void launch_kernel(Launcher& launcher, Stream stream, const CollectiveLaunch& launch,
                   unsigned blocks) {
  if (launch.plan.signature == 0 || launch.plan.own == nullptr ||
      launch.plan.algorithm == DeviceAlgorithm::kPipelined) {
    launcher.launch(stream, launch, blocks);
  } else if (launch.plan.algorithm == DeviceAlgorithm::kLl) {
    launcher.launch(stream, LlCollectiveLaunch{launch}, blocks);
  } else {
    launcher.launch(stream, ShortCollectiveLaunch{launch}, blocks);
  }
}

void launch_in_turn(Port& port, Stream stream, const CollectiveLaunch& launch, unsigned blocks) {
  Launcher& launcher = port.launcher();
  if (port.launch_order().orders_all()) [[likely]] {
    return launch_kernel(launcher, stream, launch, blocks);
  }
  launcher.launch(stream, TurnLaunch{{}, launch.port.counters, true}, 1);
  const TurnLaunch giving_back{{}, launch.port.counters, false};
  try {
    launch_kernel(launcher, stream, launch, blocks);
  } catch (...) {
    launcher.launch(stream, giving_back, 1);
    throw;
  }
  launcher.launch(stream, giving_back, 1);
}

}  // namespace

static_assert(SequenceWord::kOutOfStep == CollectiveOrder::kOutOfStep);

void enqueue_collective(Port& port, Stream stream, const StreamCollective& collective,
                        Proxy::Starter start) {
  const std::lock_guard in_order(port.collective_mutex());
  launch_on(
      port, stream, !collective.is_self_contained,
      [&](const LaunchCounter& mark, Graphs::Graph* graph) {
        CollectiveLaunch launch{};
        launch.port = port.handle();
        launch.mark = mark;
        launch.plan = collective.plan;
        launch.queue = collective.queue;
        launch.poisoned = reinterpret_cast<char*>(collective.poisoned.data());
        launch.poisoned_bytes = collective.poisoned.size();
        launch.command.verb = on_gpu::Verb::kCollective;
        launch.command.peer = WPL_ANY_SOURCE;
        launch.command.tag = collective.kind;
        launch.command.timeout_us = timeout_on(port, collective.timeout);
        launch.scratch = collective.blocks > 1 ? scratch_for(port, mark, graph) : nullptr;
        // The workspaces need scratch for several blocks, and a launch counter or a graph. Without
        // one, only the proxy would learn that the kernel has run.
        if ((collective.blocks > 1 && launch.scratch == nullptr) ||
            (graph == nullptr && mark.word == nullptr)) {
          launch.plan.signature = 0;
        }
        {
          Comm::Lock comm_lock(port.comm());
          if (!port.proxy().is_idle()) {  // An idle proxy's thread may sleep, and must be woken.
            comm_lock.changed_nothing();
          }
          using Run = Proxy::Run;
          const Run once = collective.is_refused ? Run::kRefused : Run::kOnce;
          launch.command.value =
              port.proxy().defer(std::move(start), mark, graph != nullptr ? Run::kReplayed : once);
        }
        LaunchOrder::GraphTail* const tail = graph != nullptr ? &graph->last_collective : nullptr;
        launch_proxied(port, graph, launch.command.value, [&] {
          port.launch_order().before_launch(stream, tail);
          launch_in_turn(port, stream, launch, launch.scratch != nullptr ? collective.blocks : 1);
        });
        try {
          port.launch_order().after_launch(stream, tail);
        } catch (const Error& error) {
          // The collective has its place in the order by now, so the call itself must not fail.
          const Comm::Lock comm_lock(port.comm());
          port.failures().note("collective", error);
        }
      });
}

}  // namespace wpl
