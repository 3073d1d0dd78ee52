// Puts operations on a stream. The callers hold no comm lock.
#pragma once

#include "gpu/kernels/messages.hpp"
#include "gpu/port.hpp"

namespace wpl {

/// Launches a kernel, and wakes the progress thread if the kernel may need the proxy.
LaunchCounter enqueue(Port& port, Stream stream, DeviceOp op);

/// Has the stream wait for a request of the host's, which the proxy takes over.
void enqueue_wait(Port& port, Stream stream, Request& request, Duration timeout);

// ---- For whoever launches a kernel that uses the port -------------------------------------------

/// Calls launch(counter, graph), and returns the counter. The graph is null unless the stream is
/// being captured, and a captured launch has no counter.
template <class Launch>
LaunchCounter launch_on(Port& port, Stream stream, bool needs_proxy, Launch launch) {
  JobQueue& job_queue = port.job_queue();
  Graphs::Graph* const graph = port.graphs().capturing(stream);
  if (graph == nullptr) {
    port.comm().context().accelerator()->release_deferred_if_quiet();
  }
  JobQueue::StreamLock turn;
  const LaunchCounter counter =
      graph != nullptr ? LaunchCounter{} : job_queue.begin_launch(stream, turn);
  if (needs_proxy || graph != nullptr) {
    port.expect_commands();
  }
  try {
    launch(counter, graph);
  } catch (...) {
    job_queue.undo_launch(counter);
    throw;
  }
  if (graph == nullptr) {
    port.note_launch(counter);
  }
  return counter;
}

/// Returns the barrier words for a launch's blocks, or null if there are none to be had.
inline on_gpu::Scratch* scratch_for(Port& port, const LaunchCounter& counter,
                                    Graphs::Graph* graph) {
  return graph != nullptr ? port.graphs().add_words<on_gpu::Scratch>(*graph) : counter.scratch;
}

/// Calls launch() for an id from Proxy::adopt or Proxy::defer, and drops the id if that throws.
template <class Launch>
void launch_proxied(Port& port, Graphs::Graph* graph, std::uint64_t id, Launch launch) {
  try {
    if (graph != nullptr) {
      const Comm::Lock comm_lock(port.comm());
      graph->proxied.push_back(id);
    }
    launch();
  } catch (...) {
    const Comm::Lock comm_lock(port.comm());
    port.proxy().disown(id);
    throw;
  }
}

inline std::uint64_t timeout_on(const Port& port, Duration timeout) {
  return timeout < Duration::zero() ? port.handle().timeout_us : timeout_for_gpu(timeout);
}

}  // namespace wpl
