#include "gpu/launch.hpp"

namespace wpl {

// A send's blocks wait for its receive, which may need the same SMs. So they take half at most,
// and a message's leave a share for every rank that may be on this GPU.
LaunchCounter enqueue(Port& port, Stream stream, DeviceOp op) {
  if (op.shares > 1) {
    const unsigned sharing = op.is_matchable() ? port.local_ranks() : 2;
    op.shares = std::clamp(port.launcher().sms_of(stream) / sharing, 1U, op.shares);
  }
  return launch_on(
      port, stream, !op.is_self_contained, [&](const LaunchCounter& counter, Graphs::Graph* graph) {
        if (op.shares > 1 && op.scratch == nullptr) {
          op.scratch = scratch_for(port, counter, graph);
          op.shares = op.scratch != nullptr ? op.shares : 1;
        }
        if (op.is_matchable()) {
          MessageLaunch launch{port.handle(), counter};
          launch.add(op, op.scratch, nullptr);
          port.launcher().launch(stream, launch, op.shares);
        } else {
          port.launcher().launch(stream, OpLaunch{port.handle(), counter, op}, op.shares);
        }
      });
}

void enqueue_wait(Port& port, Stream stream, Request& request, Duration timeout) {
  // The collective may need a launch, which the waiting stream could hold up.
  if (request.verb() == Verb::kCollective) {
    throw Error(WPL_ERR_INVALID,
                "a stream cannot wait for a collective of the host's; use wpl_collective_enqueue");
  }
  DeviceOp op{};
  op.shares = 1;
  op.command.verb = on_gpu::Verb::kWaitRequest;
  op.command.peer = request.peer;
  op.command.timeout_us = timeout_on(port, timeout);
  launch_on(port, stream, true, [&](const LaunchCounter& counter, Graphs::Graph* graph) {
    {
      const Comm::Lock comm_lock(port.comm());
      op.command.tag = port.proxy().adopt(request);
    }
    launch_proxied(port, graph, op.command.tag, [&] {
      port.launcher().launch(stream, OpLaunch{port.handle(), counter, op}, 1);
    });
  });
}

}  // namespace wpl
