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
  const Mark mark = is_captured ? Mark{} : worklist.begin_launch(stream);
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

}  // namespace

void enqueue(Port& port, Stream stream, Step step) {
  launch_on(port, stream, !step.is_self_contained, [&](const Mark& mark, bool is_captured) {
    if (step.shares > 1 && step.scratch == nullptr) {
      step.scratch = mark.scratch;
      if (is_captured) {  // Nothing tells us when the graph goes.
        Pool::Lease scratch = port.gpu_memory().take_fresh(sizeof *step.scratch);
        scratch.keep_for_good();
        step.scratch = scratch.as<on_gpu::Scratch>();
      }
      step.shares = step.scratch != nullptr ? step.shares : 1;
    }
    port.launcher().launch(stream, SingleLaunch{port.handle(), mark, step}, step.shares);
  });
}

void enqueue(Port& port, Stream stream, GroupLaunch launch, bool commands_come) {
  launch_on(port, stream, commands_come, [&](const Mark& mark, bool /*is_captured*/) {
    launch.mark = mark;
    port.launcher().launch(stream, launch, std::min(launch.count, port.launcher().most_blocks()));
  });
}

void enqueue_wait(Port& port, Stream stream, Request& request, Duration timeout) {
  Step step{};
  step.shares = 1;
  step.command.verb = on_gpu::Verb::kWaitRequest;
  step.command.peer = request.peer;
  step.command.timeout_us =
      timeout < Duration::zero() ? port.handle().timeout_us : timeout_for_gpu(timeout);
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

}  // namespace wpl
