#include "coll/device/enqueue.hpp"

#include "coll/device/launch_collective.hpp"
#include "coll/device/turn_kernel.hpp"
#include "gpu/launch.hpp"

namespace wpl {
namespace {

/// Returns whether the collective may be the port's first to run. Of a graph's, only the first may.
bool may_run_first(const StreamCollective& collective, const Graphs::Graph* graph) {
  const bool follows_another = graph != nullptr && graph->has_collective;
  return !follows_another && collective.plan.own != nullptr &&
         std::atomic_ref(collective.control->first_wait).load(std::memory_order_relaxed) ==
             WorkspaceControl::kNotOver;
}

/// The wait for late peers costs about 4 us, which is little beside a collective of this length.
bool is_long(const WorkspacePlan& plan, int size) noexcept {
  constexpr on_gpu::Word kLeastBytes = 16 << 20;
  const bool has_parts = plan.input_stride != 0 || plan.output_stride != 0;
  return plan.own != nullptr && plan.signature != 0 &&
         plan.part_bytes * (has_parts ? static_cast<unsigned>(size) : 1) >= kLeastBytes;
}

/// `control` is null unless the collective may be the first to run.
void launch_after_waits(Launcher& launcher, Stream stream, const CollectiveLaunch& launch,
                        unsigned blocks, WorkspaceControl* control) {
  if (control != nullptr) [[unlikely]] {
    const StartWait wait{launch.plan.own, control, launch.command.timeout_us, 0,
                         launch.plan.signature == 0};
    launcher.launch(stream, TurnLaunch{{}, TurnLaunch::Mode::kAwaitMapping, launch.port, wait}, 1);
  }
  if (blocks > 1 && is_long(launch.plan, launch.port.size)) {
    // The collective's own timeout begins only after this wait, which so takes a small part of it.
    const StartWait wait{launch.plan.own, nullptr, (launch.command.timeout_us + 31) / 32, 0, false};
    launcher.launch(stream, TurnLaunch{{}, TurnLaunch::Mode::kAwaitLatePeers, launch.port, wait},
                    1);
  }
  launch_collective(launcher, stream, launch, blocks);
}

void launch_in_turn(Port& port, Stream stream, CollectiveLaunch& launch, unsigned blocks,
                    WorkspaceControl* control) {
  Launcher& launcher = port.launcher();
  launch.has_turn = !port.launch_order().orders_all();
  if (!launch.has_turn) [[likely]] {
    return launch_after_waits(launcher, stream, launch, blocks, control);
  }
  launcher.launch(stream, TurnLaunch{{}, TurnLaunch::Mode::kTake, launch.port, {}}, 1);
  const TurnLaunch giving_back{{}, TurnLaunch::Mode::kGiveBack, launch.port, {}};
  try {
    launch_after_waits(launcher, stream, launch, blocks, control);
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
          launch_in_turn(port, stream, launch, launch.scratch != nullptr ? collective.blocks : 1,
                         may_run_first(collective, graph) ? collective.control : nullptr);
        });
        if (graph != nullptr) {
          graph->has_collective = true;
        }
        try {
          port.launch_order().after_launch(stream, tail, launch.has_turn ? LaunchCounter{} : mark);
        } catch (const Error& error) {
          // The collective has its place in the order by now, so the call itself must not fail.
          const Comm::Lock comm_lock(port.comm());
          port.failures().note("collective", error);
        }
      });
}

}  // namespace wpl
