#pragma once

#include <array>
#include <list>
#include <memory_resource>
#include <optional>
#include <vector>

#include "api/launch_order.hpp"
#include "gpu/make_op.hpp"

namespace wpl {

/// The entries of one call of wpl_enqueue_batch, sorted into lanes that all run at the same time.
/// Each comm has one lane for its operations, which are one kernel, and one for its collectives.
///
/// A lane is launched on its comm's stream if the comm names only one, and no other lane has taken
/// it. Only a lane that is alone keeps the legacy stream. Any other lane gets a side stream, which
/// waits for the comm's streams before anything is launched, and for which they wait once
/// everything has been.
///
/// A lane of operations that is in order goes between the two calls of its port's LaunchOrder, as a
/// collective does. Beside collectives, which must not wait for it, it makes only the first call,
/// and an empty kernel takes the place in the order once everything has been launched.
class Batch {
 public:
  explicit Batch(std::size_t entries) : entries_(entries) {}

  /// These two check the entry, and enqueue nothing.
  void add(Comm& comm, Stream stream, const wpl_operation& operation, bool is_in_order);
  void add(Comm& comm, Stream stream, const wpl_collective& collective, Duration timeout);

  /// If this throws, each collective that it has not enqueued has failed in its place.
  void enqueue();

 private:
  struct QueuedCollective {
    wpl_collective given;
    Duration timeout;
    Stream stream;
  };

  struct Lane {
    Stream stream = nullptr;
    SideStreams::Lease side;  ///< It is null unless `stream` is a side stream.
  };

  struct OfComm {
    OfComm(Port& its_port, std::pmr::memory_resource* memory)
        : port(its_port), streams(memory), ops(memory), collectives(memory) {}

    Port& port;
    std::pmr::vector<Stream> streams;
    std::pmr::vector<DeviceOp> ops;
    FiredChannels channels;
    std::pmr::vector<QueuedCollective> collectives;
    std::size_t enqueued_collectives = 0;
    bool is_in_order = false;
    std::optional<OrderedLaunch> ordered_launch;
    LaunchCounter op_counter{};  ///< It is that of the operations' launch.
    Lane op_lane;
    Lane collective_lane;
  };

  using Place = std::pmr::list<OfComm>::iterator;

  [[nodiscard]] OfComm& find_or_add(Comm& comm, Stream stream);
  void fork();
  void launch();
  void launch_operations(bool is_beside_collectives);
  /// The range holds those ranks of one comm that are in the batch.
  static void launch_collectives(Place first, Place last);
  void join();
  void fail_collectives(const Error& why) noexcept;

  /// There is room for as many messages as fit a kernel's arguments, so those allocate nothing.
  static constexpr std::size_t kUsualOps = WideMessageLaunch::kMostMessages;

  const std::size_t entries_;
  std::array<std::byte, kUsualOps * sizeof(DeviceOp) + 4096> room_;
  std::pmr::monotonic_buffer_resource memory_{room_.data(), room_.size()};
  std::pmr::list<OfComm> comms_{&memory_};
};

}  // namespace wpl
