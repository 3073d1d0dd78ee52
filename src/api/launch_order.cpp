#include "api/launch_order.hpp"

#include <thread>

#include "gpu/kernels/upload.hpp"

namespace wpl {
namespace {

LaunchOrder::GraphTail* tail_of_capture(Port& port, Stream stream) {
  Graphs::Graph* const graph = port.graphs().capturing(stream);
  return graph != nullptr ? &graph->last_collective : nullptr;
}

}  // namespace

OrderedLaunch::OrderedLaunch(Port& port, Stream stream)
    : port_(port),
      stream_(stream),
      lock_(port.collective_mutex()),
      tail_(tail_of_capture(port, stream)) {
  port.launch_order().before_launch(stream, tail_);
}

void OrderedLaunch::finish(const LaunchCounter& counter) {
  port_.launch_order().after_launch(stream_, tail_, counter);
}

// In a graph only a kernel can have a place in the order, so this launches an upload of no bytes.
void put_in_order(Port& port, Stream stream) {
  OrderedLaunch launch(port, stream);
  port.launcher().launch(stream, UploadLaunch{{}, nullptr, nullptr, 0}, 1);
  launch.finish({});
}

// The stream that waits is one of the port's, because after a failure it may stay busy, and
// destroying it would wait. The `owner` only keeps batches from being given that stream meanwhile.
void await_ordered_launches(Port& port) {
  constexpr Duration kSleep{50};
  Launcher& launcher = port.launcher();
  const OwnedStream owner(launcher.create_stream(), {launcher});
  const SideStreams::Lease side = port.side_streams().take_beside(owner.get());
  const Stream waiter = side->stream.get();
  static_cast<void>(OrderedLaunch(port, waiter));
  // The order makes the launches' writes visible to this kernel, whose end shows them to the host.
  launcher.launch(waiter, UploadLaunch{{}, nullptr, nullptr, 0}, 1);
  const std::atomic_ref failure(port.handle().control->failure);
  while (!launcher.is_idle(waiter) && failure.load() == 0 && !port.is_aborted()) {
    launcher.check(waiter);
    std::this_thread::sleep_for(kSleep);
  }
}

}  // namespace wpl
