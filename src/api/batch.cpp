#include "api/batch.hpp"

#include "coll/collectives.hpp"
#include "gpu/launch_together.hpp"

namespace wpl {
namespace {

/// The NULL stream and CU_STREAM_LEGACY take turns with every blocking stream, and with each other.
bool is_legacy(Stream stream) noexcept { return reinterpret_cast<std::uintptr_t>(stream) <= 1; }

}  // namespace

Batch::OfComm& Batch::find_or_add(Comm& comm, Stream stream) {
  const auto found =
      std::ranges::find_if(comms_, [&](const OfComm& each) { return &each.port.comm() == &comm; });
  OfComm& of =
      found != comms_.end() ? *found : comms_.emplace_back(Port::to_enqueue_on(comm), &memory_);
  if (std::ranges::find(of.streams, stream) == of.streams.end()) {
    Launcher& launcher = of.port.launcher();
    if (!of.streams.empty() &&
        launcher.capture_of(stream) != launcher.capture_of(of.streams.front())) {
      throw Error(WPL_ERR_INVALID,
                  "the streams of a comm's entries must all be in one graph capture, or in none");
    }
    of.streams.push_back(stream);
  }
  return of;
}

void Batch::add(Comm& comm, Stream stream, const wpl_operation& operation, bool is_in_order) {
  OfComm& of = find_or_add(comm, stream);
  of.is_in_order |= is_in_order;
  if (comms_.size() == 1) {
    of.ops.reserve(entries_);
  }
  of.channels.add(of.ops.emplace_back(make_op(operation, of.port)));
}

void Batch::add(Comm& comm, Stream stream, const wpl_collective& collective, Duration timeout) {
  OfComm& of = find_or_add(comm, stream);
  if (entries_ > 1) {  // One that is alone is checked as it is enqueued.
    coll::Collectives::check_enqueue(comm, collective);
  }
  of.collectives.push_back({collective, timeout, stream});
}

// The handle of a default stream means another stream on each GPU.
void Batch::fork() {
  std::pmr::vector<std::pair<Device, Stream>> taken(&memory_);
  const bool has_one_lane =
      comms_.size() == 1 && (comms_.front().ops.empty() || comms_.front().collectives.empty());
  const auto place = [&](OfComm& of, Lane& lane) {
    lane.stream = of.streams.front();
    const std::pair own(of.port.device(), lane.stream);
    if (of.streams.size() == 1 && (has_one_lane || !is_legacy(lane.stream)) &&
        std::ranges::find(taken, own) == taken.end()) [[likely]] {
      taken.push_back(own);
      return;
    }
    SideStreams::Lease side = of.port.side_streams().take_beside(lane.stream);
    for (const Stream stream : of.streams) {
      of.port.launcher().wait_for(side->stream.get(), stream);
    }
    lane = {side->stream.get(), std::move(side)};
  };
  for (OfComm& of : comms_) {
    if (!of.ops.empty()) {
      place(of, of.op_lane);
    }
  }
  for (OfComm& of : comms_) {
    if (!of.collectives.empty()) {
      place(of, of.collective_lane);
    }
  }
}

void Batch::launch_operations(bool is_beside_collectives) {
  for (OfComm& of : comms_) {
    if (of.is_in_order) {
      of.ordered_launch.emplace(of.port, of.op_lane.stream);
    }
    if (!of.ops.empty()) {
      of.op_counter = launch_together(of.port, of.op_lane.stream, of.ops);
    }
  }
  for (OfComm& of : comms_) {
    if (of.is_in_order && !is_beside_collectives) {
      of.ordered_launch->finish(of.op_counter);
    }
    of.ordered_launch.reset();
  }
}

// The ranks take turns, because a launch waits once its stream's queue is full, and no collective
// leaves that queue before every rank has launched it.
void Batch::launch_collectives(Place first, Place last) {
  for (bool has_launched = true; std::exchange(has_launched, false);) {
    for (auto rank = first; rank != last; ++rank) {
      if (OfComm& of = *rank; of.enqueued_collectives < of.collectives.size()) {
        const QueuedCollective& next = of.collectives[of.enqueued_collectives];
        coll::Collectives::enqueue(of.port.comm(), next.given, next.timeout,
                                   of.collective_lane.stream);
        ++of.enqueued_collectives;
        has_launched = true;
      }
    }
  }
}

// Where streams share a hardware queue, whatever waits for a kernel holds up all that is launched
// later. A collective may be followed by such a wait, so the collectives come last. They may then
// run one comm after another, which is safe since every rank has its comms in the same order.
void Batch::launch() {
  const bool has_collectives =
      std::ranges::any_of(comms_, [](const OfComm& of) { return !of.collectives.empty(); });
  launch_operations(has_collectives);
  const auto identity_of = [](const OfComm& of) { return of.port.comm().state().identity; };
  for (auto first = comms_.begin(); first != comms_.end();) {
    const auto last = std::find_if(first, comms_.end(), [&](const OfComm& of) {
      return identity_of(of) != identity_of(*first);
    });
    launch_collectives(first, last);
    first = last;
  }
  for (OfComm& of : comms_) {
    if (of.is_in_order && has_collectives) {
      put_in_order(of.port, of.op_lane.stream);
    }
  }
}

void Batch::join() {
  for (OfComm& of : comms_) {
    for (Lane* const lane : {&of.op_lane, &of.collective_lane}) {
      if (const SideStreams::Lease side = std::move(lane->side)) {
        for (const Stream stream : of.streams) {
          of.port.launcher().wait_for(stream, lane->stream);
        }
      }
    }
  }
}

void Batch::fail_collectives(const Error& why) noexcept {
  for (OfComm& of : comms_) {
    of.ordered_launch.reset();  // It holds the mutex that a collective takes.
  }
  for (OfComm& of : comms_) {
    for (const QueuedCollective& each :
         std::span(of.collectives).subspan(of.enqueued_collectives)) {
      coll::Collectives::fail_in_order_on(each.stream, of.port.comm(), each.given.kind, why);
    }
  }
}

// The streams are joined even after a failure, since a capture cannot end while it is forked.
void Batch::enqueue() {
  if (comms_.size() > 1) {
    comms_.sort([](const OfComm& a, const OfComm& b) {
      const CommState& first = a.port.comm().state();
      const CommState& second = b.port.comm().state();
      return std::pair(first.identity, first.rank) < std::pair(second.identity, second.rank);
    });
  }
  try {
    fork();
    launch();
  } catch (...) {
    fail_collectives(current_error());
    join();
    throw;
  }
  join();
}

}  // namespace wpl
