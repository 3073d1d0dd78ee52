#include "gpu/launch.hpp"

namespace wpl {
namespace {

template <class Launch>
void launch_on(Port& port, Stream stream, bool commands_come, Launch launch) {
  Worklist& worklist = port.worklist();
  const bool is_captured = port.launcher().is_capturing(stream);
  if (!is_captured) {
    port.comm().context().accelerator()->catch_up_if_quiet();
  }
  std::unique_lock<std::mutex> turn;
  const Mark mark = is_captured ? Mark{} : worklist.begin_launch(stream, turn);
  if (is_captured) {
    worklist.expect_strangers();
  }
  if (commands_come) {
    port.expect_commands();
  }
  try {
    launch(mark, is_captured);
  } catch (...) {
    worklist.undo_launch(mark);
    throw;
  }
}

/// Where a launch's blocks count themselves. Null if there is nowhere.
on_gpu::Scratch* scratch_for(Port& port, const Mark& mark, bool is_captured) {
  if (!is_captured) {
    return mark.scratch;
  }
  Pool::Lease scratch = port.gpu_memory().take_fresh(sizeof(on_gpu::Scratch));
  scratch.keep_for_good();  // Nothing tells us when the graph goes.
  return scratch.as<on_gpu::Scratch>();
}

std::uint64_t timeout_on(const Port& port, Duration timeout) {
  return timeout < Duration::zero() ? port.handle().timeout_us : timeout_for_gpu(timeout);
}

}  // namespace

void enqueue(Port& port, Stream stream, Step step) {
  launch_on(port, stream, !step.is_self_contained, [&](const Mark& mark, bool is_captured) {
    if (step.shares > 1 && step.scratch == nullptr) {
      step.scratch = scratch_for(port, mark, is_captured);
      step.shares = step.scratch != nullptr ? step.shares : 1;
    }
    port.launcher().launch(stream, SingleLaunch{port.handle(), mark, step}, step.shares);
  });
}

void enqueue(Port& port, Stream stream, GroupLaunch launch, unsigned blocks, bool commands_come) {
  launch_on(port, stream, commands_come, [&](const Mark& mark, bool /*is_captured*/) {
    launch.mark = mark;
    port.launcher().launch(stream, launch, blocks);
  });
}

void enqueue_wait(Port& port, Stream stream, Request& request, Duration timeout) {
  if (request.verb() == Verb::kCollective) {  // It may need a launch, which the wait could hold up.
    throw Error(WPL_ERR_INVALID,
                "a stream cannot wait for a collective of the host's; use wpl_collective_enqueue");
  }
  Step step{};
  step.shares = 1;
  step.command.verb = on_gpu::Verb::kWaitRequest;
  step.command.peer = request.peer;
  step.command.timeout_us = timeout_on(port, timeout);
  {
    const Comm::Pass pass(port.comm());
    step.command.tag = port.dispatcher().adopt(request);
  }
  try {
    enqueue(port, stream, step);
  } catch (...) {
    const Comm::Pass pass(port.comm());
    port.dispatcher().disown(step.command.tag);
    throw;
  }
}

void enqueue_collective(Port& port, Stream stream, const StreamCollective& collective,
                        Dispatcher::Starter start) {
  launch_on(port, stream, !collective.is_self_contained, [&](const Mark& mark, bool is_captured) {
    CollectiveLaunch launch{port.handle(), mark, {}, collective.plan, collective.desk, nullptr, 0};
    launch.command.verb = on_gpu::Verb::kCollective;
    launch.command.peer = WPL_ANY_SOURCE;
    launch.command.tag = collective.kind;
    launch.command.timeout_us = timeout_on(port, collective.timeout);
    launch.scratch = collective.blocks > 1 ? scratch_for(port, mark, is_captured) : nullptr;
    // Without a mark, only the port would learn that it has run.
    if ((collective.blocks > 1 && launch.scratch == nullptr) ||
        (!is_captured && mark.word == nullptr)) {
      launch.plan.signature = 0;
    }
    {
      Comm::Pass pass(port.comm());
      if (!port.dispatcher().is_idle()) {  // Or the progress thread may be asleep for good.
        pass.changed_nothing();
      }
      launch.command.value = port.dispatcher().defer(std::move(start), mark, is_captured);
    }
    try {
      port.launcher().launch(stream, launch, launch.scratch != nullptr ? collective.blocks : 1);
    } catch (...) {
      const Comm::Pass pass(port.comm());
      port.dispatcher().disown(launch.command.value);
      throw;
    }
  });
}

}  // namespace wpl
